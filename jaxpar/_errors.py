"""The exceptions that jaxpar raises on purpose, and checks that several modules share."""

import difflib
import importlib
import linecache
import numbers
import sys
import traceback
from collections.abc import Collection, Iterable
from pathlib import Path
from types import ModuleType

_LIBRARIES = ("jaxpar", "jax", "flax", "optax", "equinox", "numpy", "torch")


class InputError(ValueError):
    """Bad data, settings or files. The message names the cause and the fix."""


class MissingExtra(InputError):
    """An optional package isn't installed."""


class NonFiniteError(FloatingPointError):
    """Training cannot go on, because its steps keep giving NaN or infinity."""


def check_count(name: str, value: object, least: int = 1, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_seed(seed: int) -> None:
    check_count("seed", seed, 0)
    if seed >= 2**32:
        raise InputError(f"seed must be below 2**32, not {seed}.")


def check_kind(name: str, value: object, kind: type) -> None:
    """Refuses an optional argument that isn't an instance of one of jaxpar's classes."""
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{name} must be a jaxpar.{kind.__name__}(...), not {value!r}.")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional package, or says which extra of jaxpar installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(f"{purpose} needs the {extra} extra ({error}). Run: pip install 'jaxpar[{extra}]'") from None


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        close = difflib.get_close_matches(str(value), list(choices), n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"Unknown {name} {value!r}; choose from {shorten(choices, 20)}.{hint}")


def shorten(items: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """Joins the first few items for a message and counts the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + rest


def in_units(size: float) -> str:
    """A number of bytes, for a message."""
    unit, name = next(((unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB")) if size >= unit), (1e3, "kB"))
    return f"{size / unit:,.2f} {name}"


def users_line(frames: Iterable[tuple[str, int | None]] | None = None) -> str:
    """Names the first of these files and lines that is in the user's own code. By default they are the callers'."""
    if frames is None:
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    folders = [Path(sys.modules[name].__path__[0]) for name in _LIBRARIES if name in sys.modules]
    for file, line in frames:
        is_python = file.startswith("<frozen") or Path(file).parent == Path(traceback.__file__).parent
        if not is_python and not any(map(Path(file).is_relative_to, folders)):
            code = linecache.getline(file, line or 0).strip()
            return f"{file}:{line}" + (f" (`{code}`)" if code else "")
    return "an unknown line"
