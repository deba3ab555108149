"""Files as people save them: the clean file's rows, or one message."""

import io
import zipfile

import numpy as np
import pytest
from logs import OFFLINE, PENDULUM, columns, play, read, save
from support import toy
from toy_envs import assert_counter_rows_are_whole

from dreamer.errors import DreamerError

CARTPOLE = ("env=gym", "env.id=CartPole-v1", "env.kwargs.max_episode_steps=20")
SWINGS = [play("Pendulum-v1", seed, max_episode_steps=12) for seed in range(3)]
POLES = [play("CartPole-v1", seed, max_episode_steps=20) for seed in (0, 2, 3, 4, 5)]
POLES += [play("CartPole-v1", 0, lambda seen: int(seen[2] + seen[3] > 0), max_episode_steps=20)]


def test_rows_are_aligned_as_a_collector_aligns_them(tmp_path):
    ends = [{"length": 4, "terminates": True}, {"length": 3}]
    save(tmp_path, [play("toy_envs:Counter-v0", seed, **end) for seed, end in enumerate(ends)])
    rows = columns(tmp_path, *toy("Counter"))
    assert_counter_rows_are_whole(rows)
    assert rows["reward"].tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 3]
    assert np.flatnonzero(rows["is_last"]).tolist() == [4, 8]
    assert np.flatnonzero(rows["is_terminal"]).tolist() == [4]
    assert not rows["action"][rows["is_last"]].any()


def test_actions_take_the_agents_units(tmp_path):
    torques = columns(save(tmp_path / "a", SWINGS[:1]), *PENDULUM)["action"]
    np.testing.assert_allclose(torques[:-1], SWINGS[0]["actions"] / 2, atol=1e-7)
    pushes = columns(save(tmp_path / "b", POLES[:1]), *CARTPOLE)["action"]
    np.testing.assert_equal(pushes[:-1], np.eye(2)[POLES[0]["actions"]])


def each(change):
    return lambda episodes: [change(dict(episode)) for episode in episodes]


def renamed(**names):
    return each(lambda e: {names.get(key, key): value for key, value in e.items()})


def without(episode, *keys):
    return {key: value for key, value in episode.items() if key not in keys}


def with_dones(*dropped):
    return each(lambda e: without(e, *dropped) | {"dones": e["terminations"] | e["truncations"]})


def joined(episodes):
    return [{key: np.concatenate([e[key] for e in episodes]) for key in episodes[0]}]


def stacked(episodes, axis=0):
    return [{key: np.stack([e[key] for e in episodes], axis) for key in episodes[0]}]


as_transitions = each(
    lambda e: e | {"observations": e["observations"][:-1], "next_obs": e["observations"][1:]}
)

