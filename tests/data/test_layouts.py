"""Other tools' layouts: the episodes that were played, or one message."""

import json

import h5py
import numpy as np
import pytest
from logs import (
    OFFLINE,
    PENDULUM,
    assert_holds,
    columns,
    grey,
    piece,
    play,
    read,
    save,
    save_lerobot,
    tanks,
)

from dreamer.data import hdf5_files
from dreamer.errors import DreamerError

PLAYED, ENDED = tanks(), tanks(terminates=True)
SHORTENED = [piece(episode) for episode in PLAYED]
LAST = PLAYED[0]["truncations"]


def refusal(path, *overrides):
    with pytest.raises(DreamerError) as error:
        read(path, *(overrides or OFFLINE))
    assert "\n" not in str(error.value)
    return str(error.value)


def flat(episodes, seen=np.s_[:-1], following=False):
    arrays = {key: np.concatenate([e[key] for e in episodes]) for key in episodes[0]}
    arrays["observations"] = np.concatenate([e["observations"][seen] for e in episodes])
    if following:
        arrays["next_observations"] = np.concatenate([e["observations"][1:] for e in episodes])
    return arrays


def as_dreamer(episode, **changed):
    count = len(episode["observations"])
    return {
        "observation": episode["observations"],
        "action": np.insert(episode["actions"], 0, 0, axis=0),
        "reward": np.insert(episode["rewards"], 0, 0),
        "is_first": np.arange(count) == 0,
        "is_last": np.arange(count) == count - 1,
        "is_terminal": np.insert(episode["terminations"], 0, False),
    } | changed


def as_buffer(episodes, capacity=70):
    """[capacity, 2 environments, ...], with 60 rows filled."""
    streams = [flat(episodes[i::2], following=True) for i in range(2)]
    arrays = {key: np.stack([stream[key] for stream in streams], 1) for key in streams[0]}
    arrays["timeouts"] = arrays.pop("truncations")
    arrays["dones"] = arrays.pop("terminations") | arrays["timeouts"]
    return {k: np.insert(x, [60] * (capacity - 60), 0, axis=0) for k, x in arrays.items()}


def with_copied_ending(episode):
    return episode | {"observations": episode["observations"][[*range(20), 19]]}


def test_dreamers_actions_lead_to_their_rows(tmp_path):
    assert_holds(save(tmp_path, map(as_dreamer, PLAYED[:3] + ENDED[3:])), PLAYED[:3] + ENDED[3:])
    first_version = [
        {key: value for key, value in as_dreamer(e).items() if not key.startswith("is_")}
        | {"discount": np.append(np.ones(20), 0)}
        for e in ENDED
    ]
    assert_holds(save(tmp_path, first_version), ENDED)


def test_dreamers_own_keys_and_one_hot_choices(tmp_path):
    pole = play("CartPole-v1", 0)
    episode = as_dreamer(pole | {"actions": np.eye(2)[pole["actions"]]}, log_speed=np.ones(3))
    episode["image"] = episode.pop("observation")
    task = ("env=gym", "env.id=CartPole-v1")
    clean = columns(save(tmp_path / "clean", [pole]), *task)
    np.testing.assert_equal(columns(save(tmp_path / "a", [episode]), *task), clean)
    spaces = read(save(tmp_path / "a", [episode | {"height": episode["reward"]}]), *OFFLINE)[1]
    assert [field.name() for field in spaces.observations] == ["height", "image"]


@pytest.mark.parametrize("layout", [lambda e: list(map(as_dreamer, e)), lambda e: [as_buffer(e)]])
def test_actions_that_the_tool_may_have_rescaled(tmp_path, layout):
    save(tmp_path, layout([e | {"actions": e["actions"] / 2} for e in PLAYED]))
    assert "data.unit_actions=true" in refusal(tmp_path, *OFFLINE, "env.action_range=[-2,2]")
    order = PLAYED if len(layout(PLAYED)) > 1 else PLAYED[::2] + PLAYED[1::2]
    assert_holds(tmp_path, order, "data.unit_actions=true")
    halved = [e | {"actions": e["actions"] / 2} for e in order]
    assert_holds(tmp_path, halved, "data.unit_actions=false")


def test_stacks_by_time_or_by_episode_with_rows_never_filled(tmp_path):
    order, buffer = PLAYED[::2] + PLAYED[1::2], as_buffer(PLAYED)
    assert_holds(save(tmp_path, [buffer]), order)
    assert_holds(save(tmp_path, [{k: x.swapaxes(0, 1) for k, x in buffer.items()}]), order)
    assert_holds(save(tmp_path, [{k: x[:, :1] for k, x in buffer.items()}]), PLAYED[::2])
    wrapped = {key: np.roll(x, 5, 0) for key, x in as_buffer(PLAYED, 60).items()}
    pieces = [(4, 15, 20), (0, 0, 20), (2, 0, 20), (4, 0, 15)]
    expected = [piece(PLAYED[n + i], start, stop) for i in (0, 1) for n, start, stop in pieces]
    assert_holds(save(tmp_path, [wrapped]), expected)
    for axis in (0, 1):
        whole = {key: np.stack([e[key] for e in PLAYED], axis) for key in PLAYED[0]}
        assert_holds(save(tmp_path, [whole]), PLAYED)
        rows = whole | {"observations": whole["observations"].take(range(20), 1 - axis)}
        assert_holds(save(tmp_path, [rows]), SHORTENED)


