"""Follow the operators that a module runs on one token, and write down instructions for those that depend on it.

Each storage that depends on the token becomes a `Value`, and a tensor is a place in one: so views cost nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.core.base.torch_internals import (
    OperatorWatcher,
    PyTree,
    TorchOperator,
    is_in_place,
    tree_leaves,
    tree_map_only,
)
from fdecode.tuning.native.kernels import AXES, FORMATS, Operator
from fdecode.tuning.step.constants import Derived, Named, Parts, Recipe, Weight

Seen: TypeAlias = Shaped[Tensor, "..."]
"""A tensor of the run that is being followed."""

Lowering: TypeAlias = Callable[..., object]
"""Given the tracer, an operator's result and its arguments, it writes down the instructions."""

Detour: TypeAlias = Callable[[TorchOperator, PyTree, PyTree], Seen | None]
"""It may take an operator with its arguments and options, and then gives the result. Otherwise it gives None."""

aten = torch.ops.aten


class Unsupported(Exception):
    """Why a model has no fast step."""


@dataclass(eq=False)
class Value:
    """So many floats. Integers and booleans are held as floats too, which is exact for ids and positions."""

    size: int
    recipe: Recipe | None = None  # if it is a constant


class Place(NamedTuple):
    value: Value
    offset: int
    strides: tuple[int, ...]


class Line(NamedTuple):
    """An instruction whose values have no addresses yet. `places` has its result and its two operands."""

    op: Operator
    number: int  # the instruction's `index`
    sizes: tuple[int, ...]
    places: tuple[Place, ...]


