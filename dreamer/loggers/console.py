"""What a run prints."""

import sys
import time
from collections.abc import Mapping

from tqdm import tqdm

from dreamer.spaces import Field, Spaces

LINE_SECONDS = 10.0


def print_summary(spaces: Spaces, facts: Mapping[str, object]) -> None:
    lines = [
        ("observes", f"{_shape(f, 'observation')} -> {f.reading()}") for f in spaces.observations
    ]
    for field in spaces.actions:
        values = (
            f"in [{min(field.low):g}, {max(field.high):g}]"
            if field.kind == "vector"
            else f"from {list(field.classes)} choices"
        )
        lines.append(("acts", f"{_shape(field, 'action')} {values}"))
    if spaces.masked:
        source = ", ".join(spaces.mask_keys) or "the mask in info, or from action_masks()"
        lines.append(("acts", f"only as {source} allows"))
    first, *rest = ((name, str(fact)) for name, fact in facts.items() if fact is not None)
    for name, text in (first, *lines, *rest):
        print(f"{name:<12}{text}", flush=True)


def _shape(field: Field, unnested: str) -> str:
    return f"{field.name(unnested)} {field.dtype}{list(field.shape)}"


class _Bar(tqdm):
    monitor_interval = 0  # Its thread would outlast the run.


class Progress:
    """A bar on a terminal; otherwise a plain line every few seconds."""

    def __init__(self, frames: int, total: int) -> None:
        self._total = total
        # Times and frames: at the start, at the last line, and at the last line with fewer frames.
        self._start = self._last = self._behind = (time.monotonic(), frames)
        self._bar = None
        if sys.stdout.isatty():
            self._bar = _Bar(
                total=total,
                initial=frames,
                unit=" frames",
                unit_scale=True,
                smoothing=0.02,
                dynamic_ncols=True,
                file=sys.stdout,
            )

    def show(
        self, frames: int, updates: int, mean_return: float | None, final: bool = False
    ) -> None:
        shown = "-" if mean_return is None else f"{mean_return:.4g}"
        status = f"return {shown}, {updates:,} updates"
        if self._bar is not None:
            if new := min(frames, self._total) - self._bar.n:
                self._bar.set_postfix_str(status, refresh=False)
                self._bar.update(new)
            return
        now = time.monotonic()
        if final or now - self._last[0] >= LINE_SECONDS:
            # Frames come in bursts, and a slow learner may take many lines to work one off.
            if frames > self._last[1]:
                self._behind = self._last
            then, frames_then = since = self._start if final else self._behind
            speed, self._last = (frames - frames_then) / (now - then), (now, frames)
            # The first interval holds start-up and compiling, so it predicts nothing.
            steady = final or since is not self._start
            to_go = max(0, self._total - frames)
            left = tqdm.format_interval(to_go / speed) if speed and steady else "?"
            rate = f"{speed:,.0f}" if speed >= 10 else f"{speed:.2g}" if speed else "?"
            done = f"{frames:,}/{self._total:,} frames"
            print(f"{done}, {status}, {rate} frames/s, {left} left", flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
