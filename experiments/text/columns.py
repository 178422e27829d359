"""Which columns of a table hold the texts, and which the label."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import jaxpar
from experiments.shared.tables import Row, Table, read_table
from experiments.text import labels
from experiments.text.sharded import Shards, TableFile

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
_SAMPLE_ROWS = 1000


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

    @property
    def names(self) -> list[str]:
        return self.table.header or [f"column {place + 1}" for place in range(self.table.width)]

    def __str__(self) -> str:
        label = "" if self.label is None else f", and the label is {self.names[self.label]}"
        return f"the text is {' and '.join(self.names[place] for place in self.texts)}{label}"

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
    """Whether a file is plainly for prediction only, like GLUE's test sets."""
    table = open_table(file, chosen)
    if places := _unnamed(table):
        return len(places) == 1
    if chosen.label and chosen.label.isdecimal():  # Without the label, other columns move into its place.
        training = labelled_columns(training_file, chosen)
        return bool(training.table.header) and table.find(training.names[training.label or 0]) is None
    return table.find(*([chosen.label] if chosen.label else LABELS)) is None


def labelled_columns(file: TableFile, chosen: Chosen) -> Columns:
    """A flag or a known name decides each column. With no header, the label is at one end, and the rest are texts."""
    table = open_table(file, chosen)
    texts = _texts(table, chosen)
    label = _column(table, chosen.label, "label") if chosen.label else _known(table, LABELS, texts)
    if places := [place for place in _unnamed(table) if place not in (*texts, label)]:
        if label is None:
            label = _label_at_an_end(table, places) if not texts else places[0] if len(places) == 1 else None
        if label is not None:
            texts = texts or _as_texts(table, [place for place in places if place != label])
    if label is None or label in texts or not texts:
        raise _unclear(table, "label" if texts or (label is None and _unnamed(table)) else "text")
    return Columns(table, texts, label)


def unlabelled_columns(file: TableFile, chosen: Chosen, *, pairs: bool) -> Columns:
    """Finds the texts to predict for. A label column may be present or not."""
    table = open_table(file, chosen, prose=True)
    if places := _unnamed(table):  # The names that a run remembers mean nothing here.
        chosen = Chosen(*(name if name and name.isdecimal() else None for name in chosen.columns.values()))
    texts = [0] if table.width == 1 else _texts(table, chosen)
    if not texts and len(places) == 1 + pairs:
        texts = places
    elif not texts and places:
        label = _column(table, chosen.label, "label") if chosen.label else _label_at_an_end(table, places)
        texts = [] if label is None else _as_texts(table, [place for place in places if place != label])
    if not texts:
        raise _unclear(table, "text")
    return Columns(table, texts, None)


def _unnamed(table: Table) -> list[int]:
    """Returns the columns of a table that has no header, or one that pandas or R made up, without its row numbers."""
    header = table.header or ["0"] * table.width
    places = [place for place, name in enumerate(header) if name]
    return places if all(re.fullmatch(r"V?\d+", header[place]) for place in places) else []


def _texts(table: Table, chosen: Chosen) -> list[int]:
    text, pair = (name and _column(table, name, role) for role, name in (("text", chosen.text), ("pair", chosen.pair)))
    if text is None and pair is None:
        found = ((table.find(first), table.find(second)) for first, second in PAIRS)
        text, pair = next((both for both in found if None not in both), (None, None))
    text = _known(table, TEXTS, [pair]) if text is None else text
    return [] if text is None else [int(place) for place in (text, pair) if place is not None]


def _known(table: Table, names: Sequence[str], taken: Sequence[object]) -> int | None:
    """Returns the only column with one of `names`. The first two of them are plain enough to win over the others."""
    plain, others = ({*map(table.find, some)} - {None, *taken} for some in (names[:2], names[2:]))
    return next(iter(found)) if len(found := plain or others) == 1 else None


def _column(table: Table, name: str, role: str) -> int:
    place = table.find(name)
    if place is None and name.isdecimal() and 1 <= int(name) <= table.width:
        place = int(name) - 1
    if place is None:
        raise jaxpar.InputError(f"--{role}-column is {name}, but {table.file} has {_described(table)}.")
    return place


def _cells(table: Table, place: int) -> list[str]:
    return [str(row.cells[place]) for row in islice(table.rows(), _SAMPLE_ROWS)]


def _are_numbers(cells: list[str]) -> bool:
    return all(labels.is_number(labels.spelling(cell)) for cell in cells)


def _label_at_an_end(table: Table, places: list[int]) -> int | None:
    """Returns the only column with numbers, or with each value twice on average, if that is the first or the last."""
    columns = {place: _cells(table, place) for place in places}
    found = [place for place, cells in columns.items() if _are_numbers(cells) or 2 * len(set(cells)) <= len(cells)]
    return found[0] if len(places) > 1 and found in (places[:1], places[-1:]) else None


def _as_texts(table: Table, places: list[int]) -> list[int]:
    return places if len(places) <= 2 and not any(_are_numbers(_cells(table, place)) for place in places) else []


def _unclear(table: Table, role: str) -> jaxpar.InputError:
    return jaxpar.InputError(
        f"Can't tell which column of {table.file} holds the {role}: it has {_described(table)}. Give --{role}-column "
        "a name or a number, or head the columns `text` and `label`, separated by tabs, commas or semicolons."
    )


def _described(table: Table) -> str:
    if table.header:
        return f"the column{'s' * (table.width > 1)} {labels.listed(table.header)}"
    return f"{table.width} column{'s' * (table.width > 1)} and no header with a known name"
