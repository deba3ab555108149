"""A run directory, as a Python user holds it."""

from pathlib import Path

from dreamer.api.policy import Policy, load_policy
from dreamer.api.world import LoadedWorldModel, load_world_model
from dreamer.errors import user_path
from dreamer.runs.checkpoints import Choice
from dreamer.runs.metrics import Row, read_metrics


class Run:
    """A training run on disk. `fit` returns one, and `Run(run_dir)` opens an earlier one.

    Args:
        path: The run's directory. It may still be training.
        trust: Lets a run that someone else made run the code that it names.

    Attributes:
        path: That directory, as an absolute `Path`.
    """

    def __init__(self, path: str | Path, *, trust: bool = False) -> None:
        self.path, self._trust = user_path(path).absolute(), trust

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def metrics(self) -> list[Row]:
        """Every row so far, oldest first. Rows of different kinds have different keys."""
        return read_metrics(self.path)

    def policy(self, checkpoint: Choice = "latest") -> Policy:
        """Its policy, as from `load_policy`.

        Args:
            checkpoint: "latest", or "best" by evaluation return.
        """
        return load_policy(self.path, checkpoint, trust=self._trust)

    def world_model(self, checkpoint: Choice = "latest") -> LoadedWorldModel:
        """Its world model, as from `load_world_model`.

        Args:
            checkpoint: "latest", or "best" by evaluation return.
        """
        return load_world_model(self.path, checkpoint, trust=self._trust)
