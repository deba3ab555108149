import pytest
import torch

from dreamer import devices


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 32),
        ("0::/", {"cpu.max": "650000 100000"}, 6),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("3:cpu:/docker/a", {"cpu/cpu.cfs_quota_us": "30", "cpu/cpu.cfs_period_us": "10"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, 32),
    ],
)
def test_cores_are_limited_by_any_quota_above_the_process(
    membership, files, cores, tmp_path, monkeypatch
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32))
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert devices.available_cores(tmp_path, tmp_path / "membership") == cores


@pytest.mark.parametrize(
    ("device", "cores", "ranks", "envs", "workers"),
    [
        ("cpu", 16, 1, 16, 1),
        ("cuda", 16, 1, 4, 4),
        ("cuda", 16, 1, 16, 8),
        ("cuda", 16, 1, 28, 14),
        ("cuda", 16, 4, 16, 2),
        ("cuda", 2, 1, 4, 1),
    ],
)
def test_a_gpu_learner_gets_the_free_cores_as_workers(
    device, cores, ranks, envs, workers, monkeypatch
):
    monkeypatch.setattr(devices, "available_cores", lambda: cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert devices.choose_workers(envs, torch.device(device)) == workers
