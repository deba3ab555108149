"""Where a command's settings meet those that its run directory holds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from dreamer.runs.directory import CONFIG, MARKER, has_checkpoint
from dreamer.settings.composition import Composer, hydra_set_aside
from dreamer.settings.config import Config
from dreamer.settings.files import read_stored
from dreamer.settings.merging import compose_values, merge

# Other keys take their defaults from these.
SHAPING_KEYS = {"env", "env.obs", "recipe", "size", "experiment"}


def load_config(overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> Config:
    return settle(Composer(Config, "train", overrides, config_dirs).compose_one())


def config_from_values(values: Mapping[str, Any]) -> Config:
    with hydra_set_aside():
        composed, typed = compose_values(values)
        return merge(composed, _stored_config, None, typed)


def settle(composed: DictConfig, run_dir: str | None = None) -> Config:
    return merge(composed, _stored_config, run_dir, None)


def _stored_config(path: Path, keys: list[str]) -> Config | None:
    if not has_checkpoint(path):
        # A run that died before its first checkpoint can still become a different one.
        if not ((path / MARKER).exists() and (path / CONFIG).exists()) or SHAPING_KEYS & set(keys):
            return None
    elif not (path / CONFIG).exists():
        from dreamer.runs.checkpoints import load_newest  # Only here, as it imports torch.

        return load_newest(path).config
    fix = "Mend the file, or delete it to use the last checkpoint's settings."
    return read_stored(path / CONFIG, fix)
