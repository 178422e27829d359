"""Which columns of a table hold the texts, and which the label."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import jaxpar
from experiments.shared.tables import Row, Table, read_table
from experiments.text import labels
from experiments.text.sharded import Shards, TableFile

log = logging.getLogger("jaxpar.experiments")

PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("text", "text_pair"),
    ("1_string", "2_string"),
)
TEXTS = ("sentence", "text", "review", "content", "comment", "message", "tweet", "document")
LABELS = ("gold_label", "label", "labels", "class", "target", "sentiment", "category", "is_duplicate", "quality")
ROW_NUMBERS = ("", "id", "idx", "index")


class Chosen(NamedTuple):
    """The columns that the user named, each by its name or its number from 1, and the file's encoding."""

    text: str | None = None
    pair: str | None = None
    label: str | None = None
    encoding: str | None = None

    @property
    def columns(self) -> dict[str, str | None]:
        return {"text": self.text, "pair": self.pair, "label": self.label}


@dataclass(frozen=True)
class Columns:
    table: Table
    texts: list[int]
    label: int | None

    def __str__(self) -> str:
        names = self.table.header or [f"column {place + 1}" for place in range(self.table.width)]
        label = "" if self.label is None else f"; label: {names[self.label]}"
        return f"{self.table.file} (text: {' and '.join(names[place] for place in self.texts)}{label})"

    def examples(self) -> Iterator[tuple[Row, list[str], str | None]]:
        """Each row with its one or two texts, and its label."""
        for row in self.table.rows():
            label = None if self.label is None else labels.spelling(self._cell(row, self.label))
            if label == "":
                raise jaxpar.InputError(f"The label in {row} is empty. Fill it in, or remove the row.")
            yield row, [self._cell(row, column) for column in self.texts], label

    def _cell(self, row: Row, column: int) -> str:
        cell = row.cells[column]
        if cell is None or isinstance(cell, list | dict):
            fault = "is missing or null" if cell is None else "holds several values"
            name = (self.table.header or [])[column]
            raise jaxpar.InputError(f'"{name}" {fault} in {row}. Give it one text or number.')
        # JSON can spell half of an emoji, which no tokenizer accepts.
        return re.sub("[\ud800-\udfff]", "\ufffd", cell.strip()) if isinstance(cell, str) else json.dumps(cell)


def open_table(file: TableFile, chosen: Chosen, *, prose: bool = False) -> Table:
    if isinstance(file, Shards):
        return file.table()
    names = [*TEXTS, *LABELS, *(name for pair in PAIRS for name in pair), *ROW_NUMBERS[1:]]
    names += [name for name in chosen.columns.values() if name and not name.isdecimal()]
    return read_table(file, names, chosen.encoding, prose=prose)


def lacks_labels(file: TableFile, chosen: Chosen, training_file: TableFile) -> bool:
    """True for a file that is plainly for prediction only, like GLUE's test sets."""
    table = open_table(file, chosen)
    if table.header is None:
        return table.width == 1
    if chosen.label and not chosen.label.isdecimal():
        return table.find(chosen.label) is None
    label = _by_name(table, chosen._replace(label=None), labelled=True)[1]
    if label is None or table.find(*LABELS) is not None:
        return label is None
    # A leftover column is the label only if training takes its labels from a column of that name.
    training = labelled_columns(training_file, chosen)
    return training.table.find(table.header[label]) != training.label


def labelled_columns(file: TableFile, chosen: Chosen) -> Columns:
    table = open_table(file, chosen)
    texts, label = _by_name(table, chosen, labelled=True)
    if not texts and label is None and not any(chosen.columns.values()):
        texts, label = _by_content(table)
    if not texts or label is None or label in texts:
        raise _unclear(table, "label" if texts else "text")
    if table.header and not chosen.label and table.find(*LABELS) != label:
        log.warning("Taking the column %r of %s as the label. --label-column names another.", table.header[label], file)
    return Columns(table, texts, label)