SAVED_AS = {
    "float64": each(lambda e: {key: value.astype(float) for key, value in e.items()}),
    "lists": each(lambda e: {key: value.tolist() for key, value in e.items()}),
    "big-endian, by columns": each(
        lambda e: {k: np.asfortranarray(v, ">f8") for k, v in e.items()}
    ),
    "columns": each(lambda e: {key: value.reshape(len(value), -1) for key, value in e.items()}),
    "flat actions": each(lambda e: e | {"actions": e["actions"].ravel()}),
    "0 and 1": each(lambda e: e | {k: e[k].astype(int) for k in ("terminations", "truncations")}),
    "singular": each(lambda e: {key[:-1]: value for key, value in e.items()}),
    "capitals": each(lambda e: {key.title(): value for key, value in e.items()}),
    "D4RL": renamed(terminations="terminals", truncations="timeouts"),
    "Gymnasium": renamed(observations="obs", terminations="terminated", truncations="truncated"),
    "dones alone": with_dones("terminations", "truncations"),
    "dones and terminations": with_dones("truncations"),
    "no truncations": each(lambda e: without(e, "truncations")),
    "pickled extras": each(lambda e: e | {"infos": np.array([{"a": 1}]), "note": "by hand"}),
    "one file": joined,
    "transitions": lambda episodes: joined(as_transitions(episodes)),
    "transitions, no timeouts": lambda e: [without(joined(as_transitions(e))[0], "truncations")],
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(
    ("episodes", "env"),
    [(SWINGS, PENDULUM), (POLES, CARTPOLE), (SWINGS, OFFLINE), (POLES, OFFLINE)],
)
def test_other_forms_give_the_clean_files_rows(tmp_path, form, episodes, env):
    assert sum(e["terminations"][-1] for e in POLES) == 4  # The other two time out.
    clean = columns(save(tmp_path / "clean", episodes), *env)
    other = columns(save(tmp_path / "other", SAVED_AS[form](episodes)), *env)
    np.testing.assert_equal(other, clean)


def test_stacked_compressed_nested_and_stray_files(tmp_path, caplog):
    clean = columns(save(tmp_path / "clean", SWINGS), *PENDULUM)
    (folder := tmp_path / "my logs" / "day 1").mkdir(parents=True)
    np.savez_compressed(folder / "2.npz", **stacked(SWINGS[:2])[0])
    with (folder / "10.NPZ").open("wb") as file:
        np.savez(file, **SWINGS[2])
    np.savez(folder / "statistics.npz", mean=0)
    (folder.parent / "latest").symlink_to(folder)
    for name in ("._2.npz", ".DS_Store", "notes.txt", "3.npz.partial", "metadata.json"):
        (folder.parent / name).write_text("not an episode")
    np.testing.assert_equal(columns(folder.parent, *PENDULUM), clean)
    assert "statistics.npz" in caplog.text


def spoilt(key, value, at=3):
    def change(episode):
        array = episode[key].astype(float)
        array[at] = value
        return episode | {key: array}

    return change


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


REFUSED = {
    "N for N": (
        lambda e: e | {"observations": e["observations"][1:]},
        "'observations'",
        "data.observed=after",
    ),
    "autoreset": (spoilt("terminations", 1), "'observations'", "2 episodes"),
    "repeat": (lambda e: e | {"action_repeat": 4}, "'action_repeat'", "env.action_repeat=4"),
    "odd repeat": (lambda e: e | {"action_repeat": 0.5}, "'action_repeat'", "whole number"),
    "bounds": (spoilt("actions", 2.1), "'actions' is 2.1 at index 3", "-2 to 2"),
    "NaN action": (spoilt("actions", np.nan), "'actions' is NaN at index 3"),
    "NaN observation": (spoilt("observations", np.nan), "'observations' is NaN at index 3"),
    "NaN reward": (spoilt("rewards", np.nan), "'rewards' is NaN at index 3"),
    "huge reward": (spoilt("rewards", 1e300), "'rewards'", "finite"),
    "flag": (spoilt("truncations", 0.99), "'truncations' is 0.99", "0 and 1"),
    "shape": (lambda e: e | {"observations": e["observations"][:, :2]}, "[13, 2]", "[13, 3]"),
    "two rewards": (lambda e: e | {"rewards": np.zeros((12, 2))}, "'rewards'", "one number"),
    "short": (lambda e: e | {"rewards": e["rewards"][1:]}, "'rewards' has 11", "each action"),
    "missing": (lambda e: without(e, "rewards"), "'rewards' is missing"),
    "no flags": (lambda e: without(e, "terminations"), "'terminations' is missing"),
    "twice": (lambda e: e | {"obs": e["observations"]}, "'obs'", "Keep one"),
    "text": (lambda e: e | {"rewards": e["rewards"].astype(str)}, "'rewards'", "numbers"),
    "empty": (lambda e: {key: value[:0] for key, value in e.items()}, "'actions' is empty"),
    "pickle": (lambda e: e | {"actions": np.array([Explosive()])}, "'actions'", "never unpickled"),
    "other keys": (
        lambda e: without(e, "observations") | {"observations.x": e["observations"]},
        "'observations' is missing; found 'observations.x'",
    ),
    "shuffled": (lambda e: {k: v[::-1] for k, v in as_transitions([e])[0].items()}, "in order"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_what_is_ambiguous_gets_one_line_with_the_file_and_the_key(tmp_path, fault):
    change, *words = REFUSED[fault]
    with pytest.raises(DreamerError) as refusal:
        read(save(tmp_path, [SWINGS[0], change(SWINGS[1])]), *PENDULUM)
    message = str(refusal.value)
    assert message.startswith(f"{tmp_path / '1.npz'}: ")
    assert "\n" not in message
    assert all(word in message for word in words), message


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_file_cut_or_spoilt_anywhere_is_named_or_read_right(tmp_path, write):
    write(file := tmp_path / "a.npz", **SWINGS[0])
    whole, clean = file.read_bytes(), columns(tmp_path, *PENDULUM)
    for at in range(0, len(whole), 7):
        file.write_bytes(whole[:at])
        with pytest.raises(DreamerError, match=r"a\.npz is truncated"):
            read(tmp_path, *PENDULUM)
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :])
        try:
            np.testing.assert_equal(columns(tmp_path, *PENDULUM), clean)
        except DreamerError as error:
            assert "a.npz" in str(error)


def test_every_frame_of_a_task_that_repeats_actions_is_refused(tmp_path):
    save(tmp_path, [play("Pendulum-v1", 0)])
    with pytest.raises(DreamerError, match=r"0\.npz.*Set env\.action_repeat=1"):
        read(tmp_path, *PENDULUM, "env.action_repeat=2")
    episode = {key: np.zeros(1000) for key in ("actions", "rewards", "terminations")}
    episode |= {
        "observations.position": np.zeros((1001, 3)),
        "observations.velocity": np.zeros((1001, 2)),
    }
    with pytest.raises(DreamerError, match=r"1,000 frames at env\.action_repeat=2"):
        read(save(tmp_path, [episode]), "env=cartpole")
    assert len(read(tmp_path, "env=cartpole", "env.action_repeat=1")[0]) == 1001


def test_too_much_data_is_refused_by_its_headers(tmp_path):
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:  # It holds no values to read.
        for key, value in SWINGS[0].items():
            shape, header = (10**11, *value.shape[1:]), io.BytesIO()
            np.lib.format.write_array_header_1_0(
                header, {"descr": "<f4", "fortran_order": False, "shape": shape}
            )
            archive.writestr(f"{key}.npy", header.getvalue())
    with pytest.raises(DreamerError, match=r"100,000,000,000 steps.*memory"):
        read(tmp_path, *OFFLINE)


def test_spaces_come_from_the_values(tmp_path):
    random = np.random.default_rng(0)
    episode = {
        "observations.arm.angle": random.normal(size=(31, 2)),
        "observations.camera": random.integers(256, size=(31, 16, 24, 3)),
        "actions.gear": np.arange(30) % 3 + 1,
        "actions.push": np.linspace([-3, 0.5], [1, 0.5], 30),
        **{key: np.zeros(30) for key in ("rewards", "terminations")},
    }
    rows, spaces = read(save(tmp_path, [episode]), *OFFLINE)
    assert [(f.path, f.kind, f.dtype) for f in spaces.observations] == [
        (("arm", "angle"), "vector", "float32"),
        (("camera",), "image", "uint8"),
    ]
    assert [(f.kind, f.low, f.high) for f in spaces.actions] == [
        ("category", (1,), (3,)),
        ("vector", (-3, 0.5), (1, 0.5)),
    ]
    assert rows.column("action")[[0, 29]].tolist() == [[-1, 0, 1, 0, 0], [1, 0, 0, 0, 1]]
    assert abs(rows.column("image").mean() - episode["observations.camera"].mean()) < 0.5
    save(tmp_path, [episode | {"observations.note": np.array([Explosive()])}])
    ranged = read(tmp_path, *OFFLINE, "env.action_range=[-4,4]", "env.exclude=[camera,note]")[1]
    assert (ranged.actions[1].high, ranged.image_channels) == ((4, 4), 0)


def test_images_on_another_scale_are_refused(tmp_path):
    episode = play("toy_envs:Slider-v0", 0) | {"observations": np.full((7, 64, 64, 3), 0.5)}
    with pytest.raises(DreamerError, match="uint8 from 0 to 255"):
        read(save(tmp_path, [episode]), *toy("Slider"), "env.obs=pixels")
