"""Numeric settings, each of which is one number, one for each row, or the name of an entry in `extras`."""

import dataclasses
import math
from dataclasses import dataclass
from typing import TypeAlias

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from fdecode.core.base.convert import TensorLike, as_tensor
from fdecode.core.base.errors import DecodeError
from fdecode.core.base.tracing import is_readable
from fdecode.core.base.transfers import CPU
from fdecode.core.state.state import State

Setting: TypeAlias = TensorLike | str
"""A number, a tensor or list with one value for each row, or the name of an entry in `state.extras`."""


@dataclass(frozen=True)
class Range:
    """The finite values from `low` to `high`. `exclude_low` leaves out `low`, and `allow_neg_inf` adds -inf.

    >>> print(fd.extend.Range(1, integer=True))
    an integer at least 1
    """

    low: float = -math.inf
    high: float = math.inf
    _: dataclasses.KW_ONLY
    exclude_low: bool = False
    integer: bool = False
    allow_neg_inf: bool = False

    def holds(self, values: Shaped[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
        """Which of the values are in the range."""
        values = _widest(values)
        inside = (values > self.low if self.exclude_low else values >= self.low) & (values <= self.high)
        inside = inside & (values.isfinite() | values.isneginf() if self.allow_neg_inf else values.isfinite())
        return inside & (values == values.floor()) if self.integer else inside

    def __str__(self) -> str:
        low = f"{'above' if self.exclude_low else 'at least'} {self.low:g}" if self.low > -math.inf else ""
        high = f"at most {self.high:g}" if self.high < math.inf else ""
        kind = "an integer" if self.integer else "a finite number"
        return f"{kind} {' and '.join(filter(None, (low, high)))}".strip()


class RowSetting:
    """A `Setting`, checked against its `Range` when it is built.

    >>> state = fd.with_extras(fd.init(counter, [[0], [0]], max_new_tokens=1), heat=[0.5, 2.0])
    >>> fd.extend.RowSetting("temperature", "heat", fd.extend.Range(0)).per_row(state).tolist()
    [[0.5], [2.0]]

    Attributes:
        name: What errors call it.
        allowed: Its range. An entry of `extras` is not checked against it, since that would wait for the device.
        given: The name of that entry, or its values. As a tensor, they let one compiled step serve any values.
        highest: The greatest of its values, if they are known.
    """

    def __init__(self, name: str, setting: Setting, allowed: Range) -> None:
        if not isinstance(allowed, Range):
            raise DecodeError(f"`allowed` must be an `fd.extend.Range`, got {allowed!r}.")
        self.name, self.allowed = name, allowed
        self.given: Float[Tensor, "..."] | str = setting if isinstance(setting, str) else _as_values(name, setting)
        self.highest: float | None = None
        if isinstance(values := self.given, Tensor) and values.numel() and is_readable(values):
            if not (valid := allowed.holds(values)).all():
                raise DecodeError(f"`{name}` must be {allowed}, got {values[~valid].flatten()[0].item():g}.")
            self.highest = values.max().item()

    def per_row(self, state: State) -> Shaped[Tensor, "_rows 1"]:
        """Its values as `[batch, 1]`, or as `[1, 1]` if there is one for all rows."""
        if isinstance(self.given, Tensor):
            if self.given.ndim and self.given.shape[0] != state.batch_size:
                raise DecodeError(
                    f"`{self.name}` has {self.given.shape[0]} values, but the state has {state.batch_size} rows. To "
                    "make values follow their rows, put them in `fd.with_extras` and give their name."
                )
            return self.given.reshape(-1, 1)
        values = state.extras.get(self.given)
        if values is None or values.ndim != 1:
            raise DecodeError(
                f"`{self.name}` names the entry {self.given!r}, which must be one number for each row. "
                f"Set it with `fd.with_extras(state, {self.given}=...)`."
            )
        return values[:, None]


def _as_values(name: str, setting: Setting) -> Float[Tensor, "..."]:
    values = as_tensor(setting, name, None if isinstance(setting, Tensor) else CPU)
    if values.ndim > 1 or values.dtype == torch.bool:
        raise DecodeError(f"`{name}` must be a number, one for each row, or a name in `extras`; got {setting!r}.")
    if isinstance(setting, Tensor):
        return _widest(values).clone()
    return torch.tensor(setting, dtype=torch.float64, device=CPU)


def _widest(values: Shaped[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Some accelerators have no float64."""
    return values.double() if values.is_cpu else values.to(torch.promote_types(values.dtype, torch.float32))
