"""Write docs/settings.md from the settings' declarations, and docs/api.md from the docstrings."""

import ast
import dataclasses
import importlib
import inspect
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import dreamer
from dreamer.api.world import LoadedWorldModel, Prediction
from dreamer.settings.algorithm import FAST_SIZES
from dreamer.settings.composition import CONFIGS
from dreamer.settings.config import Config
from dreamer.settings.declaration import defaults

DOCS = Path(__file__).parents[1] / "docs"
NOTE = "<!-- Written by scripts/write_reference.py. Edit the source, then run it. -->"
COMMANDS = ("evaluate", "diagnose", "export", "plot", "dashboard")
TYPE_NAMES = {bool: "true, false", int: "whole number", float: "number", str: "text"}
BOUNDS = {"gt": ">", "ge": "≥", "le": "≤"}


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def allowed(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType) and arguments[1] is NoneType:
        return f"{allowed(arguments[0])}, or null"
    if origin is Annotated:
        bounds = [item for each in arguments[1:] for item in dataclasses.asdict(each).items()]
        limits = " and ".join(f"{BOUNDS[kind]} {limit:,}" for kind, limit in bounds)
        return f"{allowed(arguments[0])} {limits}"
    if origin is Literal:
        return ", ".join(arguments)
    if origin is list:
        return f"list of {allowed(arguments[0])}"
    return "mapping" if origin is dict else TYPE_NAMES[hint]


def default(value: Any, hint: Any) -> str:
    if found := re.fullmatch(r"\$\{per_size:(.*)\}", str(value)):
        plain, *sized = found[1].split(",")
        return f"`{plain}` ({', '.join(sized)})"
    if found := re.fullmatch(r"\$\{when:\$\{(.*)\},(.*),(.*)\}", str(value)):
        return f"`{found[2]}` with `{found[1]}`, else `{found[3]}`"
    if found := re.fullmatch(r"\$\{at_size:(.*),(.*),(.*)\}", str(value)):
        return f"`{found[2]}` with `size={found[1]}`, else `{found[3]}`"
    if value is None and NoneType not in get_args(hint):
        return "Required"
    return "`" + json.dumps(value).replace('"', "") + "`"


def setting_tables(kind: Any, values: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """One for the keys of dataclass `kind`, then those of each of its sections."""
    rows, sections = [], []
    for field in dataclasses.fields(kind):
        key, value = prefix + field.name, values[field.name]
        if dataclasses.is_dataclass(field.type):
            sections += [f"### {key}", *setting_tables(field.type, value, f"{key}.")]
        else:
            meaning = field.metadata["help"].replace("*", r"\*")
            rows.append([f"`{key}`", default(value, field.type), allowed(field.type), meaning])
    yield table(["Key", "Default", "Takes", "Meaning"], rows)
    yield from sections


def settings_page() -> Iterator[str]:
    yield "# Settings"
    yield "Every key of every command, as `--help` lists them."
    yield "## train and check"
    yield "These choose files, whose values replace the defaults below:"
    yield table(
        ["Key", "Files"],
        [
            [f"`{group}`", ", ".join(sorted(p.stem for p in CONFIGS.glob(f"{group}/*.yaml")))]
            for group in ("env", "recipe", "collector")
        ]
        + [["`experiment`", "[Your own](training.md#your-own-files)"]],
    )
    yield (
        "The defaults are those of `recipe=fast`, and those in brackets are for a `size` of "
        f"{', '.join(FAST_SIZES)}.\n[The algorithm](algorithm.md) shows where the learner's act."
    )
    yield from setting_tables(Config, defaults(Config))
    for name in COMMANDS:
        module = importlib.import_module(f"dreamer.{name}")
        yield from (f"## {name}", inspect.getdoc(module) or "")
        yield from setting_tables(module.Settings, defaults(module.Settings))


def described(node: Any, title: str, called: str, function: Any) -> Iterator[str]:
    """The docstring of `node`, which must explain each argument of `function`, if there is one."""
    text, *parts = re.split(r"\n\n(Args|Attributes):\n", ast.get_docstring(node) or "")
    sections = {
        heading: dict(re.findall(r"^    (\w+): (.*)", re.sub(r"\n {8}", " ", body), re.M))
        for heading, body in zip(parts[::2], parts[1::2], strict=True)
    }
    yield title
    if function:
        arguments = function.args
        arguments.args = [each for each in arguments.args if each.arg != "self"]
        named = [*arguments.args, *arguments.kwonlyargs]
        if not text or [each.arg for each in named] != list(sections.get("Args", {})):
            raise SystemExit(f"Error: the docstring of {called} must list each argument in Args.")
        for each in named:
            each.annotation = None
        result = ast.unparse(function.returns)
        yield f"`{called}({ast.unparse(arguments)})`" + f" → `{result}`" * (result != "None")
    yield text
    for heading, meanings in sections.items():
        rows = [[f"`{name}`", meaning] for name, meaning in meanings.items()]
        yield table(["Argument" if heading == "Args" else "Attribute", "Meaning"], rows)


def api_page() -> Iterator[str]:
    yield "# The Python interface"
    yield "Everything that `import dreamer` gives. [Python and ONNX](python.md) shows it in use."
    yield "`dreamer.__version__` is the release."
    public = [getattr(dreamer, name) for name in dreamer.__all__]
    for each in sorted([*public, LoadedWorldModel, Prediction], key=inspect.isclass):
        node: Any = ast.parse(inspect.getsource(each)).body[0]
        methods = {x.name: x for x in node.body if isinstance(x, ast.FunctionDef)}
        # Users make a Run themselves. The other classes come from the functions.
        called = node if inspect.isfunction(each) else each is dreamer.Run and methods["__init__"]
        yield from described(node, f"## {node.name}", f"dreamer.{node.name}", called)
        for name, method in methods.items():
            if name == "__call__" or not name.startswith("_"):
                yield from described(method, f"### `{node.name}.{name}`", name, method)


def pages() -> dict[Path, str]:
    return {
        DOCS / name: "\n\n".join([NOTE, *parts]) + "\n"
        for name, parts in (("settings.md", settings_page()), ("api.md", api_page()))
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
