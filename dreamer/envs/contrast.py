"""Hold real observations against the way that each image is to be read."""

import dataclasses

import numpy as np

from dreamer.envs.pictures import Picture, channels_last
from dreamer.envs.routing import MAX_TABLE, covers
from dreamer.settings.config import EnvConfig
from dreamer.spaces import FAR, Field

FAINT_LEVELS = 16  # Of 255. A picture that spans fewer has next to no contrast.
SLACK = 0.01  # Of the bounds' span.
USUAL_SCALES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))


def reread(field: Field, samples: list[np.ndarray], config: EnvConfig) -> tuple[Field, str | None]:
    """The field as its successive `samples` show that it should be read, and what to say of it."""
    images = np.stack([channels_last(field, sample) for sample in samples]).astype(np.float32)
    seen = images[abs(images) < FAR]  # The sky of a depth image says nothing of its scale.
    if not seen.size or seen.min() == seen.max():
        return field, None
    least, most = float(seen.min()), float(seen.max())
    found = f"Observation '{field.name()}' lay in [{least:g}, {most:g}] at first"
    if scale := _tighter_scale(field, least, most):
        return dataclasses.replace(field, black=scale[:1], white=scale[1:]), (
            f"{found}, so it is read as an image from {scale[0]:g} to {scale[1]:g}. "
            "If it can leave that range, give its Box the true bounds."
        )
    if not _is_faint(field, images):
        return field, None
    forced = config.obs == "pixels" or any(covers(name, field.name()) for name in config.as_image)
    if field.size <= MAX_TABLE and not forced:
        return dataclasses.replace(field, kind="vector"), (
            f"{found}, which an 8-bit picture would hardly show, so it is read as numbers. "
            f"If it is a picture, tighten its Box's bounds or set env.as_image=[{field.name()}]."
        )
    return field, (
        f"{found}, so as a picture it is nearly black or flat ({field.reading()}). Unless it only "
        f"starts so, tighten its Box's bounds or set env.as_vector=[{field.name()}]."
    )


def beyond_scale(picture: Picture, value: np.ndarray) -> str | None:
    """What to say if the picture's scale cuts finite values off."""
    image = channels_last(picture.field, value).astype(np.float32)
    slack = SLACK * (picture.white - picture.black) * picture.bounded
    outside = (image < picture.black - slack) | ((image > picture.white + slack) & picture.bounded)
    if not (lost := image[outside & (abs(image) < FAR)]).size:
        return None
    black, white = picture.black.min(), picture.white.max()
    expected = f"in [{black:g}, {white:g}]" if picture.bounded.all() else f"above {black:g}"
    return (
        f"Observation '{picture.field.name()}' should lie "
        f"{expected if picture.black.size == 1 else 'within its bounds'}, but spans "
        f"[{lost.min():g}, {lost.max():g}] beyond that. An image is scaled by its bounds, so "
        "correct those of its Box."
    )


def _tighter_scale(field: Field, least: float, most: float) -> tuple[float, float] | None:
    """For a float image whose Box has no bounds, or those of bytes."""
    # One channel from 0 upwards is depth, which may be near at first and far later.
    unbounded = not field.high and (not field.low or field.channels % 3 == 0)
    if np.dtype(field.dtype).kind != "f" or field.black or not (unbounded or field.high == (255,)):
        return None
    for black, white in USUAL_SCALES:
        slack = SLACK * (white - black)
        if black - slack <= least and most <= white + slack:
            filled = most - least >= (white - black) / 4
            return (black, white) if filled and field.high != (white,) else None
    return None


def _is_faint(field: Field, images: np.ndarray) -> bool:
    """Whether 8 bits would lose most of the contrast, or most changes, of `images` [T, H, W, C]."""
    levels = Picture(field).levels(images, np)
    finite = abs(images) < FAR
    changed = (images[1:] != images[:-1]) & finite[1:] & finite[:-1]
    unseen = abs(levels[1:] - levels[:-1])[changed] < 0.5
    # A camera's noise also makes small changes, but a camera is not as small as a table.
    blurred = field.size <= MAX_TABLE and unseen.size and unseen.mean() > 0.25
    return bool(blurred or np.ptp(levels[finite]) < FAINT_LEVELS)
