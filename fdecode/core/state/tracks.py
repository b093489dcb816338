"""A user's functions of the logits, whose results are kept beside each token."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.errors import DecodeError, check_arguments, describe
from fdecode.core.state.per_token import PerToken

Tracked: TypeAlias = Shaped[Tensor, "..."] | tuple[Shaped[Tensor, "..."], ...]
"""A batch-first tensor, or a named tuple of them."""

TrackFn: TypeAlias = Callable[..., Tracked]
"""`fn(logits, state)`."""


def fields_of(kind: type | None) -> tuple[str, ...]:
    """The fields of a named tuple, which may be one that torch returns, as from `topk`. Other types have none."""
    return getattr(kind, "__match_args__", ()) if kind is not None and issubclass(kind, tuple) else ()


@dataclass(frozen=True)
class Tracker:
    name: str
    fn: TrackFn
    kind: type | None  # the named tuple that `fn` returns, if it is not one tensor

    @property
    def entries(self) -> list[str]:
        """The names of its tensors among the values for each token."""
        return [f"track/{field}/{self.name}" for field in fields_of(self.kind) or [""]]

    def read(self, per_token: PerToken) -> Tracked:
        tensors = [per_token[entry] for entry in self.entries]
        return tensors[0] if self.kind is None else getattr(self.kind, "_make", self.kind)(tensors)

    def as_column(self, result: object, like: Shaped[Tensor, "batch"], past: PerToken | None = None) -> PerToken:
        """Check what `fn` returned, and give each of its tensors an axis for one token."""
        tensors = list(result) if isinstance(result, tuple) and self.kind else [result]
        fits = [isinstance(each, Tensor) and each.shape[:1] == like.shape for each in tensors]
        if len(tensors) != len(self.entries) or not all(fits):
            raise DecodeError(
                f"The track {self.name!r} must return a tensor with {len(like)} rows first, or always the same named "
                f"tuple of such tensors; got {', '.join(map(describe, tensors))}."
            )
        column = {entry: torch.as_tensor(each).to(like.device)[:, None] for entry, each in zip(self.entries, tensors)}  # noqa: B905
        for entry, values in column.items():
            if past is not None and values.shape[2:] != past[entry].shape[2:]:
                raise DecodeError(
                    f"The track {self.name!r} must keep its shape: a row had {list(past[entry].shape[2:])} in "
                    f"`fd.init`, and now has {list(values.shape[2:])}."
                )
        return column


def check_tracks(track: Mapping[str, TrackFn] | None) -> None:
    is_mapping = isinstance(track, Mapping) and all(isinstance(name, str) and callable(track[name]) for name in track)
    if track is not None and not is_mapping:
        raise DecodeError(f'`track` must map names to functions, as in {{"entropy": fd.entropy}}; got {track!r:.80}.')
    for name, fn in (track or {}).items():
        check_arguments(f"The track {name!r}", fn, "(logits, state)", 2)
