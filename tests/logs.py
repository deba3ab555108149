"""Logged episodes with known contents, and ways to read them."""

import io
import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
from support import small_config

from dreamer.data.loading import open_source, read_source
from dreamer.envs.opening import make_environment

PENDULUM = ("env=gym", "env.id=Pendulum-v1")
OFFLINE = ("frames=0", "data.updates=1")


def play(env_id, seed, policy=None, **kwargs):
    """One episode with Minari's names, logged by hand from a plain Gymnasium loop."""
    env = gym.make(env_id, **kwargs)
    env.action_space.seed(seed)
    log = {key: [] for key in ("actions", "rewards", "terminations", "truncations")}
    seen = [np.array(env.reset(seed=seed)[0])]
    while not (log["rewards"] and (log["terminations"][-1] or log["truncations"][-1])):
        action = policy(seen[-1]) if policy else env.action_space.sample()
        observation, *rest, _ = env.step(action)
        seen.append(np.array(observation))
        for values, value in zip(log.values(), (action, *rest), strict=True):
            values.append(value)
    return {key: np.array(values) for key, values in (log | {"observations": seen}).items()}


def save(folder, episodes):
    folder.mkdir(parents=True, exist_ok=True)
    for number, episode in enumerate(episodes):
        np.savez(folder / f"{number}.npz", **episode)
    return folder


def read(path, *overrides):
    """The rows as training would hold them, and the spaces."""
    config = small_config("data.path=anywhere", *overrides)  # Composing is slow, and cached.
    config = replace(config, data=replace(config.data, path=str(path)))
    source, limit = open_source(config), None
    if config.env.suite == "none":
        spaces = source.describe()[0]
    else:
        env = make_environment(config.env, 0)
        spaces, limit = env.spaces, env.time_limit
    return read_source(source, config, spaces, time_limit=limit), spaces


def columns(path, *overrides):
    rows = read(path, *overrides)[0]
    return {key: rows.column(key) for key in rows.storage.columns}


def tanks(count=6, steps=20, terminates=False):
    """Episodes in which a valve moves a level by a tenth of its opening, as a clock runs."""
    random, episodes = np.random.default_rng(0), []
    for _ in range(count):
        levels, actions = [random.uniform(2, 5) * random.choice([-1, 1])], []
        for _ in range(steps):
            actions.append([np.clip(random.normal(-0.3 * levels[-1]), -2, 2)])
            levels.append(levels[-1] + 0.1 * actions[-1][0])
        last = np.arange(steps) == steps - 1
        episodes.append(
            {
                "observations": np.float32([levels, np.arange(steps + 1) / steps]).T,
                "actions": np.float32(actions),
                "rewards": np.float32(-np.abs(levels[1:])),
                "terminations": last & terminates,
                "truncations": last & (not terminates),
            }
        )
    return episodes


def piece(episode, start=0, stop=-1):
    """Those of its steps, with the observation after them. By default, all but the last."""
    stop %= len(episode["actions"]) + (stop > 0)
    return {k: v[start : stop + (k == "observations")] for k, v in episode.items()}


def assert_holds(path, episodes, *overrides):
    """That `path` is read as just these episodes of `tanks`."""
    rows = columns(path, *OFFLINE, "env.action_range=[-2,2]", *overrides)
    starts = np.flatnonzero(rows["is_first"])
    assert np.diff([*starts, len(rows["reward"])]).tolist() == [
        len(e["observations"]) for e in episodes
    ]
    assert np.flatnonzero(rows["is_last"]).tolist() == [*(starts[1:] - 1), len(rows["reward"]) - 1]
    expected = {
        "vector": [e["observations"] for e in episodes],
        "action": [[*e["actions"] / 2, [0]] for e in episodes],
        "reward": [[0, *e["rewards"]] for e in episodes],
        "is_terminal": [[False, *e["terminations"]] for e in episodes],
    }
    for key, parts in expected.items():
        np.testing.assert_allclose(rows[key], np.concatenate(parts), atol=1e-6, err_msg=key)
    return rows


def grey(episode, frame):
    return 10 + 40 * (frame % 5) + 8 * episode


def save_lerobot(folder, episodes, version=3, camera=None, rewards=False):
    """`camera` is "video" or "image". Each picture is of one `grey`."""
    import imageio_ffmpeg
    import pyarrow.parquet
    from PIL import Image

    def write(name, rows):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / name)

    key, files, videos, places = "observation.images.top", {}, {}, []
    info = {"codebase_version": f"v{version}.0", "fps": 30, "chunks_size": 4}
    info["features"] = {key: {"dtype": camera, "shape": [32, 48, 3]}} if camera else {}
    info["video_path"] = {
        2: "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        3: "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }[version]
    for number, episode in enumerate(episodes):
        name = f"episode_{number:06d}" if version == 2 else f"file-{number // 5:03d}"
        place = {"chunk_index": 0, "file_index": number // 4}
        video = info["video_path"].format(
            video_key=key, episode_chunk=number // 4, episode_index=number, **place
        )
        place["from_timestamp"] = len(videos.setdefault(video, [])) / 30
        places.append(
            {f"videos/{key}/{k}": v for k, v in place.items()} | {"episode_index": number}
        )
        for t, action in enumerate(episode["actions"]):
            row = {"observation.state": episode["observations"][t].tolist(), "timestamp": t / 30}
            row |= {"action": action.tolist(), "episode_index": number, "frame_index": t}
            if rewards:
                row |= {
                    "next.reward": episode["rewards"][t],
                    "next.done": episode["terminations"][t],
                }
            videos[video].append(np.full((32, 48, 3), grey(number, t), np.uint8))
            if camera == "image":
                Image.fromarray(videos[video][-1]).save(png := io.BytesIO(), "PNG")
                row[key] = {"bytes": png.getvalue(), "path": None}
            files.setdefault(f"data/chunk-000/{name}.parquet", []).append(row)
    for name, rows in files.items():
        write(name, rows)
    if version == 3:
        write("meta/episodes/chunk-000/file-000.parquet", places)
    (folder / "meta").mkdir(exist_ok=True)
    (folder / "meta/info.json").write_text(json.dumps(info))
    for name, frames in videos.items() if camera == "video" else ():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        writer = imageio_ffmpeg.write_frames(str(folder / name), (48, 32), fps=30, quality=9)
        for frame in (None, *frames):
            writer.send(frame)
        writer.close()
    return folder
