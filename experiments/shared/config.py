"""Settings as plain values: read from a `--config` file, or saved with a run and read back."""

import dataclasses
import difflib
import json
import re
import reprlib
import tomllib
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import yaml

import jaxpar
from experiments.shared.settings import Settings
from experiments.shared.text_files import read_text

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}


class _Yaml(yaml.SafeLoader):
    """Refuses a key that is given twice, and reads `1e-3` as a number, as YAML 1.2 does."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        _without_repeats([(str(key.value), None) for key, _ in node.value])
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


_Yaml.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest of `known`; empty if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def read_config_file(path: Path, settings_type: type[Settings]) -> dict[str, Any]:
    """The settings in a TOML, YAML or JSON file, checked against the fields of `settings_type`."""
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    kind = "YAML" if path.suffix.lower() in (".yaml", ".yml") else "JSON" if is_json else "TOML"
    parsers: dict[str, Callable[[str], Any]] = {
        "YAML": lambda text: yaml.load(text, _Yaml) or {},
        "JSON": lambda text: json.loads(text, object_pairs_hook=_without_repeats),
        "TOML": tomllib.loads,
    }
    try:
        values = parsers[kind](text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise jaxpar.InputError(f"{path} is not valid {kind}: {' '.join(str(error).split())}.") from None
    if not isinstance(values, dict):
        raise jaxpar.InputError(f'{path} must hold names and values, such as {{"batch_size": 64}}.')
    if "config" in values:
        raise jaxpar.InputError(f"{path} names another config file. Put its settings in this one.")
    return typed_values(values, settings_type, origin=str(path))


def typed_values(values: Mapping[str, Any], settings_type: type[Settings], *, origin: str) -> dict[str, Any]:
    """`values` by field name and in the fields' types. Keys may be spelled like flags, with hyphens."""
    hints = typing.get_type_hints(settings_type)
    fields = [field.name for field in dataclasses.fields(settings_type)]
    typed = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in fields:
            raise jaxpar.InputError(f"{origin} has the unknown setting {key!r}.{suggestion(name, fields)}")
        if name in typed:
            raise jaxpar.InputError(f"{origin} sets {name} twice. Keep one.")
        try:
            # A step number is the one value that people write both as a number and as text.
            typed[name] = _convert(str(value) if name == "checkpoint" and value is not None else value, hints[name])
        except TypeError:
            fault = f"{key} must be {_describe(hints[name])}, not {reprlib.repr(value)}"
            raise jaxpar.InputError(f"In {origin}, {fault}.") from None
    return typed


def holds_results(out: str) -> bool:
    """On a disk, a first attempt that failed before it logged or saved a step binds the next to nothing."""
    try:
        jaxpar.read_config(out)
    except jaxpar.InputError:  # If the folder is at fault, the trainer says why.
        return False
    if "://" in out:
        return True
    run = Path(out).expanduser()
    metrics = run / "metrics.jsonl"
    return (metrics.is_file() and metrics.stat().st_size > 0) or any(run.glob("checkpoints/*[0-9]/checkpoint.json"))


def saved_values(settings: Settings) -> dict[str, Any]:
    """What a run keeps of its settings, with local paths made absolute."""
    values = {name: value for name, value in dataclasses.asdict(settings).items() if name not in settings.NOT_SAVED}
    for name in settings.PATHS:
        if values[name] is not None and not _has_scheme(values[name]):
            values[name] = str(Path(values[name]).expanduser().absolute())
    return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"it sets {key} twice")
        values[key] = value
    return values


def _has_scheme(location: str) -> bool:
    """True for `https://...` or `tfds:mnist`; false for a Windows drive, or a local name that has a colon."""
    return bool(re.match(r"[a-z]{2,}:", location)) and not Path(location).exists()


def _convert(value: Any, hint: Any) -> Any:
    kind, members = typing.get_origin(hint), typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        for member in members:
            try:
                return _convert(value, member)
            except TypeError:
                continue
    elif kind is Literal:
        if value in members:
            return value
    elif kind is tuple:
        if isinstance(value, list | tuple):
            item_hints = members[:1] * len(value) if members[-1] is ... else members
            if len(item_hints) == len(value):
                return tuple(map(_convert, value, item_hints))
    elif type(value) is hint:
        return value
    elif (hint is float and type(value) is int) or (hint is int and type(value) is float and value.is_integer()):
        return hint(value)
    raise TypeError(hint)


def _describe(hint: Any) -> str:
    kind, members = typing.get_origin(hint), typing.get_args(hint)
    if kind is Literal:
        return "one of " + ", ".join(map(str, members))
    if kind is tuple:
        count = "" if members[-1] is ... else f" of {len(members)}"
        return f"a list{count}, each item {_describe(members[0])}"
    return " or ".join(map(_describe, members)) if members else _TYPE_NAMES[hint]
