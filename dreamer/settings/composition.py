"""Hydra, set up for a command, with our checks for typos and errors of one line."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_origin

import yaml
from hydra import version

# The public entry points read sys.argv, keep global state, and cannot put a folder first.
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, JobStatus, run_job
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dreamer.errors import DreamerError, suggest, user_path
from dreamer.settings.algorithm import FAST_SIZES, SIZE_FACTORS
from dreamer.settings.declaration import defaults, leaf_types
from dreamer.settings.files import Folder
from dreamer.settings.overrides import one_per_key, parse_override, spell_value, split_override
from dreamer.settings.references import Granted, map_leaves, private_places, with_references
from dreamer.settings.schema import unknown_key
from dreamer.settings.stored import pack

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the files inside the package; a checkout keeps them beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
FILE_GROUPS = ("env", "recipe", "collector", "experiment")  # Those that train.yaml lists.
PLUGIN_GROUPS = ("hydra/launcher", "hydra/sweeper")
NO_COPIES = "hydra.output_subdir=null"  # Of the settings, in .hydra/. A run has its config.yaml.
RESOLVER_PREFIX = "DreamerError raised while resolving interpolation: "


class _Loader(ConfigLoaderImpl):
    """Puts the declared defaults beneath whichever files are composed."""

    def __init__(self, search_path: ConfigSearchPath, kind: type) -> None:
        super().__init__(search_path)
        self._declared = defaults(kind)

    def _compose_config_from_defaults_list(self, *arguments: Any, **named: Any) -> Any:
        files = super()._compose_config_from_defaults_list(*arguments, **named)
        return OmegaConf.unsafe_merge(self._declared, files)


class Composer:
    """Composes dataclass `kind`, with file `name`. Files in `folders` go before the built-in."""

    def __init__(
        self, kind: type, name: str | None, typed: Sequence[str], folders: Sequence[str] = ()
    ) -> None:
        version.setbase("1.3")
        Plugins.instance().register(Folder)
        search_path = create_config_search_path(None)
        for folder in (CONFIGS, *map(user_path, folders)):
            if not folder.is_dir():
                raise DreamerError(f"--config-dir {folder} is not a directory.")
            search_path.prepend("dreamer", f"{Folder.scheme()}://{folder.absolute()}")
        self.name, self.hydra = name, Hydra("train", _Loader(search_path, kind))
        self._types = leaf_types(kind)
        typed = [each for override in typed for each in one_per_key(kind, override)]
        self._search = [o for o in typed if split_override(o)[0] == "hydra.searchpath"]
        given = dict(map(split_override, typed))
        if given.get("env.factory", "null") not in ("null", "None") and "env" not in given:
            typed = ["env=gym", *typed]  # In place of the default task.
        with explained():
            self.overrides = [NO_COPIES, *map(self.spell, typed)]

    def compose(self, overrides: Sequence[str] | None = None) -> DictConfig:
        """With Hydra's own section. Swept keys keep their defaults."""
        overrides = list(self.overrides if overrides is None else overrides)
        with explained():
            fixed = [o for o in overrides if not parse_override(o).is_sweep_override()]
            return self.hydra.compose_config(self.name, fixed, RunMode.RUN)

    def compose_one(self) -> DictConfig:
        self.refuse_sweeps()
        return self.compose()

    def refuse_sweeps(self) -> None:
        for override in map(parse_override, self.overrides):
            if override.is_sweep_override():
                raise DreamerError(
                    f"{str(override.input_line).lstrip('+')} lists several values. "
                    "Add -m to run each, or write one without commas."
                )

    def run(self, composed: DictConfig, task: Callable[[DictConfig], int]) -> int:
        """As one job of Hydra's, so that `hydra.job.*` and callbacks apply."""
        with explained():
            callbacks = Callbacks(composed)
        context = HydraContext(self.hydra.config_loader, callbacks)
        callbacks.on_run_start(config=composed, config_name=self.name)
        job = run_job(task, composed, "hydra.run.dir", None, context)
        callbacks.on_run_end(config=composed, config_name=self.name, job_return=job)
        if job.status == JobStatus.FAILED:
            raise job._return_value  # `return_value` would print every override first.
        return int(job.return_value)

    def spell(self, override: str) -> str:
        """In Hydra's grammar. A key or a choice that does not exist is refused."""
        key, value = split_override(override)
        plus = override.strip().partition(key)[0]
        if key.startswith("hydra.sweeper.params"):  # OmegaConf fails on adding to it.
            raise DreamerError(f"Set {key} in a file, or type the sweep itself, as in seed=0,1.")
        if (key in FILE_GROUPS or key not in self._types) and (options := self._options(key)):
            plus = "" if key in FILE_GROUPS else plus
            return f"{plus}{key}={_choose(key, value, options)}"
        if key.startswith("hydra."):
            return f"{plus}{key}={spell_value(key, value, None)}"
        self.check_key(key)
        spelled = f"{key}={spell_value(key, value, self._types.get(key))}"
        # A mapping may gain names. A swept key goes bare, as sweepers report it by that name.
        bare = parse_override(spelled).is_sweep_override() and key in self._types
        return spelled if bare else f"++{spelled}"

    def check_key(self, key: str) -> None:
        known = {key.rsplit(".", cut)[0] for key in self._types for cut in range(4)}
        mappings = tuple(f"{k}." for k, kind in self._types.items() if get_origin(kind) is dict)
        if key not in known and not key.startswith(mappings):
            if key == "experiment":
                raise unknown_key(
                    key, (), "Give the folder that holds experiment/ with --config-dir."
                )
            raise unknown_key(key, known, "List the keys with --help.")

    def _options(self, key: str) -> list[str]:
        return self.hydra.config_loader.get_group_options(
            key.partition("@")[0], config_name=self.name, overrides=self._search
        )


