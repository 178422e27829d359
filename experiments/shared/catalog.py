"""Finds the experiments: every package beside `shared` that has a `settings.py` is one."""

import importlib
import inspect
from pathlib import Path
from typing import TypeVar

from experiments.shared.settings import Settings

T = TypeVar("T")


def names() -> list[str]:
    return sorted({file.parent.name for file in Path(__file__).parents[1].glob("*/settings.py")} - {"shared"})


def summary(name: str) -> str:
    """Returns the first line of the experiment's docstring."""
    return (importlib.import_module(f"experiments.{name}").__doc__ or "").strip().partition("\n")[0]


def settings_type(name: str) -> type[Settings]:
    return subclass_in(f"experiments.{name}.settings", Settings)


def subclass_in(module_name: str, base: type[T]) -> type[T]:
    """Returns the one subclass of `base` that a module defines."""
    members = inspect.getmembers(importlib.import_module(module_name), inspect.isclass)
    found = [member for _, member in members if issubclass(member, base) and member.__module__ == module_name]
    if len(found) != 1:
        raise TypeError(f"{module_name} must define one subclass of {base.__name__}, but defines {len(found)}.")
    return found[0]
