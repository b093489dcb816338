"""Recognise a scan in the operators that a recurrent layer runs on its state for one token.

Run one by one, each of those would go through the whole state. So they are only followed, as a formula, and when that
has become the one in `native/recurrence.h`, a single instruction is written down.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Float32
from torch import Tensor

from fdecode.core.base.torch_internals import PyTree, TorchOperator, is_in_place, to_copy, tree_leaves
from fdecode.tuning.native.kernels import Operator
from fdecode.tuning.step.tracer import Seen, Tracer, Unsupported, storage_of

aten = torch.ops.aten

UNKNOWN = "its recurrent layers are not short convolutions, delta nets or Mamba-2"


@dataclass
class _Kept:
    """`state * decay`"""

    decay: Seen | None = None


@dataclass
class _Recalled:
    """`rate * (value - key @ kept)`, as far as that has come."""

    key: Seen
    value: Seen | None = None
    rate: Seen | None = None


@dataclass
class _Outer:
    """The outer product of a key and a value, in either order. With a `rate`, the value is less what was recalled."""

    factors: tuple[Seen, Seen]
    rate: Seen | None = None


@dataclass
class _Updated:
    decay: Seen
    added: _Outer


@dataclass
class _Weighted:
    """A state times a key or a query, before the sum."""

    state: _Kept | _Updated
    by: Seen


_Term = _Kept | _Recalled | _Outer | _Updated | _Weighted


class Scan:
    """Its instruction names the state by its `number`."""

    def __init__(self, tracer: Tracer, state: Float32[Tensor, "1 heads rows columns"], number: int) -> None:
        self.tracer, self.shape, self.number = tracer, state.shape, number
        self.terms: dict[int, _Term] = {storage_of(state): _Kept()}
        self.read: _Updated | None = None  # once the instruction is written down
        self.key_axis = 0
        tracer.alive.append(state)

    def detour(self, operator: TorchOperator, arguments: PyTree, options: PyTree) -> Seen | None:
        given = [each for each in tree_leaves((arguments, options)) if isinstance(each, Tensor)]
        if not any(storage_of(each) in self.terms for each in given):
            return self._without_state(operator, arguments, options, given) if self.read is None else None
        self.tracer.alive.append(result := operator(*arguments, **options))
        if is_in_place(operator) or not isinstance(result, Tensor) or storage_of(result) != storage_of(given[0]):
            self._follow(operator.overloadpacket, result, *map(self._term, arguments[:2]), **options)
        return result

    def form_of(self, state: Seen) -> tuple[bool, bool] | None:
        """If this is what the instruction makes of the state: whether that is transposed, and whether it corrects."""
        if self.read is None or self._term(state) is not self.read:
            return None
        return self.key_axis == 3, self.read.added.rate is not None

    def _term(self, argument: PyTree) -> PyTree:
        return self.terms.get(storage_of(argument), argument) if isinstance(argument, Tensor) else argument

    def _follow(self, operator: object, result: Seen, a: PyTree, b: PyTree = None, /, **options: object) -> None:
        if operator is aten.mul and isinstance(a, Tensor):
            a, b = b, a
        match operator, a, b:
            case (aten.clone, term, _) | (aten.copy_, _, term) if isinstance(term, _Term):
                pass
            case _, term, _ if operator is to_copy:
                pass
            case aten.mul, _Kept(None), Tensor():
                term = _Kept(b)
            case aten.mul, _Kept() | _Updated(), Tensor():
                term = _Weighted(a, b)
            case aten.sum, _Weighted(_Kept(), key), [_]:
                term = _Recalled(key)
            case aten.sub, Tensor(), _Recalled(key, None) if not options:
                term = _Recalled(key, a)
            case aten.mul, _Recalled(key, Tensor() as value, None), Tensor():
                term = _Recalled(key, value, b)
            case aten.mul, _Recalled(key, Tensor() as value, Tensor() as rate), Tensor() if b.is_set_to(key):
                term = _Outer((key, value[..., None, :]), rate[..., None])
            case aten.add, _Kept(Tensor() as decay), _Outer() if not options:
                term = _Updated(decay, b)
            case aten.sum, _Weighted(_Updated() as state, query), [axis]:
                return self._write_down(result, state, query, axis % 4)
            case aten.bmm, _Updated(), Tensor() if b.shape == (self.shape[1], self.shape[3], 1):
                return self._write_down(result, a, b.mT[None], 3)
            case _:
                raise Unsupported(UNKNOWN)
        self.terms[storage_of(result)] = term

    def _without_state(
        self, operator: TorchOperator, arguments: PyTree, options: PyTree, given: list[Seen]
    ) -> Seen | None:
        """Some layers expand their operands to the state's shape early. What is the same along an axis stays so."""
        is_pointwise = torch.Tag.pointwise in operator.tags and operator.overloadpacket is not aten.clone
        if not (is_pointwise or operator.overloadpacket is to_copy) or is_in_place(operator):
            return None
        if not any(map(self.tracer.varies, given)):
            return None
        shape = torch.broadcast_shapes(*(each.shape for each in given))
        narrow = [self._narrowed(each) if isinstance(each, Tensor) else each for each in arguments]
        if operator is aten.mul.Tensor and len(given) == 2 and self._is_outer(*narrow):
            self.tracer.alive.append(result := operator(*arguments))
            self.terms[storage_of(result)] = _Outer((narrow[0], narrow[1]))
            return result
        result = self.tracer.run(operator, *narrow, **options)
        return result if result.shape == shape else result.expand(shape)

    def _is_outer(self, a: Seen, b: Seen) -> bool:
        return torch.broadcast_shapes(a.shape, b.shape) == self.shape and self.shape not in (a.shape, b.shape)

    def _narrowed(self, tensor: Seen) -> Seen:
        for axis in (axis for axis, size in enumerate(tensor.shape) if size > 1 and not tensor.stride(axis)):
            tensor = self.tracer.run(aten.slice.Tensor, tensor, axis, 0, 1)
        return tensor

    def _write_down(self, result: Seen, state: _Updated, query: Seen, axis: int) -> None:
        (key, value), rate, other = state.added.factors, state.added.rate, 5 - axis
        if rate is None and key.shape[other - 4] > 1:
            key, value = value, key
        if self.read is not None or axis < 2 or not result.is_contiguous():
            raise Unsupported(UNKNOWN)
        parts = [self._along(each, axis) for each in (query, key, state.decay)] + [self._along(value, other)]
        sizes = [*(part.shape[-1] for part in parts), 1]
        inputs = torch.zeros(self.shape[1], sum(sizes), dtype=torch.float32, device="cpu")
        for into, part in zip(inputs.split(sizes, 1), [*parts, 1 if rate is None else self._along(rate)], strict=True):
            self.tracer.map(Operator.COPY, into, part)
        self.tracer.call(Operator.SCAN, self.number, result, inputs)
        self.read, self.key_axis = state, axis

    def _along(self, factor: Seen, axis: int | None = None) -> Seen:
        """Each head's numbers along this axis of the state. It must not differ along any other."""
        factor = self._narrowed(factor)
        shape = [1, self.shape[1], *(self.shape[each] if each == axis else 1 for each in (2, 3))]
        if torch.broadcast_shapes(factor.shape, shape) != tuple(shape) or not self.tracer.varies(factor):
            raise Unsupported(UNKNOWN)
        return factor.expand(shape)[0].select(1 if axis == 3 else 2, 0)
