"""A LeRobot dataset, of version 2 or 3.

A frame holds an observation, the action that answered it, and any `next.reward` and `next.done` of
that action. The outcome of an episode's last action is not logged.
"""

import io
import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dreamer.data.endings import take_endings
from dreamer.data.episodes import (
    Camera,
    Episodes,
    Log,
    Misfit,
    Named,
    blaming,
    from_rows,
    keys_under,
    standard_key,
)
from dreamer.data.npz_files import is_excluded
from dreamer.data.parquet_files import column_values, opened_parquet
from dreamer.errors import DreamerError
from dreamer.settings.config import Config

INFO = "meta/info.json"
PICTURES = ("video", "image")


def is_lerobot(folder: Path) -> bool:
    return (folder / INFO).is_file()


def open_lerobot(folder: Path, config: Config) -> Log:
    try:
        info = json.loads((folder / INFO).read_bytes())
        version, features = str(info["codebase_version"]), dict(info.get("features", {}))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Misfit(f"{INFO} is not as LeRobot writes it ({error!r}). Copy it again.") from None
    files = sorted((folder / "data").glob("*/[!.]*.parquet"))
    if not version.startswith(("v2.", "v3.")) or not files:
        raise Misfit(
            f"it is LeRobot {version}, with {len(files)} files under data/. Give a whole dataset "
            "of version 2 or 3."
        )
    steps = nbytes = 0
    for file in files:
        with opened_parquet(file) as opened:
            steps, nbytes = steps + opened.metadata.num_rows, max(nbytes, file.stat().st_size)
    places = dict[int, Any]()  # Version 3 has many episodes in a video, and says where each is.
    for file in sorted(folder.glob("meta/episodes/*/[!.]*.parquet")):
        with opened_parquet(file) as opened:
            names = [n for n in opened.schema_arrow.names if n.startswith(("videos/", "episode_"))]
            places |= {row["episode_index"]: row for row in opened.read(names).to_pylist()}
    cameras = {
        name: feature
        for name, feature in features.items()
        if feature.get("dtype") in PICTURES
        and (key := standard_key(name))
        and not is_excluded(key, config)
    }

    def camera(name: str, number: int, frames: Any) -> Camera:
        feature = cameras[name]
        try:
            shape = tuple(feature["shape"])
            shape = (*shape[1:], 3) if shape[0] == 3 else shape
            if shape[2:] != (3,) or any("is_depth_map" in k and v for k, v in _facts(feature)):
                short = name.partition(".")[2]
                raise Misfit(f"'{name}' is not in colour. Set env.exclude=[{short}].")
            if feature["dtype"] == "image":
                return Camera(shape, partial(_images, frames[name], name))
            video, start = _find_video(info, places, name, number)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Misfit(f"meta/ does not describe '{name}' ({error!r}). Copy it again.") from None
        return Camera(shape, partial(_video, folder / video, start, len(frames), name))

    def load() -> Named:
        for file in files:
            with opened_parquet(file) as opened, blaming(file):
                table = opened.read()
                for name in {"episode_index", "frame_index"} - {*table.column_names}:
                    raise Misfit(f"'{name}' is missing. Save it as LeRobot does.")
                table = table.sort_by(
                    [("episode_index", "ascending"), ("frame_index", "ascending")]
                )
            numbers = np.unique(table["episode_index"], return_index=True, return_counts=True)
            for number, start, count in zip(*(each.tolist() for each in numbers), strict=True):
                frames = table.slice(start, count)
                with blaming(origin := f"{file}, episode {number}"):
                    seen = {name: camera(name, number, frames) for name in cameras}
                    yield origin, _episode(frames, seen, features, config)

    return Log(steps, nbytes, load)


def _episode(
    frames: Any, cameras: dict[str, Camera], features: dict[str, Any], config: Config
) -> Episodes:
    if (column_values(frames, "frame_index") != np.arange(len(frames))).any():
        raise Misfit("'frame_index' does not count up from 0. Restore the missing frames.")
    spelling = {}
    for name in (*frames.column_names, *cameras):
        key = standard_key(name.removeprefix("next.") if name.count(".") == 1 else name)
        numeric = features.get(name, {}).get("dtype") not in ("string", *PICTURES)
        if key and (numeric or name in cameras) and not is_excluded(key, config):
            spelling[key] = name
    if not (seen := keys_under("observations", spelling)) or not keys_under("actions", spelling):
        raise Misfit(
            f"it needs an 'action' and an observation; found {', '.join(frames.column_names)}."
        )
    if seen == ["observations.state"]:  # As the Box of an environment would be.
        spelling["observations"] = spelling.pop(seen[0])
    rows = {k: column_values(frames, name) for k, name in spelling.items() if name not in cameras}
    endings = take_endings(rows, spelling, len(frames))
    endings = endings._replace(last=np.arange(len(frames)) == len(frames) - 1)
    by_key = {key: cameras[name] for key, name in spelling.items() if name in cameras}
    keys = filter(None, map(standard_key, (*features, *frames.column_names)))
    unread = tuple(key for key in keys if is_excluded(key, config))
    episodes = from_rows(rows, endings, spelling, after=config.data.observed == "after")
    return replace(episodes, cameras=by_key, unread=unread)


def _facts(feature: dict[str, Any]) -> list[tuple[str, Any]]:
    return list((feature.get("info") or feature.get("video_info") or {}).items())


def _find_video(
    info: dict[str, Any], places: dict[int, Any], name: str, number: int
) -> tuple[str, float]:
    """Its path in the dataset, and a time just before the episode's first frame."""
    if info["codebase_version"].startswith("v2"):
        place = {"episode_chunk": number // info["chunks_size"], "episode_index": number}
        return info["video_path"].format(video_key=name, **place), 0
    place = {key: places[number][f"videos/{name}/{key}"] for key in ("chunk_index", "file_index")}
    start = places[number][f"videos/{name}/from_timestamp"] - 0.1 / info["fps"]
    return info["video_path"].format(video_key=name, **place), max(0, start)


def _video(file: Path, start: float, count: int, name: str) -> Iterator[np.ndarray]:
    import imageio_ffmpeg

    # With its format stated, ffmpeg cannot take a file for a list of others to fetch.
    before, after = ["-f", "mp4", "-ss", f"{start:.6f}"], ["-frames:v", str(count)]
    reader = imageio_ffmpeg.read_frames(
        str(file.absolute()), input_params=before, output_params=after
    )
    decoded = 0
    try:
        with closing(reader):
            width, height = next(reader)["size"]
            for frame in reader:
                decoded += 1
                yield np.frombuffer(frame, np.uint8).reshape(height, width, 3)
    except (OSError, RuntimeError):  # Their text is ffmpeg's whole log.
        pass
    if decoded != count:
        raise DreamerError(
            f"{file} is missing, damaged or too short: it gave {decoded:,} of an episode's "
            f"{count:,} frames. Copy it again, or set env.exclude=[{name.partition('.')[2]}]."
        )


def _images(cells: Any, name: str) -> Iterator[np.ndarray]:
    from PIL import Image

    for index, cell in enumerate(cells):
        try:
            picture = Image.open(io.BytesIO(cell["bytes"].as_py()), formats=("PNG", "JPEG"))
            yield np.asarray(picture.convert("RGB"))
        except (OSError, LookupError, TypeError):
            raise Misfit(f"'{name}' has no picture at frame {index}. Copy it again.") from None
