"""The user's own class tree, from a JSON file of nested groups."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jaxpar
from experiments.cifar.settings import BUILT_IN_TREES
from experiments.cifar.trees import Branch, Node
from experiments.shared.config import suggestion
from experiments.shared.folders import canonical
from experiments.shared.text_files import read_text

_EXAMPLE = '{"vehicles": ["ship", "truck"], "animals": {"pets": ["cat", "dog"], "wild": ["deer", "frog"]}}'


def read_tree(location: str, classes: Sequence[str]) -> list[Node]:
    """A node for each list or object with two members or more, root first. Each class is one leaf."""
    path = Path(location).expanduser()
    if not path.is_file():
        raise jaxpar.InputError(f"--tree {location} is neither a file nor one of {', '.join(BUILT_IN_TREES)}.")
    numbers = {canonical(name): number for number, name in enumerate(classes)}
    numbered = any(name.isdecimal() for name in classes)

    def number_of(leaf: Any) -> int:
        if type(leaf) not in (str, int):
            raise jaxpar.InputError(
                f"{path} has {json.dumps(leaf)} where a class or a group belongs, as in {_EXAMPLE}."
            )
        if (name := canonical(str(leaf))) in numbers:
            return numbers[name]
        if isinstance(leaf, int) and not numbered and 0 <= leaf < len(classes):
            return leaf
        hint = suggestion(name, classes) or f" Its {len(classes)} classes are {_some(classes)}."
        raise jaxpar.InputError(f"{path} has the class {leaf!r}, which the data lacks.{hint}")

    def below(group: Any) -> tuple[Branch, list[Node]]:
        if not isinstance(group, list):
            return (number_of(group),), []
        members = [member for member in map(below, group) if member[0]]
        node, deeper = tuple(branch for branch, _ in members), [node for _, nodes in members for node in nodes]
        return tuple(sorted(label for branch in node for label in branch)), [node, *deeper] if len(node) > 1 else deeper

    try:
        labels, nodes = below(json.loads(read_text(path), object_pairs_hook=_members))
    except json.JSONDecodeError as error:
        raise jaxpar.InputError(f"{path} is not valid JSON: {error}. A tree looks like {_EXAMPLE}.") from None
    except RecursionError:
        raise jaxpar.InputError(f"The groups in {path} are nested too deeply.") from None
    counts = Counter(labels)
    if repeated := [classes[label] for label, count in counts.items() if count > 1]:
        raise jaxpar.InputError(f"{path} has {_some(repeated)} more than once. Give each class one place.")
    if absent := [name for label, name in enumerate(classes) if label not in counts]:
        raise jaxpar.InputError(f"{path} lacks {_some(absent)}. Give each of the data's classes a place.")
    return nodes


def _members(pairs: list[tuple[str, Any]]) -> list[Any]:
    """A group's name means nothing, but a name with nothing under it is a class."""
    return [name if value in (None, []) else value for name, value in pairs]


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
