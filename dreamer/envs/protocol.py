"""What the rest of the package asks of an environment. Values are in the environment's units."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from dreamer.config import EnvConfig
from dreamer.envs.lifetime import close_all
from dreamer.spaces import Spaces


class Transition(NamedTuple):
    observation: Any
    reward: float  # Summed over the action repeat.
    is_last: bool
    is_terminal: bool
    frames: int


class Environment(Protocol):
    spaces: Spaces
    seconds_per_step: float

    def reset(self) -> Any: ...

    def step(self, action: Any) -> Transition: ...

    def render(self) -> np.ndarray:
        """A picture for people, uint8 [H, W, 3]."""

    def close(self) -> None: ...


def make_environment(
    config: EnvConfig, seed: int, video: bool = False, copies: int = 1
) -> Environment:
    """With `video`, the environment can `render`. A batched one is asked for `copies` of itself."""
    # Imported here because dm_control picks its renderer at import, and Gymnasium is optional.
    if config.suite == "dmc":
        from dreamer.envs.dmc import ControlSuite

        return ControlSuite(config, seed, video)
    from dreamer.envs.batched import Batched
    from dreamer.envs.gym import Gymnasium
    from dreamer.envs.making import is_batched, make

    env = make(config, video or config.obs == "pixels", copies)
    try:
        return (Batched if is_batched(env) else Gymnasium)(env, config, seed)
    except BaseException:
        close_all([env], config.close_timeout)
        raise
