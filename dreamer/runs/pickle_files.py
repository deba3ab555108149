"""Where the pickles of passed objects lie, so that each checkpoint keeps those it was made with.

The run's `code/` serves `config.yaml`, and every checkpoint that has no `code/` of its own.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

from dreamer.runs.files import own_folder, remove, write_durably

CODE = "code"

Pickles = Mapping[str, bytes]  # By file name.


def write_pickles(owner: Path, pickles: Pickles) -> None:
    """`owner` is a run directory or a checkpoint."""
    for name, pickled in pickles.items():
        write_durably(own_folder(owner / CODE) / name, pickled)


def changed_pickles(folder: Path, pickles: Pickles) -> dict[str, bytes]:
    """Those of which `folder` holds another version."""
    held = {name: (folder / name).read_bytes() for name in pickles if (folder / name).exists()}
    return {name: pickles[name] for name in held if held[name] != pickles[name]}


def replace_pickles(run_dir: Path, pickles: Pickles) -> None:
    if changed := changed_pickles(run_dir / CODE, pickles):
        for manifest in list(run_dir.glob(f"*/{'[0-9]' * 8}/manifest.json")):
            if manifest.parents[1].name in ("checkpoints", "best"):
                keep_own_pickles(manifest.parent)
        write_pickles(run_dir, changed)


def keep_own_pickles(checkpoint: Path) -> None:
    """Makes a checkpoint independent of its run's `code/`."""
    shared, partial = checkpoint.parents[1] / CODE, checkpoint / f"{CODE}.partial"
    if shared.exists() and not (checkpoint / CODE).exists() and not checkpoint.is_symlink():
        remove(partial)
        shutil.copytree(shared, partial, symlinks=True).rename(checkpoint / CODE)