def test_as_many_observations_as_actions(tmp_path):
    assert_holds(save(tmp_path, [flat(PLAYED)]), SHORTENED)
    assert_holds(save(tmp_path, [flat(ENDED)]), list(map(with_copied_ending, ENDED)))
    unflagged = flat(PLAYED) | {"truncations": np.zeros(120)}
    assert_holds(save(tmp_path, [unflagged | {"episode": np.arange(120) // 20}]), SHORTENED)
    assert_holds(
        save(tmp_path, [unflagged | {"episode_starts": np.tile(LAST[::-1], 6)}]), SHORTENED
    )
    save(tmp_path, [flat(PLAYED, np.s_[1:])])
    assert "shifting the actions by one step" in refusal(tmp_path)
    assert_holds(tmp_path, [piece(e, 1, 20) for e in PLAYED], "data.observed=after")
    save(tmp_path, [flat([piece(PLAYED[0], 0, 5)])])
    assert "do not show which came first" in refusal(tmp_path)
    assert_holds(tmp_path, [piece(PLAYED[0], 0, 4)], "data.observed=before")


def test_a_next_observation_from_after_a_reset_is_not_learnt(tmp_path):
    arrays = flat(PLAYED)
    arrays["next_observations"] = np.roll(arrays["observations"], -1, 0)
    assert_holds(save(tmp_path, [arrays]), SHORTENED)


def with_reset_steps(following):
    """As Gymnasium's vector environments give them: a step from each final observation."""
    longer = [{k: np.insert(x, len(x), x[0], axis=0) for k, x in e.items()} for e in PLAYED]
    arrays = flat(longer)
    return arrays | ({"next_obs": np.roll(arrays["observations"], -1, 0)} if following else {})


def garbled():
    arrays = flat(PLAYED, following=True)
    arrays["next_observations"][-9:] += 1
    return arrays


AMBIGUOUS = {
    "DreamerV3": (
        as_dreamer(PLAYED[0], action=np.append(PLAYED[0]["actions"], 0)),
        "does not lead to",
    ),
    "Dreamer's, edited": (
        as_dreamer(PLAYED[0], observation=np.zeros((22, 2)), terminations=np.zeros(21)),
        "as it was written",
    ),
    "success flags": (flat(PLAYED) | {"terminations": np.arange(120) % 20 > 16}, "mark of success"),
    "success flags, in transitions": (
        flat(PLAYED, following=True) | {"terminations": np.arange(120) % 20 > 16},
        "mark of success",
    ),
    "flags on first steps": (flat(PLAYED) | {"truncations": np.tile(LAST[::-1], 6)}, "step before"),
    "reset steps": (with_reset_steps(False), "only resets"),
    "reset steps, in transitions": (with_reset_steps(True), "only resets"),
    "uninitialised rows": (garbled(), "index 111"),
    "padding": (
        {k: np.insert(x, [len(x)] * 5, 0, axis=0) for k, x in SHORTENED[0].items()},
        "zeros",
    ),
    "either axis": (
        {k: x for k, x in as_buffer(PLAYED).items() if k != "next_observations"},
        "[steps, environments, ...]",
    ),
    "imitation's, spoilt": (
        {"obs": np.ones(9), "acts": np.ones(7), "indices": [8], "terminal": [1, 1]},
        "'indices'",
    ),
}


@pytest.mark.parametrize("layout", AMBIGUOUS)
def test_what_would_be_misread_is_refused(tmp_path, layout):
    arrays, words = AMBIGUOUS[layout]
    message = refusal(save(tmp_path, [arrays]))
    assert message.startswith(f"{tmp_path / '0.npz'}: ")
    assert words in message


def test_unflagged_resets_are_refused_by_the_time_limit(tmp_path):
    arrays = flat([play("Pendulum-v1", seed) for seed in range(2)])
    save(tmp_path, [arrays | {"truncations": np.zeros(400)}])
    assert "time limit of 200" in refusal(tmp_path, *PENDULUM)


@pytest.mark.parametrize("lacking", [0, 1])
@pytest.mark.parametrize("key", ["observations.clock", "actions.pump", "rewards"])
def test_a_key_that_one_file_lacks(tmp_path, key, lacking):
    files = [
        {"observations.level": e["observations"][:, :1], "actions.valve": e["actions"]}
        | {"observations.clock": e["observations"][:, 1:], "actions.pump": e["actions"]}
        | {"rewards": e["rewards"], "terminations": e["terminations"]}
        for e in PLAYED[:2]
    ]
    del files[lacking][key]
    one, other = (tmp_path / f"{number}.npz" for number in (lacking, 1 - lacking))
    assert f"{one}: '{key}' is missing, which {other} has" in refusal(save(tmp_path, files))
    if key == "observations.clock":
        assert columns(tmp_path, *OFFLINE, "env.exclude=[clock]")["vector"].shape == (42, 1)


def test_imitations_terminal_is_a_time_limit_too(tmp_path):
    episodes = [*PLAYED[:5], piece(ENDED[5], 8, 20)]
    arrays = flat(episodes, np.s_[:])
    arrays = {"obs": arrays["observations"], "acts": arrays["actions"], "rews": arrays["rewards"]}
    arrays |= {"indices": np.arange(20, 101, 20), "terminal": np.ones(6, bool)}
    assert_holds(save(tmp_path, [arrays | {"infos": np.array([{}])}]), episodes)


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


@pytest.mark.parametrize("block", [2**26, 900])
def test_d4rl(tmp_path, monkeypatch, block):
    monkeypatch.setattr(hdf5_files, "BLOCK_BYTES", block)
    arrays = flat(PLAYED[:5] + ENDED[5:], following=True) | {"infos/qpos": np.zeros(3)}
    arrays["terminals"], arrays["timeouts"] = arrays.pop("terminations"), arrays.pop("truncations")
    assert_holds(file := save_hdf5(tmp_path / "a.hdf5", arrays), PLAYED[:5] + ENDED[5:])
    del arrays["next_observations"]
    assert_holds(save_hdf5(file, arrays), [*SHORTENED[:5], with_copied_ending(ENDED[5])])
    del arrays["timeouts"]
    assert "'timeouts' is missing" in refusal(save_hdf5(file, arrays))
    file.write_bytes(file.read_bytes()[:3000])
    assert f"Cannot read {file}" in refusal(file)


def test_robomimic(tmp_path):
    episodes, arrays = tanks(11), {"mask/train": [b"demo_0"]}
    for number, e in enumerate(episodes):
        demo = {"actions": e["actions"], "rewards": e["rewards"], "dones": np.arange(20) > 15}
        demo |= {"states": np.zeros(20)}
        for key, values in zip(("a_level", "b_clock"), e["observations"].T[..., None], strict=True):
            demo |= {f"obs/{key}": values[:-1], f"next_obs/{key}": values[1:]}
        arrays |= {f"data/demo_{number}/{key}": value for key, value in demo.items()}
    assert_holds(file := save_hdf5(tmp_path / "a.hdf5", arrays), episodes)
    save_hdf5(file, {key: value for key, value in arrays.items() if "next_obs" not in key})
    assert_holds(file, list(map(piece, episodes)))
    save_hdf5(file, {key: value for key, value in arrays.items() if "obs" not in key})
    assert "dataset_states_to_obs.py" in refusal(file)


@pytest.mark.parametrize(("version", "camera"), [(2, "video"), (3, "video"), (3, "image")])
def test_lerobot_with_each_picture_in_its_row(tmp_path, version, camera):
    save_lerobot(tmp_path, PLAYED, version, camera)
    unpaid = [e | {"rewards": 0 * e["rewards"]} for e in SHORTENED]
    pictures = assert_holds(tmp_path, unpaid, "env.image_size=16")["image"]
    expected = [grey(number, frame) for number in range(6) for frame in range(20)]
    np.testing.assert_allclose(pictures.mean((1, 2, 3)), expected, atol=3)
    if camera == "video":
        (video := min(tmp_path.rglob("*.mp4"))).write_bytes(video.read_bytes()[:900])
        assert f"{video} is missing, damaged or too short" in refusal(tmp_path)
    assert "image" not in assert_holds(tmp_path, unpaid, "env.exclude=[images]")


def test_lerobot_whose_actions_led_to_their_observations(tmp_path):
    led = [e | {"observations": np.roll(e["observations"], -1, 0)} for e in PLAYED]
    save_lerobot(tmp_path, led, 3, "image", rewards=True)
    expected = [piece(e, 1, 20) for e in PLAYED]
    pictures = assert_holds(tmp_path, expected, "data.observed=after", "env.image_size=16")["image"]
    greys = [grey(number, frame) for number in range(6) for frame in range(20)]
    np.testing.assert_allclose(pictures.mean((1, 2, 3)), greys, atol=3)


def test_lerobot_with_rewards_and_of_another_version(tmp_path):
    episodes = [*PLAYED[:5], piece(ENDED[5], 8, 20)]
    save_lerobot(tmp_path, episodes, rewards=True)
    assert_holds(tmp_path, [*SHORTENED[:5], piece(with_copied_ending(ENDED[5]), 8, 20)])
    assert read(tmp_path, *OFFLINE)[1].observations[0].path == ()
    (tmp_path / "meta/info.json").write_text(json.dumps({"codebase_version": "v1.6"}))
    assert "version 2 or 3" in refusal(tmp_path)
