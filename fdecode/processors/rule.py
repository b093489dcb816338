"""Build a processor from a plain function and its checked settings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.public import DecodeError, State, rowwise
from fdecode.extend import Range, RowSetting, Setting, on_host, to_device

Logits: TypeAlias = Float[Tensor, "batch vocab"]
RowFloats: TypeAlias = Float[Tensor, "batch 1"]
RowInts: TypeAlias = Int[Tensor, "batch 1"]
RuleFn: TypeAlias = Callable[..., Logits]
"""`apply(logits, state, *values)`, where each value is a setting as `RowFloats` or `RowInts`."""


PROBABILITY, COUNT = Range(0, 1), Range(0, integer=True)
ANY, NON_NEGATIVE, POSITIVE = Range(), Range(0), Range(0, exclude_low=True)


@rowwise
@dataclass(frozen=True, eq=False)
class Rule:
    """A processor. A row whose setting in `extras` is out of range gets NaN, and so fails alone."""

    apply: RuleFn
    settings: tuple[RowSetting, ...]

    def __call__(self, logits: Logits, state: State) -> Logits:
        if logits.shape[0] != state.batch_size:
            raise DecodeError(f"`logits` has {logits.shape[0]} rows, but the state has {state.batch_size}.")
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        values, invalid = [], []
        for each in self.settings:
            value = each.per_row(state)
            if isinstance(each.given, str):  # it could not be checked when the processor was built
                invalid.append(~each.allowed.holds(value))
                value = value.masked_fill(invalid[-1], min(max(1.0, each.allowed.low + 1), each.allowed.high))
            value = value.clamp(max=2**53).long() if each.allowed.integer else value.to(logits.dtype)
            values.append(to_device(value, logits.device).expand(logits.shape[0], 1))
        logits = self.apply(logits, state, *values)
        for rows in invalid:
            logits = logits.masked_fill(rows, torch.nan)
        return logits

    def __repr__(self) -> str:
        shown = (each.given if isinstance(each.given, str) else each.given.tolist() for each in self.settings)
        return ", ".join(f"{each.name}={value!r}" for each, value in zip(self.settings, shown, strict=True))


def rule(apply: RuleFn, **settings: tuple[Setting, Range]) -> Rule:
    """Build a processor from its function and its settings, each with its range, in the order that it takes them."""
    return Rule(apply, tuple(RowSetting(name, setting, allowed) for name, (setting, allowed) in settings.items()))


def sized_rule(apply: RuleFn, name: str, setting: Setting) -> Rule:
    """A rule whose one setting decides a tensor's size. It also gets `most`: the setting's highest value, if known."""
    checked = RowSetting(name, setting, COUNT)
    return Rule(partial(apply, most=None if checked.highest is None else int(checked.highest)), (checked,))


def upper_bound(values: RowInts, most: int | None, limit: int) -> int:
    """A size of at most `limit` that serves all of a sized rule's values: their maximum, if that is free to read."""
    most = max(values.flatten().tolist(), default=0) if on_host(values) else most
    return limit if most is None else min(most, limit)
