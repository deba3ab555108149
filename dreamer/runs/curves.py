"""Learning curves: of runs, joined over seeds, and of published results."""

import csv
import glob
import io
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from dreamer.config import Config
from dreamer.errors import DreamerError, explain, suggest, user_path
from dreamer.runs.directory import CONFIG
from dreamer.runs.metrics import METRICS, read_metrics
from dreamer.schema import flatten, parse

BINS = 25
# Runs that differ only in these are repeats of one experiment.
INCIDENTAL = ("seed", "run_dir", "frames", "wandb.", "log.", "eval.", "checkpoint.", "profile.")
REFERENCE_COLUMNS = ("method", "obs", "task", "frames", "mean", "std")

Task = tuple[str, str]  # Name and observation type.


class Curve(NamedTuple):
    label: str
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def find_runs(patterns: Sequence[str]) -> list[Path]:
    runs = []
    for pattern in patterns:
        path = user_path(pattern)
        folders = [path] if path.exists() else list(map(Path, glob.glob(str(path))))
        found = [file.parent for folder in folders for file in folder.rglob(METRICS)]
        if not found:
            for folder in filter(Path.is_dir, folders):
                os.listdir(folder)  # Raises if it may not be read, which `rglob` passes over.
            raise DreamerError(
                f"runs names '{pattern}', which holds no {METRICS}. Give a run directory."
            )
        runs += found
    return sorted(set(runs))


def run_curves(runs: Sequence[Path], x: str, metric: str) -> dict[Task, list[Curve]]:
    """Per task, a curve for each distinct config: the mean over its seeds, within their range."""
    groups: dict[Task, dict[str, tuple[dict[str, Any], list[np.ndarray]]]] = defaultdict(dict)
    for run in runs:
        try:
            stored = yaml.safe_load((run / CONFIG).read_bytes())
            env = parse(Config, stored).env
        except FileNotFoundError:
            raise DreamerError(f"{run} has no {CONFIG}. Give a run directory.") from None
        except (DreamerError, yaml.YAMLError) as error:
            cause = " ".join(str(error).split())
            raise DreamerError(f"{run / CONFIG} is damaged; mend it. {cause}") from None
        settings = {
            key: value for key, value in flatten(stored).items() if not key.startswith(INCIDENTAL)
        }
        groups[env.name, env.obs].setdefault(repr(settings), (settings, []))[1].append(
            _points(run, x, metric)
        )
    curves: dict[Task, list[Curve]] = defaultdict(list)
    for task, by_config in groups.items():
        for settings, seeds in by_config.values():
            peers = [
                other for other, _ in by_config.values() if other["recipe"] == settings["recipe"]
            ]
            varied = [
                f"{key}={value}"
                for key, value in settings.items()
                if any(p.get(key) != value for p in peers)
            ]
            name = " ".join([settings["recipe"], *varied[:3]])
            label = f"{name} ({len(seeds)} seed{'s' * (len(seeds) > 1)})"
            curves[task].append(join_seeds(label, seeds))
    return curves


def join_seeds(label: str, seeds: Sequence[np.ndarray]) -> Curve:
    """Each seed is points [N, 2]. They are binned, then compared where all seeds have data."""
    width = max(points[:, 0].max() for points in seeds) / BINS or 1
    lines = []
    for points in seeds:
        bins = np.ceil(points[:, 0] / width)
        lines.append(np.array([points[bins == index].mean(0) for index in np.unique(bins)]))
    shortest = min(lines, key=lambda line: line[-1, 0])
    values = np.array([np.interp(shortest[:, 0], *line.T) for line in lines])
    return Curve(label, shortest[:, 0], values.mean(0), values.min(0), values.max(0))


def reference_curves(path: Path) -> dict[Task, list[Curve]]:
    """Mean within one standard deviation, per method."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DreamerError(f"Cannot read reference. {explain(error)}") from None
    text = data.decode(
        "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"
    )
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    rows = [
        [cell.strip() for cell in row]
        for row in csv.reader(io.StringIO(text, newline=None), delimiter=delimiter)
    ]
    numbered = [(number, row) for number, row in enumerate(rows, 1) if any(row)]
    header = [name.lower() for name in numbered[0][1]] if numbered else []
    if missing := [name for name in REFERENCE_COLUMNS if name not in header]:
        raise DreamerError(
            f"reference={path} lacks the columns {', '.join(missing)} in its first line."
        )
    points = defaultdict(list)
    for number, row in numbered[1:]:
        try:
            method, obs, task, frames, mean, std = (
                row[header.index(name)] for name in REFERENCE_COLUMNS
            )
            points[task, obs, method].append((float(frames), float(mean), float(std or 0)))
        except (ValueError, IndexError):
            raise DreamerError(
                f"Line {number} of {path} needs plain numbers, such as 1234.5, for frames, "
                "mean and std."
            ) from None
    curves = defaultdict(list)
    for (task, obs, method), values in points.items():
        xs, means, stds = np.array(sorted(values)).T
        curves[task, obs].append(Curve(method, xs, means, means - stds, means + stds))
    return curves


def _points(run: Path, x: str, metric: str) -> np.ndarray:
    rows = read_metrics(run)
    # An evaluation is logged after training has moved on from the weights that it scored.
    axis = "eval/frames" if x == "frames" and metric.startswith("eval/") else x
    rows = [row for row in rows if x in row]
    points = [(row.get(axis, row[x]), row[metric]) for row in rows if row.get(metric) is not None]
    if not rows:
        raise DreamerError(f"{run} has logged nothing yet. Wait for it, or leave it out.")
    if not points:
        raise DreamerError(
            f"{run} has not logged metric={metric}. {suggest(metric, {k for r in rows for k in r})}"
        )
    return np.array(points, float)
