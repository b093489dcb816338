"""The operators of torch that compute, as far as a fast step knows them, each in terms of its instructions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fdecode.core.base.torch_internals import softmax, to_copy
from fdecode.tuning.native.kernels import Operator as Op
from fdecode.tuning.step.constants import Weight
from fdecode.tuning.step.selections import SELECTIONS
from fdecode.tuning.step.tracer import Lowering, Seen, Tracer, Unsupported

aten = torch.ops.aten


def _elementwise(op: Op, *constant: float, swapped: bool = False) -> Lowering:
    def lower(tracer: Tracer, result: Seen, *operands: Seen | float, alpha: float = 1, **others: object) -> None:
        operands += constant
        if alpha != 1 or len(operands) > 2 or any(each is not None for each in others.values()):
            raise Unsupported(f"it uses {op.name.lower()} with further options")
        is_or = op is Op.ADD and result.dtype is torch.bool
        tracer.map(Op.MAXIMUM if is_or else op, result, *operands[::-1] if swapped else operands)

    return lower


def _negated(op: Op) -> Lowering:
    def lower(tracer: Tracer, result: Seen, a: Seen, b: Seen | float) -> None:
        tracer.map(Op.SUBTRACT, result, 1, tracer.map(op, result, a, b))

    return lower


def _or_equal(*, swapped: bool) -> Lowering:
    def lower(tracer: Tracer, result: Seen, *operands: Seen | float) -> None:
        tracer.map(Op.GREATER, result, *operands[::-1] if swapped else operands)
        tracer.map(Op.MAXIMUM, result, result, tracer.map(Op.EQUAL, torch.empty_like(result), *operands))

    return lower


def _logical(op: Op, *constant: float) -> Lowering:
    def lower(tracer: Tracer, result: Seen, *operands: Seen) -> None:
        if any(getattr(each, "dtype", None) is not torch.bool for each in operands):
            raise Unsupported("it computes with the bits of integers")
        tracer.map(op, result, *operands, *constant)

    return lower


def _filled(value: float) -> Lowering:
    return lambda tracer, result, *_, **__: tracer.map(Op.COPY, result, value)


def _softplus(tracer: Tracer, result: Seen, source: Seen, beta: float = 1, threshold: float = 20) -> None:
    if (beta, threshold) != (1, 20):
        raise Unsupported("it uses softplus with further options")
    tracer.map(Op.SOFTPLUS, result, source)


def _copy(tracer: Tracer, result: Seen, source: Seen, **_: object) -> None:
    if result.dtype is torch.bool and source.dtype is not torch.bool:
        _negated(Op.EQUAL)(tracer, result, source, 0)
        return
    if not result.is_floating_point() and result.dtype not in (source.dtype, torch.int64, torch.int32):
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
    """The sum of `a * b` over one axis. A tensor `b` has the shape of `a`."""
    if not axes or len(axes) > 1:
        raise Unsupported("it sums over several axes")
    a, b = (tracer.moved(each, axes[0]) if isinstance(each, Tensor) else each for each in (a, b))  # pyright: ignore
    return tracer.map(Op.DOT, result.view(*a.shape[:-1], 1), a, b)


def _sum(
    tracer: Tracer, result: Seen, source: Seen, axes: Sequence[int] | None = None, *_: object, **__: object
) -> None:
    _dot(tracer, result, source, 1, axes)


def _mean(
    tracer: Tracer, result: Seen, source: Seen, axes: Sequence[int] | None = None, *_: object, **__: object
) -> None:
    _dot(tracer, result, source, result.numel() / source.numel(), axes)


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


def _softmax(tracer: Tracer, result: Seen, source: Seen, axis: int, _: bool) -> None:
    tracer.map(Op.SUBTRACT, result, source, tracer.run(aten.amax.default, source, [axis], True))
    tracer.map(Op.EXP, result, result)
    tracer.map(Op.DIVIDE, result, result, tracer.run(aten.sum.dim_IntList, result, [axis], True))


def _matmul(tracer: Tracer, result: Seen, a: Seen, b: Seen) -> None:
    if a.shape[-1] == 1:  # an outer product, as of a rotation's frequencies and the position
        tracer.map(Op.MULTIPLY, result, a, b)
    elif b.ndim == 2 and not tracer.varies(b):
        tracer.multiply(Op.MATMUL, Weight(tracer.recipe_of(b), is_table=False), result, a, len(b))
    elif a.shape[-2] == 1 and tracer.varies(a) and tracer.varies(b):  # a weighted sum, as of the experts' results
        _dot(tracer, result, b, a.mT.expand(b.shape), [-2])
    else:
        raise Unsupported("it multiplies two matrices outside attention")


def _matmul_with_bias(tracer: Tracer, result: Seen, bias: Seen, a: Seen, b: Seen, **factors: float) -> None:
    if set(factors.values()) - {1}:
        raise Unsupported("it uses addmm with further options")
    _matmul(tracer, result, a, b)
    tracer.map(Op.ADD, result, result, bias)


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
    "eq": _elementwise(Op.EQUAL),
    "ne": _negated(Op.EQUAL),
    "bitwise_and": _logical(Op.MULTIPLY),
    "bitwise_or": _logical(Op.MAXIMUM),
    "bitwise_not": _logical(Op.EQUAL, 0),
    "logical_and": _logical(Op.MULTIPLY),
    "logical_or": _logical(Op.MAXIMUM),
    "logical_not": _logical(Op.EQUAL, 0),
    "clamp_min": _elementwise(Op.MAXIMUM),
    "clamp_max": _elementwise(Op.MINIMUM),
    "sqrt": _elementwise(Op.ROOT),
    **{
        name: _elementwise(Op[name.upper()])
        for name in ("floor", "log", "log1p", "exp", "expm1", "sin", "cos", "tanh", "sigmoid", "silu")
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
    aten.ge: _or_equal(swapped=False),
    aten.le: _or_equal(swapped=True),
    aten.softplus: _softplus,
    softmax: _softmax,
    **dict.fromkeys((aten.zeros_like, aten.new_zeros, aten.empty_like, aten.new_empty, aten.zero_), _filled(0)),
    **dict.fromkeys((aten.ones_like, aten.new_ones), _filled(1)),
    **SELECTIONS,
}
