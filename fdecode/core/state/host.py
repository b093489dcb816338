"""A state's ids and counts on the host, where calls are planned. Its floats stay on the device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TypeVar, TypeVarTuple

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.convert import TensorLike, as_tensor
from fdecode.core.base.errors import DecodeError, describe
from fdecode.core.base.pytrees import TensorMap, evolve, map_tensors
from fdecode.core.base.tracing import is_traced, require_values
from fdecode.core.base.transfers import CPU, fetch, fetch_all, fetching, is_known, mirrored, send
from fdecode.core.state.per_token import BANNED, EMBEDDED, INSERTED
from fdecode.core.state.state import State

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_OF_STATE = ("new_ids", "new_length", "max_new_tokens", "finish_reason", "pad")
_OF_PROMPT = ("ids", "length", "origin", "types", "embeds_index", "embeds_length", "positions", "block_length")
_OF_CACHE = ("mask", "cached_length", "pending", "rows", "adapted_from", "is_kept")


def to_host(*values: *Ts) -> tuple[*Ts]:
    """Integer or bool tensors and states, to be read on the CPU. All of them together wait for an accelerator once.

    Of a state, read only the ids, lengths, budgets and finish reasons, and write into none: they are remembered, so
    that reading that state again needs no wait, and neither does its next `forward`. No model runs the result.

    >>> state = fd.init(counter, [[0, 1]], max_new_tokens=3)
    >>> done, known = fd.extend.to_host(state.finished.all(), state)
    >>> bool(done), known.length.tolist()
    (False, [2])
    """
    states, tensors = [], []
    for each in values:
        if isinstance(each, State):
            states.append(each)
        elif isinstance(each, Tensor) and not each.is_floating_point() and not each.is_complex():
            tensors.append(each)
        else:
            raise DecodeError(f"`to_host` takes states, and tensors of integers or bools; got {describe(each)}.")
    leaves = [*tensors, *(each.new_length for each in states)]
    for leaf in leaves:
        require_values(leaf, "`to_host`")
    if not all(leaf.is_cpu for leaf in leaves):
        states, tensors = _fetched(states, tensors)
    states = [evolve(each, prompt=evolve(each.prompt, stripped=True)) for each in states]
    return tuple((states if isinstance(each, State) else tensors).pop(0) for each in values)  # pyright: ignore


def to_device(values: TensorLike, device: torch.device | str) -> Shaped[Tensor, "..."]:
    """The values as a tensor on that device. Unlike `.to`, it does not wait for the work that is queued there.

    >>> fd.extend.to_device([1, 2], counter.device)
    tensor([1, 2])
    """
    if not isinstance(device, torch.device):
        try:
            device = torch.device(device)
        except (RuntimeError, TypeError):
            raise DecodeError(f"`device` must be a device, such as `state.device`; got {device!r}.") from None
    return send(values if isinstance(values, Tensor) else as_tensor(values, "values", CPU), device)


def host_copy(state: State) -> State:
    """The state with its ids and counts, and those of its cache, on the CPU. Under a transform it stays as it is."""
    return state if state.new_length.is_cpu else host_copies([state])[0]


def host_copies(states: Sequence[State], *also: Shaped[Tensor, "..."]) -> Sequence[State]:
    """`host_copy` for all with one wait, in which `also` are fetched too."""
    if is_traced() or all(each.new_length.is_cpu for each in states):
        return states
    return _fetched(states, (), also)[0]


def known_copy(state: State) -> State | None:
    """`host_copy` without what `append` changes, or None if even that needs a wait."""
    zeros = torch.zeros(state.batch_size, dtype=torch.int64, device=CPU)
    cache = state.cache and evolve(state.cache, pending=None)
    older = evolve(state, new_ids=zeros[:, None][:, :0], new_length=zeros, finish_reason=zeros, cache=cache)
    older = evolve(older, record=evolve(state.record, per_token={}))
    return _moved(older, fetch) if all(map(is_known, _integers_of([older]))) else None


def reading(state: State) -> AbstractContextManager[None]:
    """A block after which `host_copy` needs no wait. The wait at its end is not for the work that it queues."""
    return fetching(_integers_of([state]))


def device_copy(state: State, device: torch.device) -> State:
    """The inverse of `host_copy`. It needs no wait, and neither does reading the result."""
    return state if state.device == device else _moved(state, lambda tensor: mirrored(tensor, device))


def _fetched(
    states: Sequence[State], once: Sequence[Shaped[Tensor, "..."]], others: Sequence[Shaped[Tensor, "..."]] = ()
) -> tuple[list[State], list[Shaped[Tensor, "..."]]]:
    copies = iter(fetch_all([*_integers_of(states), *others], once))
    return [_moved(state, lambda _: next(copies)) for state in states], list(copies)[len(others) :]


def _integers_of(states: Sequence[State]) -> list[Shaped[Tensor, "..."]]:
    tensors: list[Shaped[Tensor, "..."]] = []
    for state in states:
        _moved(state, lambda tensor: tensors.append(tensor) or tensor)
    return tensors


def _moved(state: State, move: TensorMap) -> State:
    per_token = state.record.per_token
    marks = {name: move(per_token[name]) for name in (INSERTED, EMBEDDED, BANNED) if name in per_token}
    return evolve(
        _with_moved(state, _OF_STATE, move),
        prompt=_with_moved(state.prompt, _OF_PROMPT, move),
        record=evolve(state.record, per_token=per_token | marks),
        cache=state.cache and _with_moved(state.cache, _OF_CACHE, move),
    )


def _with_moved(node: T, names: Sequence[str], move: TensorMap) -> T:
    return evolve(node, **map_tensors(move, {name: getattr(node, name) for name in names}))
