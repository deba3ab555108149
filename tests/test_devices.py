import os
import re
import subprocess

import pytest
import torch
from support import ROOT

from dreamer.errors import DreamerError
from dreamer.system import devices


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
    membership, files, cores, in_cgroup, monkeypatch
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32))
    in_cgroup(membership, files)
    assert devices.available_cores() == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "12345", "job/step/memory.max": "max"}),
        ("4:memory:/docker/a", {"memory/memory.limit_in_bytes": "12345"}),
    ],
)
def test_memory_is_limited_by_any_cgroup_above_the_process(membership, files, in_cgroup):
    in_cgroup(membership, files)
    assert devices.memory_limit() == 12345


@pytest.fixture
def in_cgroup(tmp_path, monkeypatch):
    def enter(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(devices, "CGROUPS", tmp_path)
    monkeypatch.setattr(devices, "MEMBERSHIP", tmp_path / "membership")
    return enter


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


def fail_with(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "NVIDIA_FILES", [f"{tmp_path}/nvidia[0-9]*"])
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("cuda", "error", "message"),
    [
        (None, "", "without CUDA.*TORCH=cu126"),
        ("13.0", "The NVIDIA driver on your system is too old (found", "old for.*13.0.*cu126"),
        ("13.0", "CUDA unknown error.\nMore", r"CUDA unknown error\. Check that nvidia-smi"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_run(cuda, error, message, unusable_gpu, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.setattr("torch.cuda.init", fail_with(error))
    with pytest.raises(DreamerError, match=f"{message}.*device=cpu"):
        devices.choose_device("auto")
    assert devices.choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device("auto").type == "cpu"


def test_a_card_without_kernels_stops_the_run(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.ones", fail_with("CUDA error: no kernel image is available"))
    with pytest.raises(DreamerError, match=r"build for this card.*device=cpu"):
        devices.choose_device("auto")


@pytest.mark.parametrize(
    ("build", "ending"),
    [
        ("", r"torch==[\d.]+"),
        ("cu126", r"torch==[\d.]+\+cu126 --extra-index-url \S+/whl/cu126"),
        ("12.6", r"Error: TORCH cannot be '12.6'.*"),
    ],
)
def test_the_build_of_torch_can_be_chosen(build, ending):
    result = subprocess.run(
        [ROOT / "scripts/install-torch", "echo"],  # In Python's place, it shows pip's arguments.
        env={"TORCH": build, "PATH": os.environ["PATH"]},
        capture_output=True,
        text=True,
    )
    assert re.search(f"{ending}$", result.stdout + result.stderr)
    assert result.returncode == ("Error" in ending)
