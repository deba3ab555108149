"""How well the world model predicts logged episodes that it has not trained on."""

import numpy as np

from dreamer.learning.open_loop import OBSERVED_ROWS, PREDICTED_ROWS, predict_open_loop
from dreamer.models.world import WorldModel
from dreamer.replay.logged import LoggedRows, windows_at

WINDOWS = 32


class HeldOut:
    """The same windows every time, beside as many that are trained on."""

    def __init__(self, logged: LoggedRows) -> None:
        self._storage, self._windows = logged.storage, {}
        for length in range(OBSERVED_ROWS + PREDICTED_ROWS, 1, -1):  # As far as episodes last.
            starts = {
                name: logged.window_starts(length, held_out, one_episode=True)
                for name, held_out in (("held_out", True), ("trained", False))
            }
            if all(each.size for each in starts.values()):
                for name, each in starts.items():
                    spread = np.linspace(0, len(each) - 1, WINDOWS).astype(int)
                    self._windows[name] = windows_at(each[spread], length)
                break

    def errors(self, world: WorldModel) -> dict[str, float]:
        """Of open-loop predictions. Empty if nothing is held out."""
        errors = {}
        for name, index in self._windows.items():
            observed = min(OBSERVED_ROWS, index.serial.shape[1] // 2)
            result = predict_open_loop(world, self._storage.read(index), observed)
            errors[f"data/{name}_error"] = float(result.errors.mean())
        return errors