class Tracer(OperatorWatcher):
    def __init__(self, parts: Parts, lowerings: Mapping[object, Lowering]) -> None:
        super().__init__()
        self.lowerings, self.lines = lowerings, list[Line]()
        self.matrices: list[Named | Weight] = []
        self.paths = {id(part): path for path, part in reversed(list(parts.items()))}
        self.values: dict[int, Value] = {}  # by the storage's address
        self.recipes: dict[int, Named | Derived | None] = {}  # by the tensor's id; None if it needs no weights
        self.viewed: set[int] = set()  # storages of constants. A write into one would change more than one tensor
        self.numbers: dict[float, Value] = {}
        self.alive: list[object] = [parts]  # so that no address or id is used twice
        self.detour: Detour | None = None

    def __torch_dispatch__(
        self, func: TorchOperator, types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:
        taken = None if self.detour is None else self.detour(func, args, kwargs or {})
        return self.run(func, *args, **kwargs or {}) if taken is None else taken

    def run(self, operator: TorchOperator, /, *arguments: PyTree, **options: PyTree) -> PyTree:
        given = [each for each in tree_leaves((arguments, options)) if isinstance(each, Tensor)]
        self.alive.append(result := operator(*arguments, **options))
        if not any(map(self.varies, given)):
            self._fold(operator, arguments, options, given, result)
        elif (lowering := self.lowerings.get(operator.overloadpacket)) is not None:
            if is_in_place(operator) and not self.varies(result) and not self._is_filled(operator, result):
                raise Unsupported("it writes what depends on the token into a tensor that does not")
            lowering(self, result, *arguments, **options)
        elif is_in_place(operator) or not all(self._is_view(each, given[0]) for each in tree_leaves(result)):
            raise Unsupported(f"it uses the operator `{operator}`")
        return result

    def _is_filled(self, operator: TorchOperator, result: Seen) -> bool:
        """Whether it is a tensor of the run's own that has been written whole, so that its old values do not count."""
        is_whole = result.is_contiguous() and result.nbytes == result.untyped_storage().nbytes()
        return operator is aten.copy_.default and is_whole and self.is_literal(result)

    def _is_view(self, result: object, source: Seen) -> bool:
        return isinstance(result, Tensor) and result.dtype is source.dtype and self.varies(result)

    def _fold(
        self, operator: TorchOperator, arguments: PyTree, options: PyTree, given: list[Seen], result: PyTree
    ) -> None:
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise Unsupported("it draws random numbers")
        derived = operator is not aten.lift_fresh.default and not all(map(self.is_literal, given))
        is_copy = operator is aten.copy_.default and (result.shape, result.dtype) == (given[1].shape, given[1].dtype)
        if derived and is_copy and storage_of(result) not in self.viewed:
            return self.equate(result, given[1])
        if operator.is_view:
            self.viewed.add(storage_of(given[0]))
        if derived and (is_in_place(operator) or not all(isinstance(each, Tensor) for each in tree_leaves(result))):
            raise Unsupported(f"it applies `{operator}` to its weights")
        recipes = tree_map_only(Tensor, self.recipe_of, (arguments, options)) if derived else None
        for index, each in enumerate(tree_leaves(result)):
            self.recipes[id(each)] = Derived(operator, recipes, index) if derived else None

    def varies(self, tensor: object) -> bool:
        return type(tensor) is Tensor and storage_of(tensor) in self.values

    def is_literal(self, tensor: Seen) -> bool:
        return id(tensor) in self.recipes and self.recipes[id(tensor)] is None

    def equate(self, tensor: Seen, constant: Seen) -> None:
        recipe = self.recipe_of(constant)
        self.recipes[id(tensor)] = None if isinstance(recipe, Tensor) else recipe

    def recipe_of(self, tensor: Seen) -> Recipe:
        if id(tensor) in self.recipes:
            return self.recipes[id(tensor)] or tensor.clone()
        if id(tensor) not in self.paths:
            raise Unsupported("it computes with a tensor that is not one of its parameters or buffers")
        return Named(self.paths[id(tensor)])

    def define(self, tensor: Seen) -> Seen:
        """Count the tensor's storage as depending on the token."""
        if tensor.dtype not in (*FORMATS, torch.int64, torch.int32, torch.bool):
            raise Unsupported(f"it computes in {tensor.dtype}")
        storage = tensor.untyped_storage()
        self.values.setdefault(storage.data_ptr(), Value(storage.nbytes() // tensor.element_size()))
        self.alive.append(tensor)
        return tensor

    def place(self, operand: Seen | float, shape: Sequence[int]) -> Place:
        if not isinstance(operand, Tensor):
            value = self.numbers.setdefault(operand, Value(1, torch.tensor(float(operand), dtype=torch.float32)))
            return Place(value, 0, (0,) * len(shape))
        if not self.varies(operand):
            dense = torch.empty(operand.shape, device="meta")
            return Place(Value(dense.numel(), self.recipe_of(operand)), 0, dense.expand(shape).stride())
        value = self.values[storage_of(operand)]
        return Place(value, int(operand.storage_offset()), operand.expand(shape).stride())

    def map(self, op: Operator, result: Seen, a: Seen | float, b: Seen | float | None = None) -> Seen:
        """Write down an elementwise operator, or for `DOT` one whose result has a last axis of 1."""
        shape = a.shape if op is Operator.DOT and isinstance(a, Tensor) else result.shape
        if result.numel():
            places = [self.place(each, shape) for each in (self.define(result), a, a if b is None else b)]
            self._write_loops(op, 0, shape, places, keeps_last=op is Operator.DOT)
        return result

    def along_rows(self, op: Operator, result: Seen, a: Seen, b: Seen, count: int, length: int) -> Seen:
        """Write down an operator of `native/selection.h`. Its operands differ only in their last axes."""
        places = [self.place(each, each.shape) for each in (self.define(result), a, b)]
        self._write_loops(op, length, (*result.shape[:-1], count), places, keeps_last=True)
        return result

    def _write_loops(
        self, op: Operator, number: int, shape: Sequence[int], places: Sequence[Place], *, keeps_last: bool
    ) -> None:
        sizes, strides = _fewest_axes(shape, [each.strides for each in places], keeps_last=keeps_last)
        own = tuple(each._replace(strides=steps) for each, steps in zip(places, strides, strict=True))
        self.lines.append(Line(op, number, sizes, own))

    def call(
        self,
        op: Operator,
        number: int,
        result: Seen | None,
        operand: Seen,
        other: Seen | float | None = None,
        sizes: tuple[int, ...] = (0,) * AXES,
    ) -> None:
        """Write down an instruction that takes each operand as one run of floats, and gives its result as one."""
        if not self.varies(operand) or not operand.is_contiguous():
            operand = self.copy_of(operand)
        if isinstance(other, Tensor) and self.varies(other) and not other.is_contiguous():
            other = self.copy_of(other)
        given = (operand if result is None else self.define(result), operand, operand if other is None else other)
        places = (self.place(each, getattr(each, "shape", ()))._replace(strides=(0,) * AXES) for each in given)
        self.lines.append(Line(op, number, sizes, tuple(places)))

    def moved(self, tensor: Seen, axis: int) -> Seen:
        """A view with this axis last."""
        order = [each for each in range(tensor.ndim) if each != axis % tensor.ndim]
        return self.run(aten.permute.default, tensor, [*order, axis])

    def copy_of(self, source: Seen) -> Seen:
        return self.map(Operator.COPY, torch.zeros(source.shape, dtype=source.dtype, device="cpu"), source)

    def multiply(self, op: Operator, matrix: Named | Weight, result: Seen, operand: Seen, width: int) -> None:
        """Write down a matmul of one vector, or the lookup of one row."""
        if operand.numel() != width:
            raise Unsupported("it gives a layer several vectors for one token")
        self.matrices.append(matrix)
        self.call(op, len(self.matrices) - 1, result, operand)

    def route(self, stack: Named | Weight, count: int, result: Seen, operand: Seen, choices: Seen) -> None:
        """Write down the matmuls by the chosen ones of so many matrices, of one vector or of one for each."""
        if choices.numel() != choices.shape[-1]:
            raise Unsupported("it gives its experts several vectors for one token")
        self.matrices.append(stack)
        sizes = count, choices.numel(), 0 if operand.numel() == operand.shape[-1] else operand.shape[-1]
        self.call(Operator.ROUTE, len(self.matrices) - 1, result, operand, choices, sizes)


def storage_of(tensor: Seen) -> int:
    """Its address. Our stand-ins for weights have none."""
    return tensor.untyped_storage().data_ptr() if type(tensor) in (Tensor, nn.Parameter) else 0


def _fewest_axes(
    shape: Sequence[int], strides: Sequence[Sequence[int]], *, keeps_last: bool
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The same loops with `AXES` axes: those that every operand steps through evenly are joined."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        steps, is_kept = [each[axis] for each in strides], keeps_last and axis == len(shape) - 1
        if axes and not is_kept and size > 1 and axes[-1][1] == [step * size for step in steps]:
            axes[-1] = (axes[-1][0] * size, steps)
        elif size > 1 or is_kept:
            axes.append((size, steps))
    if len(axes) > AXES:
        raise Unsupported(f"it computes over more than {AXES} axes for one token")
    sizes, steps = zip(*[(1, [0] * len(strides))] * (AXES - len(axes)), *axes, strict=True)
    return sizes, list(zip(*steps, strict=True))
