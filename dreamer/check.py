"""Try an environment for a few seconds, or read logs, and report what training would make of it."""

import dataclasses
import logging
import statistics

from dreamer.cli.command import make_parser, read_arguments, run_command
from dreamer.envs.probe import Probe, describe_instances, describe_task, probe_environment
from dreamer.envs.survey import Extent, Survey, survey_environment
from dreamer.loggers.console import print_summary
from dreamer.settings.config import Config
from dreamer.settings.overrides import split_override
from dreamer.training.run_settings import load_config

log = logging.getLogger("dreamer.check")


def main() -> None:
    parser = make_parser("check", __doc__, Config)
    parser.add_argument("-cd", "--config-dir", action="append", default=[], help="as for train")
    arguments = read_arguments(parser)
    typed = arguments.overrides
    if "data.path" in (split_override(override)[0] for override in typed):
        typed = [*typed, "frames=0", "data.updates=0"]  # Then there is no task unless one is named.
    config = load_config(typed, arguments.config_dir)
    (_check_logs if config.data.path else _check_environment)(config)


def _check_logs(config: Config) -> None:
    # Only here, as they take seconds to import.
    from dreamer.data.loading import open_source, read_source
    from dreamer.data.summary import describe_rows
    from dreamer.training.logged_data import without_environment

    source = open_source(config)
    if config.env.suite == "none":
        config, probe = without_environment(config, source)
        print_summary(probe.spaces, {"logs": config.data.path})
    else:
        probe = _check_environment(config)
    rows = read_source(source, config, probe.spaces, time_limit=probe.time_limit)
    _print(describe_rows(rows, probe.spaces))
    rows.check_trainable(config.learner.window)


def _check_environment(config: Config) -> Probe:
    env, limit = config.env, config.collector.handshake_timeout
    if config.collector.realtime:
        log.info("This sends random actions to the device.")
        env = dataclasses.replace(env, instances="one")
    probe = probe_environment(env, limit, config.collector.max_failures)
    facts = {
        "task": describe_task(env, probe.spaces),
        "instances": describe_instances(probe) or "many can be open side by side",
        "renderer": probe.renderer,
    }
    print_summary(probe.spaces, facts)
    survey = survey_environment(env, probe.spaces, config.seed, limit)
    _print(_findings(survey))
    for warning in (*probe.warnings, *_warnings(survey)):
        log.warning("%s", warning)
    return probe


def _print(findings: list[tuple[str, str]]) -> None:
    for name, text in findings:
        print(f"{name:<12}{text}", flush=True)


def _findings(survey: Survey) -> list[tuple[str, str]]:
    rewards, lengths, speed = survey.rewards, survey.lengths, len(survey.rewards) / survey.seconds
    paid = sum(reward != 0 for reward in rewards) / len(rewards)
    episodes = f"none ended in {len(rewards):,} steps"
    if lengths:
        episodes = (
            f"{len(lengths):,} of {min(lengths):,} to {max(lengths):,} steps, mean "
            f"{statistics.fmean(lengths):.4g}; {survey.terminated:,} terminated"
        )
    return [
        *(("range", f"{name} {_range(extent)}") for name, extent in survey.extents.items()),
        (
            "reward",
            f"{min(rewards):.4g} to {max(rewards):.4g}, mean {statistics.fmean(rewards):.4g}, "
            f"not 0 in {paid:.1%} of steps",
        ),
        ("episodes", episodes),
        ("speed", f"{speed:,.{0 if speed >= 10 else 2}f} steps a second, with resets"),
        ("seed", "repeats" if survey.repeats else "does not repeat"),
    ]


def _range(extent: Extent) -> str:
    declared = "no bounds" if extent.declared is None else "[{:g}, {:g}]".format(*extent.declared)
    return f"seen in [{extent.least:.4g}, {extent.most:.4g}], declared {declared}"


def _warnings(survey: Survey) -> list[str]:
    warnings = []
    for name, extent in survey.extents.items():
        if extent.outside:
            harm = "An image is cut off there" if extent.is_image else "That does training no harm"
            warnings.append(
                f"Observation '{name}' left its bounds in {extent.outside:,} steps. {harm}."
            )
        if extent.nans:
            warnings.append(
                f"Observation '{name}' had a NaN in {extent.nans:,} steps. Unless the step ends "
                "its episode, training cuts the episode there."
            )
    if not any(survey.rewards):
        warnings.append("Random actions earned no reward, so learning may be slow to start.")
    if not survey.repeats:
        warnings.append(
            "Runs will not repeat. In reset, call super().reset(seed=seed), and draw from "
            "self.np_random."
        )
    return warnings


if __name__ == "__main__":
    run_command(main)
