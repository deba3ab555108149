"""Play episodes with a run's newest checkpoint. The last line printed is JSON."""

import functools
import json
import logging
import statistics
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dreamer.api.policy import load_controller
from dreamer.cli.command import read_settings, run_command
from dreamer.collection.evaluation import play_episodes
from dreamer.envs.isolated import Isolated
from dreamer.envs.mistakes import describe
from dreamer.envs.protocol import Environment
from dreamer.errors import DreamerError, explain
from dreamer.models.agent import Controller
from dreamer.runs.checkpoints import load_newest
from dreamer.runs.video import VideoWriter
from dreamer.settings.config import Config, Count, Whole
from dreamer.spaces import Spaces
from dreamer.system.devices import configure_process
from dreamer.system.signals import STOPS, handle_signals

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
    # Unwinding closes the environment, which the default action of a signal would not.
    handle_signals(lambda number, _: sys.exit(128 + number) if number in STOPS else None)
    checkpoint = load_newest(settings.run_dir)
    config, spaces, controller = checkpoint.config, checkpoint.spaces, load_controller(checkpoint)
    frames = checkpoint.content["counters"]["frames"]
    try:
        episodes = play_episodes(config, spaces, controller, settings.episodes, settings.seed)
    except DreamerError:
        raise
    except Exception as error:
        raise DreamerError(f"{config.env.name} failed. {describe(error)}") from None
    video = problem = None
    if settings.video != "false":
        path = checkpoint.path.parents[1] / "videos" / f"evaluation_{frames:09d}.mp4"
        try:
            _film(path, config, spaces, controller, settings.seed)
            video = str(path)
        except Exception as error:
            problem = (
                f"No video: {explain(error) if isinstance(error, OSError) else describe(error)}"
            )
    if problem and settings.video == "auto":
        log.warning("%s", problem)
    returns = [episode.total_reward for episode in episodes]
    summary = {"return_mean": statistics.fmean(returns), "return_std": statistics.pstdev(returns)}
    print(
        json.dumps(
            summary
            | {"returns": returns, "episodes": len(returns), "frames": frames, "video": video}
        )
    )
    if problem and settings.video == "true":
        raise DreamerError(problem)


def _film(path: Path, config: Config, spaces: Spaces, controller: Controller, seed: int) -> None:
    """Plays the first episode again in another process, where rendering can crash or hang alone."""
    path.parent.mkdir(exist_ok=True)
    make = functools.partial(Isolated, video=True, timeout=config.collector.handshake_timeout)
    with closing(VideoWriter(path)) as writer:

        def add_frame(env: Environment) -> None:
            writer.add(env.render(), fps=1 / env.seconds_per_step)

        play_episodes(config, spaces, controller, 1, seed, add_frame, make)


if __name__ == "__main__":
    run_command(main)
