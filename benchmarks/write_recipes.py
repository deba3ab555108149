"""Refresh recipes.json after changing a recipe."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dreamer.training.run_settings import load_config

OVERRIDES = {
    "fast": [],
    **{f"fast {size}": [f"size={size}"] for size in ("1m", "12m", "50m")},
    **{f"v3 {size}": ["recipe=v3", f"size={size}"] for size in ("1m", "12m", "200m")},
}


def resolved_recipes() -> dict[str, Any]:
    configs = {name: load_config(overrides) for name, overrides in OVERRIDES.items()}
    return {
        name: {"model": asdict(c.model), "learner": asdict(c.learner)}
        for name, c in configs.items()
    }


if __name__ == "__main__":
    Path(__file__).with_name("recipes.json").write_text(json.dumps(resolved_recipes()) + "\n")
