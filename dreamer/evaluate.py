"""Play episodes with a run's newest checkpoint. The last line printed is JSON."""

import json
import logging
import statistics
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dreamer.cli.command import read_settings, run_command
from dreamer.collection.evaluation import play_episodes
from dreamer.config import Config, Count, Whole
from dreamer.devices import configure_process
from dreamer.envs.protocol import Environment
from dreamer.errors import DreamerError, explain
from dreamer.models.agent import Controller
from dreamer.policy import load_controller
from dreamer.runs.checkpoints import load_newest
from dreamer.runs.video import VideoWriter
from dreamer.spaces import Spaces

log = logging.getLogger("dreamer.evaluate")


@dataclass(frozen=True)
class Settings:
    run_dir: str
    episodes: Count
    video: Literal["auto", "true", "false"]
    seed: Whole


def main() -> None:
    settings = read_settings(Settings, "evaluate", __doc__)
    configure_process(threads=1)
    checkpoint = load_newest(settings.run_dir)
    config, spaces, controller = checkpoint.config, checkpoint.spaces, load_controller(checkpoint)
    frames = checkpoint.content["counters"]["frames"]
    video = None
    if settings.video != "false":  # First, because dm_control picks its renderer once.
        path = checkpoint.path.parents[1] / "videos" / f"evaluation_{frames:09d}.mp4"
        try:
            _film(path, config, spaces, controller, settings.seed)
            video = str(path)
        except (DreamerError, OSError) as error:
            cause = explain(error) if isinstance(error, OSError) else error
            if settings.video == "true":
                raise DreamerError(f"No video: {cause}") from None
            log.warning("No video: %s", cause)
    returns = [
        e.total_reward
        for e in play_episodes(config, spaces, controller, settings.episodes, settings.seed)
    ]
    summary = {"return_mean": statistics.fmean(returns), "return_std": statistics.pstdev(returns)}
    print(
        json.dumps(
            summary
            | {"returns": returns, "episodes": len(returns), "frames": frames, "video": video}
        )
    )


def _film(path: Path, config: Config, spaces: Spaces, controller: Controller, seed: int) -> None:
    path.parent.mkdir(exist_ok=True)
    with closing(VideoWriter(path)) as writer:

        def add_frame(env: Environment) -> None:
            writer.add(env.render(), fps=1 / env.seconds_per_step)

        play_episodes(config, spaces, controller, 1, seed, add_frame, video=True)


if __name__ == "__main__":
    run_command(main)
