"""Which changes a stored run can take, and which new runs can take its weights."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from dreamer.errors import DreamerError
from dreamer.runs.checkpoints import Checkpoint
from dreamer.settings.config import Config
from dreamer.settings.schema import flatten
from dreamer.settings.stored import changes
from dreamer.spaces import Field, Spaces

# These give stored weights, optimiser state or rows their shape or their meaning.
FIXED = (
    "recipe", "size", "seed", "env.", "model.", "collector.envs",
    "learner.scale_rewards", "learner.value_includes_arrival", "learner.optimiser.rule",
)  # fmt: skip
FREE = (
    "model.actor.evaluation", "model.actor.exploration_std", "model.actor.latent_noise",
    "env.instances", "env.batched", "env.close_timeout",
)  # fmt: skip
SHOWN = 6


def differences(stored: Config, wanted: Config) -> dict[str, str]:
    found = changes(stored, wanted).items()
    return {key: f"{key} {old} -> {new}" for key, (old, new) in found if key != "run_dir"}


def check_resumable(checkpoint: Checkpoint, config: Config, spaces: Spaces, ranks: int) -> None:
    changed = differences(checkpoint.config, config)
    free = {*FREE, *["collector.envs"] * checkpoint.offline}
    if checkpoint.config.env.suite == "none":  # It may be given one.
        free |= {key for key in changed if key.startswith("env.")} - {"env.action_repeat"}
    refused = [text for key, text in changed.items() if key.startswith(FIXED) and key not in free]
    if (had := _built_terms(checkpoint.config)) != (has := _built_terms(config)):
        refused.append(f"learner.terms with a weight {had} -> {has}")
    if bool(checkpoint.config.learner.baseline_rate) != bool(config.learner.baseline_rate):
        refused.append(f"{changed['learner.baseline_rate']} (the critic's unit depends on it)")
    before, after = checkpoint.spaces.declared(), spaces.declared()
    if not refused and checkpoint.config.data.path:
        check_serves(spaces, checkpoint.spaces, config.env.name)
    elif not refused and before != after:
        refused.append(
            f"the environment's spaces {_describe(before - after)} -> {_describe(after - before)}"
        )
    entries = checkpoint.content["replay"]
    if len(entries) != ranks:
        refused.append(f"ranks {len(entries)} -> {ranks} (each rank has its own replay)")
    held = checkpoint.rows_per_stream
    if "replay.capacity" in changed and held > config.replay.capacity // config.collector.envs:
        refused.append(
            f"{changed['replay.capacity']} (the stored rows need {held * config.collector.envs})"
        )
    if refused:
        more = f", and {len(refused) - SHOWN} more" if len(refused) > SHOWN else ""
        raise DreamerError(
            f"Cannot resume with these changes: {', '.join(refused[:SHOWN])}{more}. "
            "Undo them, or train into another run_dir."
        )


def check_serves(given: Spaces, learnt: Spaces, name: str) -> None:
    """Spaces that came from data have only the keys, and the ranges, that were logged."""
    observed, acted = ({f.name(): f for f in each} for each in (given.observations, given.actions))
    unmet = {
        field
        for field in learnt.observations
        if field.kind != "excluded"
        and not _fits(observed.get(field.name()), field, field.kind == "category")
    }
    unmet |= {field for field in learnt.actions if not _fits(field, acted.get(field.name()), True)}
    if unmet or len(given.actions) != len(learnt.actions):
        raise DreamerError(
            f"The run learnt with {_describe(unmet or set(learnt.actions))}, but {name} has "
            f"{_describe({*given.observations, *given.actions})}. Give the environment that the "
            "episodes come from; or, if they did not show its whole range, train anew with it."
        )
    if given.masked and not learnt.masked:
        raise DreamerError(
            f"{name} has an action mask, and the run learnt without one. Train anew with the "
            "environment given, or ignore the mask with env.action_mask=null."
        )


def _fits(sent: Field | None, taken: Field | None, bounded: bool) -> bool:
    """Whether every value of `sent` is one of `taken`."""
    if sent is None or taken is None or sent.shape != taken.shape:
        return False
    if not bounded:
        return True
    if len(sent.low) != len(taken.low) or (taken.kind == "category" and "float" in sent.dtype):
        return False
    bounds = zip(taken.low, sent.low, sent.high, taken.high, strict=True)
    margin = 1e-5 * max(map(abs, (*taken.low, *taken.high)))  # Of a change of float type.
    return all(least - margin <= low and high <= most + margin for least, low, high, most in bounds)


def _built_terms(config: Config) -> dict[str, str]:
    return {name: term.factory for name, term in config.learner.terms.items() if term.weight}


def check_transferable(source: Checkpoint, config: Config, spaces: Spaces) -> None:
    """Another task will do, and so will other bounds, if the networks are the same."""
    theirs, start = source.config, f"Cannot start from init_from={config.init_from}:"
    if (had := _interface(source.spaces)) != (has := _interface(spaces)):
        raise DreamerError(f"{start} its agent has {had}, but {config.env.name} needs {has}.")
    changed = differences(theirs, config)
    unused = () if spaces.image_channels else ("model.image.",)
    exploring = ("model.ensemble.", "model.magnitude_width")  # A run may take it up, or leave it.
    free = (*FREE, *unused, *exploring)
    if keys := [key for key in changed if key.startswith("model.") and not key.startswith(free)]:
        keys = [key for key in ("recipe", "size") if key in changed] or keys
        stored = flatten(dataclasses.asdict(theirs))
        wanted = " ".join(f"{key}={stored.get(key)}" for key in keys)
        raise DreamerError(f"{start} its networks differ from this run's. Add {wanted}.")


def check_tensors(stored: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> None:
    """The settings can be the same while the code of the user's own parts has changed."""
    for key, tensor in live.items():
        if key not in stored or stored[key].shape != tensor.shape:
            found = list(stored[key].shape) if key in stored else "none"
            raise DreamerError(
                f"The stored weights do not fit: {key} is {list(tensor.shape)} now, and the run "
                f"has {found}. Put your encoder or term back as it was, or start a new run."
            )


def _interface(spaces: Spaces) -> str:
    """What gives the networks' inputs and outputs their sizes and their order."""
    inputs = [
        *(f"{f.name()} of {f.size}" for f in spaces.observed("vector")),
        *(f"{f.name()} with {list(f.classes)} classes" for f in spaces.observed("category")),
        *(f"{f.name()} of {[*f.stored_size, f.channels]}" for f in spaces.observed("image")),
    ]
    outputs = [
        *[f"{spaces.continuous_actions} continuous"] * bool(spaces.continuous_actions),
        *[f"{list(spaces.action_classes)} choices"] * bool(spaces.action_classes),
        *["a mask"] * spaces.masked,
    ]
    return f"inputs ({', '.join(inputs)}) and actions ({', '.join(outputs)})"


def _describe(fields: set[Field]) -> str:
    return " and ".join(
        sorted(
            f"{f.name('unnamed')} {f.dtype}{list(f.shape)} from {f.low} to {f.high}" for f in fields
        )
    )
