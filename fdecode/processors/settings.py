"""A processor's numeric parameters: one number, one for each row, or the name of an entry in `extras`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from fdecode.core.convert import TensorLike, as_integers, as_tensor
from fdecode.core.errors import DecodeError
from fdecode.core.state import State
from fdecode.core.tracing import is_readable

Setting: TypeAlias = Any
"""A number, a tensor or list with one value for each row, or the name of an entry in `state.extras`."""


@dataclass(frozen=True)
class Range:
    """The finite values that a parameter may have."""

    low: float = -math.inf
    high: float = math.inf
    above_low: bool = False
    integer: bool = False
    or_ban: bool = False  # -inf too

    def holds(self, values: Shaped[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
        inside = (values > self.low if self.above_low else values >= self.low) & (values <= self.high)
        inside = inside & (values.isfinite() | values.isneginf() if self.or_ban else values.isfinite())
        return inside & (values == values.floor()) if self.integer else inside

    def example(self) -> float:
        return min(max(1.0, self.low + 1), self.high)

    def __str__(self) -> str:
        low = f"{'above' if self.above_low else 'at least'} {self.low:g}" if self.low > -math.inf else ""
        high = f"at most {self.high:g}" if self.high < math.inf else ""
        return (
            f"{'an integer' if self.integer else 'a finite number'} {' and '.join(filter(None, (low, high)))}".strip()
        )


PROBABILITY, COUNT = Range(0, 1), Range(0, integer=True)
ANY, NON_NEGATIVE, POSITIVE = Range(), Range(0), Range(0, above_low=True)


@dataclass(frozen=True, eq=False)
class Parameter:
    """A checked setting. Numbers are held as tensors, so that a compiled step serves every value."""

    name: str
    source: Float[Tensor, "..."] | str
    range: Range

    def per_row(self, state: State) -> Shaped[Tensor, "_rows 1"]:
        if isinstance(self.source, Tensor):
            if self.source.ndim and self.source.shape[0] != state.batch_size:
                raise DecodeError(
                    f"`{self.name}` has {self.source.shape[0]} values, but the state has {state.batch_size} rows. To "
                    "make values follow their rows, put them in `fd.with_extras` and give their name."
                )
            return self.source.reshape(-1, 1)
        values = state.extras.get(self.source)
        if values is None or values.ndim != 1:
            raise DecodeError(
                f"`{self.name}` names the entry {self.source!r}, which must be one number for each row. "
                f"Set it with `fd.with_extras(state, {self.source}=...)`."
            )
        return values[:, None]


def parameter(name: str, setting: Setting, allowed: Range) -> Parameter:
    """Check a setting when its processor is built."""
    if isinstance(setting, str):
        return Parameter(name, setting, allowed)
    values = as_tensor(setting, name, None)
    if values.ndim > 1 or values.dtype == torch.bool:
        raise DecodeError(f"`{name}` must be a number, one for each row, or a name in `extras`; got {setting!r}.")
    values = values.double().clone() if isinstance(setting, Tensor) else torch.tensor(setting, dtype=torch.float64)
    if is_readable(values) and not (valid := allowed.holds(values)).all():
        raise DecodeError(f"`{name}` must be {allowed}, got {values[~valid].flatten()[0].item():g}.")
    return Parameter(name, values, allowed)


@dataclass(frozen=True, eq=False)
class Rule:
    """A processor made of `apply(logits, state, *values)` and its parameters, which it gets as `[batch, 1]` tensors."""

    apply: Callable[..., Any]
    parameters: tuple[Parameter, ...]

    def __call__(self, logits: Float[Tensor, "batch vocab"], state: State) -> Float[Tensor, "batch vocab"]:
        if logits.shape[0] != state.batch_size:
            raise DecodeError(f"`logits` has {logits.shape[0]} rows, but the state has {state.batch_size}.")
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        values, invalid = [], []
        for each in self.parameters:
            value = each.per_row(state)
            if isinstance(each.source, str):  # it could not be checked before, and a step never raises on values
                invalid.append(~each.range.holds(value.double()))
                value = value.masked_fill(invalid[-1], each.range.example())
            value = value.clamp(max=2**53).long() if each.range.integer else value.to(logits.dtype)
            values.append(value.to(logits.device).expand(logits.shape[0], 1))
        logits = self.apply(logits, state, *values)
        for rows in invalid:
            logits = logits.masked_fill(rows, torch.nan)
        return logits

    def __repr__(self) -> str:
        shown = (each.source if isinstance(each.source, str) else each.source.tolist() for each in self.parameters)
        return ", ".join(f"{each.name}={value!r}" for each, value in zip(self.parameters, shown, strict=True))


def rule(apply: Callable[..., Any], **settings: tuple[Setting, Range]) -> Rule:
    """Build a processor from its function and its settings, each with its range, in the order that it takes them."""
    return Rule(apply, tuple(parameter(name, setting, allowed) for name, (setting, allowed) in settings.items()))


def sized_rule(apply: Callable[..., Any], name: str, setting: Setting) -> Rule:
    """A rule whose one setting decides a tensor's size, and so gets its largest value, if known, as `most`."""
    checked = parameter(name, setting, COUNT)
    values = checked.source
    most = int(values.max()) if isinstance(values, Tensor) and values.numel() and is_readable(values) else None
    return Rule(partial(apply, most=most), (checked,))


@dataclass(frozen=True, eq=False)
class TokenIds:
    """Ids that a processor was built with. Only the logits can tell whether they are in the vocabulary."""

    name: str
    ids: Int[Tensor, "..."]
    highest: int

    def within(self, logits: Float[Tensor, "batch vocab"]) -> Int[Tensor, "..."]:
        if self.highest >= logits.shape[1]:
            raise DecodeError(f"`{self.name}` holds id {self.highest}, outside the vocabulary of {logits.shape[1]}.")
        return self.ids.to(logits.device)


def token_ids(name: str, ids: TensorLike) -> TokenIds:
    ids = as_integers(sorted(ids) if isinstance(ids, set | frozenset) else ids, name, None).flatten().clone()
    if (ids < 0).any():
        raise DecodeError(f"`{name}` must hold token ids, got {int(ids.min())}.")
    return TokenIds(name, ids, max(ids.tolist(), default=-1))
