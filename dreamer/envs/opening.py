"""Opens the environment that a config describes."""

from dreamer.envs.lifetime import close_all
from dreamer.envs.protocol import Environment
from dreamer.settings.config import EnvConfig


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
