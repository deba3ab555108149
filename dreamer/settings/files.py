"""Folders of YAML files, as people write them, for Hydra to compose from."""

import functools
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dreamer.errors import DreamerError
from dreamer.settings.config import Config
from dreamer.settings.declaration import leaf_types
from dreamer.settings.schema import check_unambiguous
from dreamer.settings.stored import from_stored
from dreamer.settings.upgrade import upgrade

SUFFIXES = (".yaml", ".yml")
# Their files set keys anywhere, with or without Hydra's header.
GLOBAL_GROUPS = ("recipe", "experiment")


class Folder(ConfigSource):
    """Unlike Hydra's `file://`, it takes `.yml` and any case, and names the file in each error."""

    @staticmethod
    def scheme() -> str:
        return "folder"

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._find(config_path)
        assert path
        text, config = read_yaml(path)
        header = self._get_header_dict(text)
        if config_path.partition("/")[0] in GLOBAL_GROUPS:
            header["package"] = header["package"] or "_global_"
        return ConfigResult(self.provider, self.full_path(), config, header)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        folder = Path(self.path, config_path)
        groups = [path.name for path in folder.iterdir() if path.is_dir()]
        kinds = {ObjectType.CONFIG: [*_files(folder)], ObjectType.GROUP: groups}
        return sorted(kinds[results_filter] if results_filter else {*_files(folder), *groups})

    def _find(self, config_path: str) -> Path | None:
        path = Path(self.path, config_path)
        name = path.stem if path.suffix.lower() in SUFFIXES else path.name
        return _files(path.parent).get(name) if path.parent.is_dir() else None


def _files(folder: Path) -> dict[str, Path]:
    # Not `glob`, to which a folder that may not be read is an empty one.
    paths = (path for path in sorted(folder.iterdir(), reverse=True) if path.name[0] != ".")
    return {path.stem: path for path in paths if path.suffix.lower() in SUFFIXES}


def read_stored(path: Path, fix: str = "Mend the file.") -> Config:
    """A run's config.yaml, of any version. `fix` ends the message if it cannot be read."""
    try:
        return from_stored(upgrade({"config": read_yaml(path, stored=True)[1]})["config"])
    except DreamerError as error:
        cause = str(error) if str(path) in str(error) else f"In {path}: {error}"
        raise DreamerError(f"{cause} {fix}") from None


def read_yaml(path: Path, stored: bool = False) -> tuple[str, Any]:
    """The file's text, and its settings. We wrote a `stored` one, where None or 1e3 is text."""
    data = path.read_bytes()
    try:
        text = yaml.reader.Reader(data).prefix(len(data)).strip("\ufeff\0")  # For Hydra's header.
        text = text.replace("\xa0", " ")  # Text pasted from the web has these.
        meant = _as_meant(text)
        return text, yaml.safe_load(data) if stored else OmegaConf.create(meant)
    except yaml.reader.ReaderError:
        raise DreamerError(f"{path} is not plain text. Save it as UTF-8.") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "in ").split())
        raise DreamerError(f"{path} is not valid YAML: {cause}") from None
    except DreamerError as error:
        raise DreamerError(f"In {path}: {error}") from None


@functools.lru_cache(64)  # A sweep composes from the same files again and again.
def _as_meant(text: str) -> str:
    root = yaml.compose(text, yaml.SafeLoader)
    if not isinstance(root, yaml.MappingNode):
        raise DreamerError("it must hold 'key: value' lines.")
    counts = {key.rpartition(".")[2] for key, kind in leaf_types(Config).items() if kind is int}
    sections, mended = [(root, False)], False
    for section, free in sections:
        for key, value in section.value:
            if isinstance(value, yaml.MappingNode):
                sections.append((value, free or key.value == "kwargs"))
            elif isinstance(value, yaml.ScalarNode) and value.style is None:
                if value.value == "None":
                    value.tag, value.value, mended = "tag:yaml.org,2002:null", "null", True
                elif key.value in counts and not free:
                    check_unambiguous(key.value, value.value)
    return yaml.serialize(root) if mended else text