@contextmanager
def hydra_set_aside() -> Iterator[None]:
    """The caller may be a Hydra application itself, whose state is global."""
    instances: dict[Any, Any] = Singleton._instances
    kinds = (HydraConfig, JobRuntime, version.VersionBase)
    theirs = {kind: instances.pop(kind) for kind in kinds if kind in instances}
    try:
        yield
    finally:
        for kind in kinds:
            instances.pop(kind, None)
        instances.update(theirs)


def _choose(key: str, value: str, options: list[str]) -> str:
    if (key, value) == ("experiment", "null") or any(mark in value for mark in "([/"):
        return value  # None, a list, a glob() or a file in a subfolder: Hydra's to judge.
    by_lower, chosen = {option.lower(): option for option in options}, []
    for choice in map(str.strip, value.split(",")):
        if choice.lower() not in by_lower:
            hint = suggest(choice, options)
            if key in PLUGIN_GROUPS:
                hint += " joblib, submitit and Optuna come with the 'sweeps' extra."
            raise DreamerError(f"{key} cannot be '{choice}'. {hint}")
        chosen.append(choice if choice in options else by_lower[choice.lower()])
    return spell_value(key, ",".join(chosen), None)


def resolve(composed: DictConfig) -> dict[str, Any]:
    """Plain data, without Hydra's own section."""
    with explained():
        if "hydra" in composed:
            HydraConfig.instance().set_config(composed)  # For ${hydra:...}.
        keys = [str(key) for key in composed if key != "hydra"]
        values = {key: composed[key] for key in keys}
        return {
            key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            if OmegaConf.is_config(value)
            else value
            for key, value in values.items()
        }


def resolve_stored(composed: DictConfig) -> dict[str, Any]:
    """The same in the stored form, with a reference wherever an environment variable was read."""
    settings = resolve(composed)
    for key, section, name in private_places(settings):
        parent = OmegaConf.select(composed, key.rpartition(".")[0])
        section[name] = map_leaves(
            with_references(parent, name, section[name], key),
            lambda leaf: leaf if isinstance(leaf, Granted) else pack(leaf),
        )
        if key == "env.kwargs" and isinstance(section[name], Granted):  # No checkpoint would open.
            raise DreamerError(
                "env.kwargs as a whole cannot come from an environment variable. Give each "
                "argument its own, as in env.kwargs.key=${oc.env:NAME}."
            )
    return settings


@contextmanager
def explained() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*_self_")  # Hydra's, when a file leaves it implicit.
        warnings.filterwarnings("error", "provider=hydra.searchpath")
        try:
            yield
        except UserWarning as warning:
            raise DreamerError(f"Check hydra.searchpath: {warning}") from None
        except (yaml.YAMLError, UnicodeDecodeError) as error:
            cause = " ".join(str(error).split())
            raise DreamerError(f"A file in hydra.searchpath is not UTF-8 YAML: {cause}") from None
        except (HydraException, OmegaConfBaseException) as error:
            lines = str(error).strip().splitlines() or str(error.__cause__).splitlines()
            if lines[0].startswith("Error") and error.__cause__:
                lines[0] += f": {str(error.__cause__).splitlines()[0]}"
            advice = [line for line in lines[1:] if line.startswith(("To ", "Did you mean"))]
            message = " ".join([lines[0], *advice])
            raise DreamerError(message.removeprefix(RESOLVER_PREFIX)) from None


def _sized(width: int, *, _root_: Any) -> int:
    size = str(_root_.size).lower()
    if size not in SIZE_FACTORS:
        raise DreamerError(f"size cannot be '{_root_.size}'. {suggest(size, SIZE_FACTORS)}")
    return width * SIZE_FACTORS[size]


def _per_size(*values: Any, _root_: Any) -> Any:
    """`values` are for no size, then for each of `FAST_SIZES`."""
    size = _root_.size and str(_root_.size).lower()
    if size not in (None, *FAST_SIZES):
        hint = suggest(str(size), FAST_SIZES)
        raise DreamerError(f"size cannot be '{_root_.size}' with recipe={_root_.recipe}. {hint}")
    return values[(None, *FAST_SIZES).index(size)]


def _at_size(size: str, then: Any, otherwise: Any, *, _root_: Any) -> Any:
    return then if str(_root_.size).lower() == size else otherwise


def _per_obs(state: Any, pixels: Any, *, _root_: Any) -> Any:
    return state if str(_root_.env.obs).lower() == "state" else pixels


def _per_suite(dmc: Any, gym: Any, *, _root_: Any) -> Any:
    return dmc if str(_root_.env.suite).lower() == "dmc" else gym


def _per_game(other: Any, atari: Any, crafter: Any, *, _root_: Any) -> Any:
    return {"atari": atari, "crafter": crafter}.get(str(_root_.env.suite).lower(), other)


def _when(condition: Any, then: Any, otherwise: Any) -> Any:
    return then if condition else otherwise


for _resolver in (_sized, _per_size, _at_size, _per_obs, _per_suite, _per_game, _when):
    OmegaConf.register_new_resolver(_resolver.__name__[1:], _resolver, replace=True)
