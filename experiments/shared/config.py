"""Settings as plain values: read from a `--config` file, or saved with a run and read back."""

import contextlib
import dataclasses
import difflib
import json
import re
import reprlib
import tomllib
import types
import typing
from collections import Counter
from collections.abc import Iterable, Mapping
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
    """Returns a sentence, with a leading space, that offers the nearest of `known`, or "" if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def read_config_file(path: Path, settings_type: type[Settings]) -> dict[str, Any]:
    """Reads the settings in a TOML, YAML or JSON file, checked against the fields of `settings_type`."""
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    kind = "YAML" if path.suffix.lower() in (".yaml", ".yml") else "JSON" if is_json else "TOML"
    try:
        if kind == "YAML":
            values = yaml.load(text, _Yaml) or {}
        else:
            values = json.loads(text, object_pairs_hook=_without_repeats) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise jaxpar.InputError(f"{path} is not valid {kind}: {' '.join(str(error).split())}.") from None
    if not isinstance(values, dict):
        raise jaxpar.InputError(f'{path} must hold names and values, such as {{"batch_size": 64}}.')
    if "config" in values:
        raise jaxpar.InputError(f"{path} names another config file. Put its settings in this one.")
    return typed_values(values, settings_type, origin=str(path))


def typed_values(values: Mapping[str, Any], settings_type: type[Settings], *, origin: str) -> dict[str, Any]:
    """Converts `values` to the types of their fields. Keys may be spelled like flags, with hyphens."""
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
    """Whether `out` is a run to go on with. On a disk, an attempt that never logged or saved a step doesn't count."""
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
    """Returns what a run keeps of its settings, with local paths made absolute."""
    values = {name: value for name, value in dataclasses.asdict(settings).items() if name not in settings.NOT_SAVED}
    for name in settings.PATHS:
        # `https://...` and `tfds:mnist` stay. A Windows drive, or a local name with a colon, is no scheme.
        if (path := values[name]) is not None and (not re.match(r"[a-z]{2,}:", path) or Path(path).exists()):
            values[name] = str(Path(path).expanduser().absolute())
    return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it sets {repeated[0]} twice")
    return dict(pairs)


def _convert(value: Any, hint: Any) -> Any:
    kind, members = typing.get_origin(hint), typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        for member in members:
            with contextlib.suppress(TypeError):
                return _convert(value, member)
    elif kind is tuple and isinstance(value, list | tuple):
        item_hints = members[:1] * len(value) if members[-1] is ... else members
        if len(item_hints) == len(value):
            return tuple(map(_convert, value, item_hints))
    elif type(value) is hint or (kind is Literal and value in members):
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
