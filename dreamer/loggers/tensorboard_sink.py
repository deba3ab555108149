"""Logging to TensorBoard's event files, with frames as the step, or offline with updates."""

import io
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import imageio_ffmpeg
from PIL import Image

from dreamer.loggers.sinks import Row, Sink, receive_rows

FOLDER = "tensorboard"
TIMEOUT, FLUSH_SECONDS = 60, 10


def open_tensorboard(run_dir: Path, reached: int, axis: str = "frames") -> Sink:
    """What was logged beyond `reached` describes lost training, and TensorBoard will hide it."""
    folder = run_dir / FOLDER if axis == "frames" else run_dir / FOLDER / "offline"
    return Sink("TensorBoard", TIMEOUT, f"{__name__}:_serve", folder, reached, axis)


def _serve(connection: Connection, folder: Path, reached: int, axis: str) -> None:
    # torch's SummaryWriter would import torch, and moviepy for videos.
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(folder), flush_secs=FLUSH_SECONDS)
    start = SessionLog(status=SessionLog.START)
    writer.add_event(Event(wall_time=time.time(), step=reached + 1, session_log=start))

    def write(row: Row) -> None:
        values = [{"tag": key, **_content(value)} for key, value in row.items() if key != axis]
        writer.add_event(Event(wall_time=time.time(), step=row[axis], summary={"value": values}))

    receive_rows(connection, write)
    writer.close()
    connection.send(True)


def _content(value: float | Path) -> dict[str, Any]:
    if not isinstance(value, Path):
        return {"simple_value": value}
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
