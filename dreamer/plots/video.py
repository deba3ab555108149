"""Videos of what an agent does and predicts."""

from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
from PIL import Image

ZOOM = 2


class VideoWriter:
    """Streams uint8 frames [H, W, 3] to an MP4 file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._encoder: Any = None

    def add(self, frame: np.ndarray, fps: float) -> None:
        """The first frame sets the size and the rate."""
        if self._encoder is None:
            self._path.open("wb").close()  # ffmpeg's failure to do so would go unnoticed.
            self._size = size = (frame.shape[1], frame.shape[0])
            self._encoder = imageio_ffmpeg.write_frames(
                str(self._path),
                size,
                fps=fps,
                quality=7,
                macro_block_size=2,
                ffmpeg_log_level="error",
            )
            self._encoder.send(None)
        if frame.shape[1::-1] != self._size:
            frame = np.asarray(Image.fromarray(frame).resize(self._size))
        self._encoder.send(np.ascontiguousarray(frame))

    def close(self) -> None:
        if self._encoder is not None:
            self._encoder.close()


def write_dream_video(path: Path, truth: np.ndarray, prediction: np.ndarray) -> None:
    """Images [B, T, H, W, C] in [0, 1]: rows of truth, prediction and error; a column a window."""
    prediction = prediction.clip(0, 1)
    panels = np.concatenate([truth, prediction, (prediction - truth + 1) / 2], axis=2)
    # Channels that are not whole colour images are shown one by one, in grey.
    channels = panels.shape[-1]
    views = np.split(panels, channels // 3 if channels % 3 == 0 else channels, axis=-1)
    columns = [
        np.broadcast_to(window, (*window.shape[:-1], 3)) for view in views for window in view
    ]
    writer = VideoWriter(path)
    for frame in (255 * np.concatenate(columns, axis=2)).round().astype(np.uint8):
        writer.add(frame.repeat(ZOOM, 0).repeat(ZOOM, 1), fps=8)
    writer.close()
