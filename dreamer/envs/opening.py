"""Opens the environment that a config describes."""

import dataclasses

from dreamer.envs.lifetime import close_all
from dreamer.envs.protocol import Environment
from dreamer.errors import DreamerError
from dreamer.settings.config import EnvConfig


def make_environment(
    config: EnvConfig, seed: int, video: bool = False, copies: int = 1, trial: bool = False
) -> Environment:
    """With `video`, the environment can `render`. A batched one is asked for `copies` of itself.

    A `trial` is no part of a run, so its wrappers record no videos.
    """
    if config.suite == "none":
        raise DreamerError("There is no environment. Name one, such as env=gym env.id=Pendulum-v1.")
    # Imported here, so that a process pays only for the kind of environment that it holds.
    if config.suite == "dmc" and not config.wrappers:
        from dreamer.envs.dmc import ControlSuite

        return ControlSuite(config, seed, video)
    from dreamer.envs.batched import Batched
    from dreamer.envs.dm_adapter import FromDmEnv
    from dreamer.envs.gym import Gymnasium
    from dreamer.envs.layers import part_recorders
    from dreamer.envs.making import is_batched, make
    from dreamer.envs.normalizers import settle_normalizers

    env = make(config, seed, video or config.obs != "state", copies)
    if isinstance(env.unwrapped, FromDmEnv):  # Any pixels are among its observations already.
        config = dataclasses.replace(config, obs="state")
    try:
        if config.obs == "both":
            raise DreamerError(
                f"env.obs=both is for dm_control. Give {config.name} a Dict observation with the "
                "picture in it, and leave env.obs=state."
            )
        part_recorders(env, trial)
        bypassed = settle_normalizers(env, config, trial)
        opened = (Batched if is_batched(env) else Gymnasium)(env, config, seed)
        opened.spaces = dataclasses.replace(opened.spaces, bypassed=bypassed)
        return opened
    except BaseException:
        close_all([env], config.close_timeout)
        raise
