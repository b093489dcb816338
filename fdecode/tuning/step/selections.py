"""The operators of torch that choose among values, as routers do, each in terms of a fast step's instructions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fdecode.core.base.torch_internals import PyTree, to_scalar
from fdecode.tuning.native.kernels import Operator as Op
from fdecode.tuning.step.constants import Weight
from fdecode.tuning.step.tracer import Lowering, Seen, Tracer, Unsupported

aten = torch.ops.aten


def _embedding(tracer: Tracer, result: Seen, table: Seen, ids: Seen, *_: object) -> None:
    tracer.multiply(Op.EMBED, Weight(tracer.recipe_of(table), is_table=True), result, ids, 1)


def _index(tracer: Tracer, result: Seen, table: Seen, indices: Sequence[Seen | None]) -> None:
    if table.ndim > 2 or len(indices) != 1 or (index := indices[0]) is None or index.dtype is torch.bool:
        raise Unsupported("it indexes a tensor by another")
    if table.ndim == 2:
        return _embedding(tracer, result, table, index)
    _gather(tracer, result, tracer.run(aten.expand.default, table, [*index.shape[:-1], len(table)]), -1, index)


def _gather(tracer: Tracer, result: Seen, source: Seen, axis: int, index: Seen, **_: bool) -> None:
    result, source, index = (tracer.moved(each, axis) for each in (tracer.define(result), source, index))
    tracer.along_rows(Op.TAKE, result, source, index, index.shape[-1], source.shape[-1])


def _scatter(
    tracer: Tracer, result: Seen, base: Seen, axis: int, index: Seen, new: Seen | float, **others: str
) -> None:
    if others or any(index.shape[each] != base.shape[each] for each in range(base.ndim) if each != axis % base.ndim):
        raise Unsupported("it uses scatter with further options")
    new = new if isinstance(new, Tensor) else tracer.map(Op.COPY, torch.empty(index.shape, device="cpu"), new)
    result, new, index = (tracer.moved(each, axis) for each in (tracer.map(Op.COPY, result, base), new, index))
    tracer.along_rows(Op.PUT, result, new, index, index.shape[-1], result.shape[-1])


def _top(
    tracer: Tracer, results: Sequence[Seen], source: Seen, _: int, axis: int = -1, largest: bool = True, *__: bool
) -> None:
    if not largest:
        raise Unsupported("it looks for the smallest of its values")
    shape = [-1 if each == axis % source.ndim else size for each, size in enumerate(source.shape)]
    values, indices = (tracer.define(each).view(shape) for each in results)
    own, rows = tracer.moved(indices, axis), tracer.moved(source, axis)
    tracer.along_rows(Op.TOP, own, rows, rows, own.shape[-1], rows.shape[-1])
    _gather(tracer, values, source, axis, indices)


def _largest(tracer: Tracer, result: Seen, source: Seen, axes: Sequence[int] = (), *_: bool) -> None:
    if len(axes) != 1:
        raise Unsupported("it looks for the largest of its values over several axes")
    _top(tracer, (result, torch.empty_like(result, dtype=torch.int64)), source, 1, axes[0])


def _maximum(tracer: Tracer, result: PyTree, source: Seen, *others: PyTree) -> None:
    if others and isinstance(others[0], int):
        return _top(tracer, result, source, 1, others[0])
    _only(tracer, result, source, *others)


def _only(tracer: Tracer, result: PyTree, source: Seen, *others: object) -> None:
    """The largest position, say, of which one token has only one."""
    if others or source.numel() != 1:
        raise Unsupported("it looks for the largest or smallest of its values")
    tracer.map(Op.COPY, result, source.view(result.shape))


def _branch(tracer: Tracer, outcome: object, condition: Seen) -> None:
    """The step holds for tokens that take the same branch. It declines a call with any other."""
    if condition.dtype is not torch.bool or condition.numel() != 1:
        raise Unsupported("it reads values in Python")
    tracer.call(Op.EXPECT, 0, None, condition, float(bool(outcome)))


def _masked_fill(tracer: Tracer, result: Seen, source: Seen, mask: Seen, value: Seen | float) -> None:
    tracer.map(Op.REPLACE, tracer.map(Op.COPY, result, source), value, mask)


def _assign(
    tracer: Tracer, result: Seen, _: Seen, indices: Sequence[Seen | None], value: Seen, adds: bool = False
) -> None:
    """As in `ids[is_image] = 0`."""
    mask, *others = indices
    if adds or others or value.ndim or mask is None or (mask.dtype, mask.shape) != (torch.bool, result.shape):
        raise Unsupported("it assigns to a tensor at the indices in another")
    tracer.map(Op.REPLACE, result, value, mask)


def _where(tracer: Tracer, result: Seen, condition: Seen, first: Seen, second: Seen) -> None:
    """A choice between two whole constants, such as a RoPE's frequencies, is a branch."""
    are_whole = all(not tracer.varies(each) and each.shape == result.shape for each in (first, second))
    if not are_whole or condition.numel() != 1 or {first.dtype, second.dtype} != {result.dtype}:
        return _masked_fill(tracer, result, second, condition, first)
    _branch(tracer, condition.all(), condition)
    tracer.equate(result, first if condition else second)


SELECTIONS: dict[object, Lowering] = {
    aten.embedding: _embedding,
    aten.index: _index,
    aten.gather: _gather,
    aten.scatter: _scatter,
    aten.scatter_: _scatter,
    aten.topk: _top,
    aten.amax: _largest,
    aten.max: _maximum,
    aten.min: _only,
    aten.masked_fill: _masked_fill,
    aten.masked_fill_: _masked_fill,
    aten.index_put_: _assign,
    aten.where: _where,
    to_scalar: _branch,
}
