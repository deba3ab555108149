"""Logging to TensorBoard's event files, with frames as the step, or offline with updates."""

import io
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import imageio_ffmpeg
from PIL import Image

from dreamer.errors import DreamerError
from dreamer.loggers.sinks import Sink, receive_rows
from dreamer.runs.metrics import read_metrics

FOLDER = "tensorboard"
TIMEOUT, FLUSH_SECONDS = 60, 10
COUNTERS = ("frames", "steps", "updates", "seconds")  # In every row. The last at a step will do.

Point = tuple[int, str, float | Path | None]  # Step, tag and value. None was not finite.


class Steps:
    """TensorBoard keeps one point of a tag for each step, and several episodes may end at once.

    So a point whose step is taken gets the next that is free.
    """

    def __init__(self, axis: str) -> None:
        self._axis, self._last = axis, dict[str, int]()

    def place(self, row: Mapping[str, Any]) -> list[Point]:
        points = []
        for tag, value in row.items():
            taken = -1 if tag in COUNTERS else self._last.get(tag, -1)
            self._last[tag] = max(row[self._axis], taken + 1)
            if tag != self._axis:
                points.append((self._last[tag], tag, value))
        return points


def open_tensorboard(run_dir: Path, reached: int, axis: str = "frames") -> Sink:
    """What was logged beyond `reached` describes lost training, and TensorBoard will hide it."""
    folder = run_dir / FOLDER if axis == "frames" else run_dir / FOLDER / "offline"
    steps, beyond = Steps(axis), []  # Points that were moved past `reached`, and are not lost.
    with suppress(DreamerError):  # Metrics that were edited by hand are no reason to refuse a run.
        rows = (row for row in read_metrics(run_dir) if axis in row)
        beyond = [point for row in rows for point in steps.place(row) if point[0] > reached]
    return Sink("TensorBoard", TIMEOUT, f"{__name__}:_serve", folder, reached, steps, beyond)


def _serve(
    connection: Connection, folder: Path, reached: int, steps: Steps, beyond: list[Point]
) -> None:
    # torch's SummaryWriter would import torch, and moviepy for videos.
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(folder), flush_secs=FLUSH_SECONDS)
    start = SessionLog(status=SessionLog.START)
    writer.add_event(Event(wall_time=time.time(), step=reached + 1, session_log=start))

    def write(points: list[Point]) -> None:
        for step, tag, value in points:
            summary = {"value": [{"tag": tag, **_content(value)}]}
            writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))

    write(beyond)
    receive_rows(connection, lambda row: write(steps.place(row)))
    writer.close()
    connection.send(True)


def _content(value: float | Path | None) -> dict[str, Any]:
    if not isinstance(value, Path):
        return {"simple_value": math.nan if value is None else value}
    data = _as_gif(value) if value.suffix == ".mp4" else value.read_bytes()
    width, height = Image.open(io.BytesIO(data)).size
    return {"image": {"encoded_image_string": data, "width": width, "height": height}}


def _as_gif(video: Path) -> bytes:
    """TensorBoard plays no other kind of video."""
    reader, gif = imageio_ffmpeg.read_frames(str(video)), io.BytesIO()
    facts = next(reader)
    first, *rest = (Image.frombytes("RGB", facts["size"], frame) for frame in reader)
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 / facts["fps"], loop=0)
    return gif.getvalue()
