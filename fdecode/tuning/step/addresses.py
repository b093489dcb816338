"""Give every value of a recorded step its address. `native/program.h` describes the spaces."""

from __future__ import annotations

import ctypes
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from fdecode.tuning.native.kernels import Instruction, Operand, Operator, Space
from fdecode.tuning.step.constants import Recipe
from fdecode.tuning.step.tracer import Line, Unsupported, Value

_LINE = 16  # floats in a cache line
_CACHING = Operator.CONVOLVE, Operator.SCAN, Operator.ATTEND
_FOR_ALL_TOKENS, _MAY_DECLINE = (Operator.MATMUL, Operator.ROUTE, *_CACHING), (Operator.EMBED, Operator.EXPECT)
_WITH_EFFECTS = Operator.WRITE, *_CACHING, *_MAY_DECLINE


class Note(NamedTuple):
    """Where a value is to be found after a run."""

    space: Space
    columns: slice
    end: int  # how many instructions must have run


@dataclass(frozen=True, eq=False)
class Code:
    instructions: ctypes.Array[Instruction]
    body: int  # how many of them every token runs
    floats: list[int]  # by space
    constants: list[tuple[int, Recipe]]  # each with its offset
    notes: list[Note]


class _Room:
    """One space, in which a value takes the first gap that is wide enough."""

    def __init__(self) -> None:
        self.taken: list[tuple[int, int]] = []
        self.size = 0

    def take(self, size: int) -> tuple[int, int]:
        start, size = 0, size + -size % _LINE
        for first, end in self.taken:
            start = start if first - start >= size and start <= first else max(start, end)
        insort(self.taken, span := (start, start + size))
        self.size = max(self.size, span[1])
        return span


def assemble(lines: Sequence[Line], inputs: Value, logits: Value, noted: Sequence[Value]) -> Code:
    """Nothing overwrites the `noted` values."""
    lines, uses = _needed(lines, {logits, *noted}), {inputs: [0]}
    for index, line in enumerate(lines):
        for place in line.places:
            uses.setdefault(place.value, []).append(index)
    for value in noted:
        uses[value].append(len(lines) - 1)
    body = 1 + max((index for index, line in enumerate(lines) if line.op in _CACHING), default=len(lines))
    if logits not in uses or uses[logits][0] < body or any(line.op in _MAY_DECLINE for line in lines[body:]):
        raise Unsupported("its logits do not follow from its last layer that caches by arithmetic alone")
    spaces = _spaces(lines, uses, body) | {inputs: Space.BODY, logits: Space.LOGITS}

    rooms, spans, ending = [_Room() for _ in Space], dict[Value, tuple[int, int]](), list[tuple[int, int, Value]]()
    constants, constant_floats = [], 0
    for order, (value, own) in enumerate(uses.items()):  # in the order in which they are made
        while ending and ending[0][0] < own[0]:
            rooms[spaces[gone := ending.pop(0)[2]]].taken.remove(spans[gone])
        if value.recipe is None:
            spans[value] = rooms[spaces[value]].take(value.size)
            insort(ending, (own[-1], order, value))
        else:
            constants.append((constant_floats, value.recipe))
            spans[value] = (constant_floats, constant_floats := constant_floats + value.size + -value.size % _LINE)

    instructions = (Instruction * len(lines))()
    for index, (op, number, sizes, places) in enumerate(lines):
        operands = (Operand(spaces[value], spans[value][0] + offset, strides) for value, offset, strides in places)
        instructions[index] = Instruction(op, number, sizes, *operands)
    # With an odd number of cache lines for each token, the rows of a matmul fall into different sets of the cache.
    floats = [constant_floats, *(room.size | _LINE for room in rooms[Space.LOCAL : Space.LOGITS]), logits.size]
    ends = {line.places[0].value: end for end, line in enumerate(lines, 1)}
    notes = [Note(spaces[each], slice(spans[each][0], spans[each][0] + each.size), ends[each]) for each in noted]
    return Code(instructions, body, floats, constants, notes)


def _needed(lines: Sequence[Line], results: set[Value]) -> list[Line]:
    """Without those whose results nothing reads."""
    read, needed = set(results), []
    for line in reversed(lines):
        if line.op in _WITH_EFFECTS or line.places[0].value in read:
            read.update(place.value for place in line.places)
            needed.append(line)
    return needed[::-1]


def _spaces(lines: Sequence[Line], uses: dict[Value, list[int]], body: int) -> dict[Value, Space]:
    joint_before = [0, *accumulate(line.op in _FOR_ALL_TOKENS for line in lines)]

    def space(value: Value, first: int, last: int) -> Space:
        if value.recipe is not None:
            return Space.CONSTANT
        if joint_before[first] == joint_before[last + 1]:
            return Space.LOCAL
        return Space.BODY if first < body else Space.TAIL

    return {value: space(value, own[0], own[-1]) for value, own in uses.items()}
