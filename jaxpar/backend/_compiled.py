"""Reads a compiled step: its memory, its collectives, and a TPU compiler's estimate of its cycles."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_HEADER = re.compile(r"(ENTRY )?%([\w.-]+) \(.*\{$")
_CALLED = re.compile(r"\b(?:calls|to_apply|body|true_computation|false_computation)=(%[\w.-]+)|computations=\{(.*?)\}")
_COLLECTIVE = re.compile(r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\(")
_INTEGER = r"(%[\w.-]+) = [su]32\[\]\S* constant\((\d+)\)"
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


@dataclass(frozen=True)
class Collective:
    """One exchange between devices in a compiled step.

    Attributes:
        arrays: The type and the shape of each array in its result, such as `("bf16", (512, 2048))`.
        size: The bytes of the whole arrays: after a gather, and before a scatter.
        group: How many devices take part in it together.
        times: How often it runs in a step.
    """

    kind: str
    arrays: tuple[tuple[str, tuple[int, ...]], ...]
    size: int
    group: int
    times: int

    @property
    def sent(self) -> int:
        """The bytes that each device sends for it in a step, round a ring."""
        share = 1 if self.kind == "collective-permute" else (self.group - 1) / self.group
        return round(self.times * self.size * share * (2 if self.kind == "all-reduce" else 1))


def memory_of(compiled: Any) -> int:
    """The bytes that a step needs on each device. Donated arguments share theirs with its results."""
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes


def is_out_of_memory(error: Exception) -> bool:
    """Whether XLA's error says so. A TPU's compiler raises it too."""
    return bool(re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error)))


def collectives_in(text: str, devices: int) -> list[Collective]:
    found, chains = [], set()
    for computation, line, times in _instructions(text):
        if not (match := _COLLECTIVE.search(line)):
            continue
        # A TPU overlaps a collective with several fusions by putting a piece of it in each.
        if chain := re.search(r'chain_id="(\d+)"', line):
            if chain[1] in chains:
                continue
            chains.add(chain[1])
        kind, group, arrays = match[2], _group_size(line, devices), _ARRAY.findall(match[1])
        if kind == "collective-permute" and match[3]:  # Its result lists its operand first, and counters last.
            arrays = arrays[1:2]
        elif match[3] and (kind != "all-reduce" or match[1].startswith("((")):  # So do these, but for the counters.
            arrays = arrays[len(arrays) // 2 :]
        shapes = [tuple(int(size) for size in sizes.split(",") if size) for _, _, sizes in arrays]
        size = sum(int(bits or 8) * math.prod(shape) // 8 for (_, bits, _), shape in zip(arrays, shapes, strict=True))
        if kind == "reduce-scatter":
            size *= group
        elif computation.startswith("all-reduce-scatter"):  # A TPU's fusion of an all-reduce with a slice.
            kind = "reduce-scatter"
        types = (array[0] for array in arrays)
        found.append(Collective(kind, tuple(zip(types, shapes, strict=True)), size, group, times))
    return found


def cycles_in(text: str) -> int:
    """Adds up a TPU compiler's estimates for computation. It makes none for collectives."""
    estimates = ((re.search(r'"estimated_cycles":"(\d+)"', line), times) for _, line, times in _instructions(text))
    return sum(int(cycles[1]) * times for cycles, times in estimates if cycles)


def _group_size(line: str, devices: int) -> int:
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(counted[1])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        return math.prod(int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2]))
    return devices


def _instructions(text: str) -> Iterator[tuple[str, str, int]]:
    """Each instruction, after its computation's name, and how often it runs. Both sides of a branch count."""
    computations: dict[str, list[str]] = {}
    runs: Counter[str] = Counter()
    lines: list[str] = []
    for line in text.splitlines():
        if header := _HEADER.match(line):
            lines = computations[header[2]] = []
            runs[header[2]] = 1 if header[1] else 0
        else:
            lines.append(line)
    for name, lines in reversed(computations.items()):  # Callers are printed after what they call.
        for line in lines if runs[name] else ():
            yield name, line, runs[name]
            if not re.search(r"-(done|update)\(", line):
                for called in re.findall(r"%([\w.-]+)", " ".join(map("".join, _CALLED.findall(line)))):
                    runs[called] += runs[name] * _turns(line, computations)


def _turns(line: str, computations: dict[str, list[str]]) -> int:
    """How many turns a loop takes. Any other instruction, or a loop whose length depends on the data, counts once."""
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
        return int(known[1])
    if not (loop := re.search(r"condition=%([\w.-]+), body=%([\w.-]+)", line)):
        return 1
    condition, body = ("\n".join(computations[name]) for name in loop.groups())
    limits, counter = re.findall(_INTEGER, condition), re.search(r"get-tuple-element\(.*\), index=(\d+)", condition)
    if len(limits) != 1 or not counter or "direction=LT" not in condition:
        return 1
    return -(-int(limits[0][1]) // _stride(body, int(counter[1])))


def _stride(body: str, counter: int) -> int:
    """What a turn adds to its counter. A TPU's loops that overlap a product with its gather take two steps at once."""
    if root := re.search(r"ROOT .* tuple\((.*?)\)", body):
        result = re.findall(r"%[\w.-]+", root[1])[counter]
        if added := re.search(re.escape(result) + r" = \S+ add\(\S+, (%[\w.-]+)\)", body):
            return int(dict(re.findall(_INTEGER, body)).get(added[1], 1)) or 1
    return 1
