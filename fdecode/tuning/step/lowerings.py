"""The operators of torch that a fast step knows, each in terms of its instructions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fdecode.core.base.torch_internals import PyTree, to_copy, to_scalar
from fdecode.tuning.native.kernels import Operator as Op
from fdecode.tuning.step.constants import Weight
from fdecode.tuning.step.tracer import Lowering, Seen, Tracer, Unsupported

aten = torch.ops.aten


def _elementwise(op: Op, *constant: float, swapped: bool = False) -> Lowering:
    def lower(tracer: Tracer, result: Seen, *operands: Seen | float, alpha: float = 1, **others: object) -> None:
        operands += constant
        if alpha != 1 or len(operands) > 2 or any(each is not None for each in others.values()):
            raise Unsupported(f"it uses {op.name.lower()} with further options")
        tracer.map(op, result, *operands[::-1] if swapped else operands)

    return lower


def _copy(tracer: Tracer, result: Seen, source: Seen, **_: object) -> None:
    if not result.is_floating_point() and source.dtype is not result.dtype and result.dtype is not torch.int64:
        raise Unsupported(f"it casts to {result.dtype}")
    if source.is_floating_point() and not result.is_floating_point():
        raise Unsupported("it rounds floats to integers")
    tracer.map(Op.COPY, result, source)


def _power(tracer: Tracer, result: Seen, base: Seen | float, exponent: Seen | float) -> None:
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor) and exponent in (2, 3):
        tracer.map(Op.MULTIPLY, result, base, base if exponent == 2 else tracer.run(aten.mul.Tensor, base, base))
    elif not isinstance(exponent, Tensor) and exponent == -0.5:
        _inverse_root(tracer, result, base)
    else:
        tracer.map(Op.POWER, result, base, exponent)


def _inverse_root(tracer: Tracer, result: Seen, source: Seen | float) -> None:
    tracer.map(Op.DIVIDE, result, 1, tracer.map(Op.ROOT, result, source))


def _gelu(tracer: Tracer, result: Seen, source: Seen, approximate: str = "none") -> None:
    tracer.map(Op.GELU_TANH if approximate == "tanh" else Op.GELU, result, source)


def _clamp(
    tracer: Tracer, result: Seen, source: Seen, min: Seen | float | None = None, max: Seen | float | None = None
) -> None:
    for op, bound in ((Op.MAXIMUM, min), (Op.MINIMUM, max)):
        if bound is not None:
            source = tracer.map(op, result, source, bound)


def _cat(tracer: Tracer, result: Seen, parts: Sequence[Seen], dim: int = 0) -> None:
    parts = [part for part in parts if part.numel()]
    for into, part in zip(result.split([part.shape[dim] for part in parts], dim), parts, strict=True):
        tracer.map(Op.COPY, into, part)


def _stack(tracer: Tracer, result: Seen, parts: Sequence[Seen], dim: int = 0) -> None:
    for into, part in zip(result.unbind(dim), parts, strict=True):
        tracer.map(Op.COPY, into, part)


def _dot(tracer: Tracer, result: Seen, a: Seen, b: Seen | float, axes: Sequence[int] | None) -> Seen:
    if [axis % a.ndim for axis in axes or ()] != [a.ndim - 1]:
        raise Unsupported("it sums over another axis than the last")
    return tracer.map(Op.DOT, result.view(*a.shape[:-1], 1), a, b)


def _sum(
    tracer: Tracer, result: Seen, source: Seen, axes: Sequence[int] | None = None, *_: object, **__: object
) -> None:
    _dot(tracer, result, source, 1, axes)


def _mean(
    tracer: Tracer, result: Seen, source: Seen, axes: Sequence[int] | None = None, *_: object, **__: object
) -> None:
    _dot(tracer, result, source, 1 / source.shape[-1], axes)


def _norm(
    tracer: Tracer, result: Seen, source: Seen, order: float = 2, axes: Sequence[int] | None = None, *_: object
) -> None:
    if order != 2:
        raise Unsupported("it takes a norm that is not the Euclidean one")
    squares = _dot(tracer, result, source, source, axes)
    tracer.map(Op.ROOT, squares, squares)


def _layer_norm(
    tracer: Tracer,
    results: Sequence[Seen],
    source: Seen,
    shape: Sequence[int],
    gain: Seen | None,
    bias: Seen | None,
    eps: float,
) -> None:
    (result, mean, scale), axes = results, range(-len(shape), 0)
    tracer.map(Op.SUBTRACT, result, source, _dot(tracer, mean, source, 1 / shape[-1], axes))
    _dot(tracer, scale, result, result, axes)
    _inverse_root(tracer, scale, tracer.map(Op.ADD, scale, tracer.map(Op.DIVIDE, scale, scale, shape[-1]), eps))
    for op, operand in ((Op.MULTIPLY, scale), (Op.MULTIPLY, gain), (Op.ADD, bias)):
        if operand is not None:
            tracer.map(op, result, result, operand)


def _matmul(tracer: Tracer, result: Seen, a: Seen, b: Seen) -> None:
    if a.shape[-1] == 1:  # an outer product, as of a rotation's frequencies and the position
        tracer.map(Op.MULTIPLY, result, a, b)
    elif b.ndim == 2 and not tracer.varies(b):
        tracer.multiply(Op.MATMUL, Weight(tracer.recipe_of(b), is_table=False), result, a, len(b))
    else:
        raise Unsupported("it multiplies two matrices outside attention")


def _matmul_with_bias(tracer: Tracer, result: Seen, bias: Seen, a: Seen, b: Seen, **factors: float) -> None:
    if set(factors.values()) - {1}:
        raise Unsupported("it uses addmm with further options")
    _matmul(tracer, result, a, b)
    tracer.map(Op.ADD, result, result, bias)


def _embedding(tracer: Tracer, result: Seen, table: Seen, ids: Seen, *_: object) -> None:
    tracer.multiply(Op.EMBED, Weight(tracer.recipe_of(table), is_table=True), result, ids, 1)


def _index(tracer: Tracer, result: Seen, table: Seen, indices: Sequence[Seen | None]) -> None:
    if table.ndim != 2 or len(indices) != 1 or indices[0] is None or indices[0].dtype is torch.bool:
        raise Unsupported("it indexes a tensor by another")
    _embedding(tracer, result, table, indices[0])


def _extreme(tracer: Tracer, result: PyTree, source: Seen, *others: object) -> None:
    """The largest position, say, of which one token has only one."""
    if others or source.numel() != 1:
        raise Unsupported("it looks for the largest or smallest of its values")
    tracer.map(Op.COPY, result, source.view(result.shape))


def _branch(tracer: Tracer, outcome: object, condition: Seen) -> None:
    """The step holds for tokens that take the same branch. It declines a call with any other."""
    if condition.dtype is not torch.bool or condition.numel() != 1:
        raise Unsupported("it reads values in Python")
    tracer.call(Op.EXPECT, 0, None, condition, float(bool(outcome)))


def _where(tracer: Tracer, result: Seen, condition: Seen, first: Seen, second: Seen) -> None:
    if any(tracer.varies(each) or (each.shape, each.dtype) != (result.shape, result.dtype) for each in (first, second)):
        raise Unsupported("it uses the operator `aten.where`")
    _branch(tracer, condition.all(), condition)
    tracer.equate(result, first if condition else second)


_IN_PLACE_TOO: dict[str, Lowering] = {
    "add": _elementwise(Op.ADD),
    "sub": _elementwise(Op.SUBTRACT),
    "mul": _elementwise(Op.MULTIPLY),
    "neg": _elementwise(Op.MULTIPLY, -1),
    "div": _elementwise(Op.DIVIDE),
    "reciprocal": _elementwise(Op.DIVIDE, 1, swapped=True),
    "relu": _elementwise(Op.MAXIMUM, 0),
    "gt": _elementwise(Op.GREATER),
    "lt": _elementwise(Op.GREATER, swapped=True),
    "sqrt": _elementwise(Op.ROOT),
    **{
        name: _elementwise(Op[name.upper()])
        for name in ("floor", "log", "exp", "sin", "cos", "tanh", "sigmoid", "silu")
    },
    "hypot": _elementwise(Op.HYPOT),
    "pow": _power,
    "rsqrt": _inverse_root,
    "gelu": _gelu,
    "clamp": _clamp,
}

LOWERINGS: dict[object, Lowering] = {
    **{getattr(aten, name + suffix): each for name, each in _IN_PLACE_TOO.items() for suffix in ("", "_")},
    aten.rsub: _elementwise(Op.SUBTRACT, swapped=True),
    aten.maximum: _elementwise(Op.MAXIMUM),
    aten.minimum: _elementwise(Op.MINIMUM),
    aten.clone: _copy,
    to_copy: _copy,
    aten.copy_: lambda tracer, result, _, source, *__: _copy(tracer, result, source),
    aten.cat: _cat,
    aten.stack: _stack,
    aten.sum: _sum,
    aten.mean: _mean,
    aten.linalg_vector_norm: _norm,
    aten.native_layer_norm: _layer_norm,
    aten.mm: _matmul,
    aten.bmm: _matmul,
    aten.addmm: _matmul_with_bias,
    aten.embedding: _embedding,
    aten.index: _index,
    aten.max: _extreme,
    aten.min: _extreme,
    aten.where: _where,
    to_scalar: _branch,
}
