"""Settings that contradict each other."""

from dreamer.errors import DreamerError
from dreamer.settings.algorithm import GROUPS
from dreamer.settings.config import Config


def check_rules(config: Config) -> None:
    for broken, message in _rules(config):
        if broken:
            raise DreamerError(message)


def _rules(config: Config) -> list[tuple[object, str]]:
    """Each contradiction, and what to say about it."""
    env, collector, learner, rssm = config.env, config.collector, config.learner, config.model.rssm
    dmc, gym, span = env.suite == "dmc", env.suite == "gym", env.action_range
    data = config.data
    least_rows = collector.envs * max(learner.window, collector.rollout_length)
    image = config.model.image
    blocks = rssm.cell == "block" or image.network == "pooled"
    return [
        (config.run_dir == "", "run_dir is empty; give a directory, or leave the key out."),
        (config.init_from == "", "init_from is empty; give a run directory, or leave it out."),
        (
            env.factory and (not gym or env.id or env.domain or env.task),
            "env.factory makes the whole environment; use env=gym, and drop any env.id, "
            "env.domain and env.task.",
        ),
        (
            {"return", "length", "frames"} & set(config.log.info),
            "log.info cannot name return, length or frames, which are ours; rename it in info.",
        ),
        (
            not env.camera or len(set(env.camera)) < len(env.camera),
            "env.camera must name each camera once, as in env.camera=0 or env.camera=[0,1].",
        ),
        (
            len(env.image_size) not in (1, 2) or any(n % 16 or n > 480 for n in env.image_size),
            "env.image_size must be one side or [height,width], in multiples of 16 up to 480.",
        ),
        (
            image.network == "strided" and set(env.image_size) != {64},
            "The strided network of recipe=v1 takes only env.image_size=64.",
        ),
        (
            config.constraint.key == ""
            or (config.constraint.key is None) != (config.constraint.limit is None),
            "constraint.key and constraint.limit go together: give both, as in constraint.key=cost "
            "constraint.limit=25, or set both to null.",
        ),
        (
            config.constraint.key in ("return", "length", "frames"),
            "constraint.key cannot be return, length or frames, which are ours; rename it in info.",
        ),
        (
            config.constraint.key and not learner.rewards.task,
            "constraint.key needs the task's reward; set learner.rewards.task above 0.",
        ),
        (data.path == "", "data.path is empty; give a folder, or leave the key out."),
        (
            not config.frames and not data.path,
            "frames must be at least 1, unless data.path gives logged episodes to learn from.",
        ),
        (
            data.unit_actions and env.suite == "none" and not span,
            "data.unit_actions needs the true bounds; name the environment, or env.action_range.",
        ),
        (data.updates and not data.path, "data.updates needs logged episodes; add data.path."),
        (
            not config.frames and data.updates is None,
            "With frames=0 the run is offline; say how long, such as data.updates=5000.",
        ),
        (
            env.suite == "none" and (config.frames or env.task or env.wrappers),
            "The run has no environment to act in. Give one, such as env=walker or env=gym "
            "env.id=Pendulum-v1; or stay offline, with frames=0.",
        ),
        (not gym and env.id, "env.id is for Gymnasium; add env=gym."),
        (not gym and env.batched, "env.batched is for Gymnasium; add env=gym."),
        (not dmc and not gym and env.domain, "env.domain is for dm_control; a game is env.task."),
        (env.suite == "crafter" and env.task, "env=crafter has one task; drop env.task."),
        (dmc and not env.domain, "env.domain is missing; give one, such as env.domain=walker."),
        (dmc and not env.task, "env.task is missing; give one, such as env.task=walk."),
        (
            gym and not (env.id or env.factory),
            "env.id is missing; give one, such as env.id=CartPole-v1, or an env.factory.",
        ),
        (
            gym and (env.domain or env.task),
            "env.domain and env.task are for dm_control; env=gym takes env.id.",
        ),
        (
            span is not None and (len(span) != 2 or span[0] >= span[1]),
            "env.action_range must be [low,high], with low below high.",
        ),
        (
            collector.worker_count > collector.envs,
            f"collector.workers={collector.workers} exceeds collector.envs={collector.envs}, "
            "the total; raise collector.envs.",
        ),
        (
            collector.realtime
            and (
                collector.kind != "process"
                or collector.worker_count > 1
                or env.instances not in ("auto", "one")
            ),
            "collector.realtime=true serves one device from one process; drop collector=, "
            "collector.workers and env.instances.",
        ),
        (not collector.devices, "collector.devices is empty; give at least one, such as [cpu]."),
        (
            collector.address and collector.kind != "ray",
            "collector.address is for Ray; add collector=ray.",
        ),
        (
            config.replay.capacity < least_rows,
            f"replay.capacity must be at least {least_rows}, "
            "to hold a window and a rollout of each environment.",
        ),
        (
            blocks and rssm.recurrent % GROUPS,
            f"model.rssm.recurrent must be a multiple of {GROUPS} for block-linear layers.",
        ),
        (
            image.network == "pooled" and image.channels % 2,
            "model.image.channels must be even for the pooled network.",
        ),
        (
            rssm.latent == "categorical" and not 2 <= rssm.classes <= 256,
            "model.rssm.classes must be from 2 to 256 for categorical latents.",
        ),
        (
            learner.rewards.disagreement and config.model.ensemble.members < 2,
            "learner.rewards.disagreement needs an ensemble: set model.ensemble.members=3.",
        ),
        (
            learner.rewards.magnitude and not config.model.magnitude_width,
            "learner.rewards.magnitude needs its head: set model.magnitude_width=32.",
        ),
        (
            not (learner.rewards.task or learner.rewards.disagreement),
            "With learner.rewards.task=0 the actor has no reward. To explore without the task's, "
            "set learner.rewards.disagreement=1.",
        ),
        (
            learner.discount is None and config.model.continuation.includes_discount,
            "model.continuation.includes_discount needs a number, as in learner.discount=0.99.",
        ),
        (
            config.model.outcomes_from == "h" and config.model.continuation.includes_discount,
            "model.continuation.includes_discount needs model.outcomes_from=state.",
        ),
        (
            learner.foresight_min > learner.foresight_max,
            "learner.foresight_min exceeds learner.foresight_max; raise the latter.",
        ),
        (
            learner.weights.replay_value and learner.value_includes_arrival,
            "learner.weights.replay_value needs learner.value_includes_arrival=false.",
        ),
    ]
