"""What evaluation writes, Minari datasets and runs, against what was really played."""

import json

import gymnasium as gym
import minari
import numpy as np
import pytest
from logs import PENDULUM, columns, play, read, save
from minari.data_collector import EpisodeBuffer
from support import files_in, make_stepper, small_config, toy, train_here
from toy_envs import assert_counter_rows_are_whole

from dreamer.data.recording import EpisodeFolder, Recorded
from dreamer.errors import DreamerError
from dreamer.records import LATENT_KEYS, numpy_views

OFFLINE = ("frames=0", "data.updates=1")


@pytest.mark.parametrize(
    "env",
    [
        toy("Zoo"),
        (*toy("Slider"), "env.obs=pixels"),
        (
            *toy("Counter", length=5, terminates=True, fault="nan_observation"),
            "env.action_repeat=2",
        ),
        ("env=gym", "env.id=Taxi-v4", "env.kwargs.max_episode_steps=9"),
        ("env=quadruped", "env.kwargs.time_limit=0.4"),
    ],
    ids=["every space", "pixels", "a crash", "a mask", "MuJoCo"],
)
def test_recorded_episodes_read_back_as_the_collectors_own_rows(tmp_path, env):
    config, (stepper, slot) = small_config(*env), make_stepper(*env, steps=40)
    if "env.id=Taxi-v4" in env:
        stepper, slot = make_stepper(*env, steps=40, spaces=stepper._codec.spaces.with_mask(True))
    spaces, instance = stepper._codec.spaces, stepper.instances[0]
    instance.env = Recorded(instance.env, EpisodeFolder(str(tmp_path), config, spaces))
    stepper.fill(slot, "random")
    rows, described = read(tmp_path, *OFFLINE, f"env.action_repeat={config.env.action_repeat}")
    assert described == spaces
    assert len(rows) > 20
    for key, collected in numpy_views(slot).items():
        logged, collected = rows.column(key), collected[: len(rows), 0]
        if key == "action" and env == toy("Zoo"):  # The first is rounded to a whole number.
            logged, collected = logged[:, 1:], collected[:, 1:]
        if key not in LATENT_KEYS:
            np.testing.assert_allclose(logged, collected, atol=1e-6, err_msg=key)


@pytest.fixture
def create_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def create(episodes, **spaces):
        buffers = [EpisodeBuffer(infos={}, **episode) for episode in episodes]
        minari.create_dataset_from_buffers("toy/logs-v0", buffers, **spaces)
        return tmp_path / "toy" / "logs-v0"

    return create


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author.
def test_a_minari_dataset_gives_the_rows_of_the_same_episodes_in_files(tmp_path, create_dataset):
    episodes = [play("Pendulum-v1", seed, max_episode_steps=9) for seed in range(3)]
    dataset = create_dataset(episodes, env="Pendulum-v1")
    before, files = files_in(dataset), save(tmp_path / "files", episodes)
    np.testing.assert_equal(columns(dataset, *PENDULUM), columns(files, *PENDULUM))
    assert read(dataset / "data", *OFFLINE)[1].actions[0].high == (2,)
    assert files_in(dataset) == before
    with pytest.raises(DreamerError, match=r"episode 0.*env\.action_repeat=1"):
        read(dataset, *PENDULUM, "env.action_repeat=2")

    (values := dataset / "data/main_data.hdf5").write_bytes(values.read_bytes()[:5000])
    with pytest.raises(DreamerError, match="Minari cannot read"):
        read(dataset, *PENDULUM)
    metadata = json.loads((path := dataset / "data/metadata.json").read_text())
    path.write_text(json.dumps(metadata | {"total_episodes": "3"}))
    with pytest.raises(DreamerError, match="Minari cannot read"):
        read(dataset, *PENDULUM)
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(DreamerError, match="would run the code"):
        read(dataset, *PENDULUM)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_with_nested_spaces_pictures_and_text(create_dataset):
    box, pictures = (
        gym.spaces.Box,
        np.stack([np.full((64, 64, 3), v, np.uint8) for v in (0, 99, 200)]),
    )
    observed = {
        "eye": box(0, 255, (64, 64, 3), np.uint8),
        "mission": gym.spaces.Text(5),
        "pair": gym.spaces.Tuple([box(-9, 9, (1,)), gym.spaces.Discrete(3, start=1)]),
    }
    pair = (np.float32([[4], [5], [6]]), np.array([3, 1, 2]))
    episode = {
        "observations": {"eye": pictures, "mission": ["go"] * 3, "pair": pair},
        "actions": np.array([1, 0]),
        **{"rewards": [7, 8], "terminations": [False, True], "truncations": [False, False]},
    }
    dataset = create_dataset(
        [episode], observation_space=gym.spaces.Dict(observed), action_space=gym.spaces.Discrete(2)
    )
    rows = columns(dataset, *OFFLINE, "env.exclude=[mission]")
    np.testing.assert_allclose(rows["image"], pictures, atol=1)  # Minari stores JPEG.
    assert (rows["vector"].T.tolist(), rows["category"].T.tolist()) == ([[4, 5, 6]], [[2, 0, 1]])
    assert rows["action"].tolist() == [[0, 1], [1, 0], [0, 0]]
    assert (rows["reward"].tolist(), rows["is_terminal"].tolist()) == ([0, 7, 8], [0, 0, 1])


def test_a_run_gives_its_replay_and_is_only_read(tmp_path):
    counter = (*toy("Counter"), "collector=inline", "env.instances=many", "train_ratio=0")
    train_here(run := tmp_path / "run", *counter, "replay.capacity=160")
    before, rows = files_in(run), columns(run, *toy("Counter"))
    assert files_in(run) == before
    assert len(rows["reward"]) == 160
    assert not rows["h"].any()
    for start in range(0, 160, 40):  # Each stream begins with what eviction left of an episode.
        assert (rows["is_first"][start], rows["reward"][start]) == (True, 0)
        whole = start + np.flatnonzero(rows["vector"][start:, 1] == 0)[0]
        assert_counter_rows_are_whole({k: v[whole : start + 40] for k, v in rows.items()})

    with pytest.raises(DreamerError, match=r"from -1 to 1, but this run needs .* from -2 to 2"):
        read(run, *PENDULUM, "data.same_rewards=true")
    with pytest.raises(DreamerError, match=r"Set env\.action_repeat=1"):
        read(run, *toy("Counter"), "env.action_repeat=3")
    next(run.glob("replay/rows-*")).write_bytes(b"spoilt")
    with pytest.raises(DreamerError, match="fails its checksum"):
        read(run, *toy("Counter"))
