"""Arrays with an axis of episodes or environments beside time, or with rows never filled."""

import numpy as np

from dreamer.data.episodes import FLAGS, Arrays, Misfit, keys_under


def unstacked(arrays: Arrays, spelling: dict[str, str]) -> tuple[Arrays, np.ndarray]:
    """Every array with time as its only leading axis, and the last step of each stream in it."""
    acted, seen = (keys_under(role, arrays)[0] for role in ("actions", "observations"))
    scalars = [key for key in ("rewards", "dones", "terminations") if key in arrays]
    streams, shape = 1, arrays[scalars[0]].shape if scalars else ()
    if shape[1:] not in ((), (1,)):
        if shape[2:] not in ((), (1,)) or len({arrays[key].shape[:2] for key in scalars}) > 1:
            raise Misfit(
                f"'{spelling[scalars[0]]}' has shape {list(shape)}. Save one number for each step."
            )
        axis = _time_axis(arrays, seen, shape[:2], spelling[seen])
        streams, steps = shape[1 - axis], shape[axis]
        for key, array in arrays.items():
            leading = array.shape[:2] if axis else array.shape[1::-1]
            if leading not in ((streams, steps), (streams, steps + 1)):
                raise Misfit(
                    f"'{spelling[key]}' has shape {list(array.shape)}, and "
                    f"'{spelling[scalars[0]]}' {list(shape)}. Save all as [episodes, steps, ...]."
                )
        arrays = {k: np.moveaxis(x, axis, 1).reshape(-1, *x.shape[2:]) for k, x in arrays.items()}
    count = len(arrays[acted])
    filled = np.ones((streams, count // streams), bool)
    if count and all(len(array) == count for array in arrays.values()):
        used = np.any([x.reshape(count, -1).any(1) for x in arrays.values()], 0)
        filled = np.logical_or.accumulate(used.reshape(streams, -1)[:, ::-1], 1)[:, ::-1]
    if not filled.all():
        arrays = {key: array[filled.ravel()] for key, array in arrays.items()}
    return arrays, filled.sum(1).cumsum()[filled.any(1)] - 1


def _time_axis(arrays: Arrays, seen: str, shape: tuple[int, ...], name: str) -> int:
    now, then = arrays[seen], arrays.get(f"next_{seen}")
    if now.shape[:2] != shape or shape[0] == 1:  # One more observation than actions.
        return int(now.shape[:2] != (shape[0] + 1, shape[1]))
    if then is not None and then.shape == now.shape:
        now, then = (array.reshape(*shape, -1) for array in (now, then))
        pairs = ((then[:-1], now[1:]), (then[:, :-1], now[:, 1:]))
        down, across = ((np.isclose(a, b).all(-1) & a.any(-1)).sum() for a, b in pairs)
        return int(across >= down)
    flags = [arrays[key] for key in FLAGS if key in arrays and arrays[key].shape[:2] == shape]
    if flags:
        last = np.any([each.reshape(*shape, -1).any(-1) for each in flags], 0)
        if last[-1].all() != last[:, -1].all():
            return int(last[:, -1].all())
    raise Misfit(
        f"'{name}' has shape {list(now.shape)}, and nothing tells [episodes, steps, ...] from "
        "[steps, environments, ...]. Add 'next_observations', or save each in a file of its own."
    )