def unlabelled_columns(file: TableFile, chosen: Chosen, *, pairs: bool) -> Columns:
    """For prediction, where a label column may be present or not."""
    table = open_table(file, chosen, prose=True)
    if (
        table.header is None
        and table.width == 1 + pairs
        and not any(name and name.isdecimal() for name in chosen.columns.values())
    ):
        return Columns(table, list(range(table.width)), None)
    if table.width == 1:
        return Columns(table, [0], None)
    texts, label = _by_name(table, chosen._replace(label=None), labelled=False)
    if not texts and (label is None or not table.header):
        texts, label = _by_content(table)
        if label is not None and any(len(cell.split()) > 3 for cell in _sample(table)[label]):
            texts = []  # No label, but a second text, or the rest of one that holds a comma.
    if not texts:
        raise _unclear(table, "text")
    return Columns(table, texts, None)


def _by_name(table: Table, chosen: Chosen, *, labelled: bool) -> tuple[list[int], int | None]:
    text, pair, label = (None if name is None else _column(table, name, role) for role, name in chosen.columns.items())
    if label is None and (label := table.find(*LABELS)) in (text, pair):
        label = None
    if text is None and pair is None:
        found = ((table.find(first), table.find(second)) for first, second in PAIRS)
        text, pair = next((both for both in found if None not in both), (None, None))
    if text is None:
        text = table.find(*TEXTS)

    # A column with an unknown name can have only one role if it is the only one left.
    header = [name.lower() for name in table.header or ["unnamed"] * table.width]
    rest = [place for place, name in enumerate(header) if name not in ROW_NUMBERS and place not in (text, pair, label)]
    if len(rest) == 1 and text is None:
        text = rest[0]
    elif len(rest) == 1 and label is None and labelled:
        label = rest[0]
    return [] if text is None else [place for place in (text, pair) if place is not None], label


def _column(table: Table, name: str, role: str) -> int:
    place = table.find(name)
    if place is None and name.isdecimal() and 1 <= int(name) <= table.width:
        place = int(name) - 1
    if place is None:
        raise jaxpar.InputError(f"--{role}-column is {name}, but {table.file} has {_described(table)}.")
    return place


def _sample(table: Table) -> list[tuple[str, ...]]:
    """The first cells of each column."""
    return list(zip(*(map(str, row.cells) for row in islice(table.rows(), 1000)), strict=True)) or [()] * table.width


def _by_content(table: Table) -> tuple[list[int], int | None]:
    """With no known name: one or two texts, then the label, unless the first column is clearly more like a label."""
    places = [
        place for place in range(table.width) if not table.header or table.header[place].lower() not in ROW_NUMBERS
    ]
    # Under real names, a third column is more likely a title or a date than the second text of a pair.
    is_named = table.header and not re.fullmatch(r"V?\d", table.header[-1])
    if len(places) != 2 and (len(places) != 3 or is_named):
        return places if len(places) == 1 else [], None
    cells = _sample(table)
    first, last = places[0], places[-1]
    numbers = [all(map(labels.is_number, column)) for column in cells]
    distinct = [len(set(column)) for column in cells]
    if numbers[first] != numbers[last]:
        label_first = numbers[first] and distinct[first] <= distinct[last]
    else:
        label_first = distinct[first] < distinct[last] and len("".join(cells[first])) < len("".join(cells[last]))
    texts = places[1:] if label_first else places[:-1]
    if any(numbers[column] for column in texts):
        return [], None
    return texts, first if label_first else last


def _unclear(table: Table, role: str) -> jaxpar.InputError:
    return jaxpar.InputError(
        f"Can't tell which column of {table.file} holds the {role}: it has {_described(table)}. Give --{role}-column "
        "a name or a number, or head the columns `text` and `label`, separated by tabs, commas or semicolons."
    )


def _described(table: Table) -> str:
    if table.header:
        return f"the column{'s' * (table.width > 1)} {labels.listed(table.header)}"
    return f"{table.width} column{'s' * (table.width > 1)} and no header with a known name"
