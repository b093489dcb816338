"""Let a scheduler run a step's `forward` ahead of the step, without changing what the step sees."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from fdecode.core.forward.packed import autocast_type
from fdecode.core.model.model import Model, check_model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.state.state import State, check_state


@dataclass(eq=False)
class Ahead:
    model: Model
    state: State
    result: State
    autocast: torch.dtype | None
    checksum: Hashable | None
    was_used: bool = False


_ahead: ContextVar[Ahead | None] = ContextVar("ahead", default=None)


def weights_checksum(model: Model) -> Hashable | None:
    """A value that stays the same only while the model does, whatever is done to it. It costs about a decode step.

    It is None if that is not certain: for a bare function, a sharded model, or one with hooks or a replaced `forward`.

    >>> model = fd.wrap(table := torch.nn.Embedding(99, 99))
    >>> before = fd.extend.weights_checksum(model)
    >>> table.weight.data[5, 7] += 1
    >>> fd.extend.weights_checksum(model) == before
    False
    """
    check_model(model)
    version, values = model.weights.version(), model.weights.checksum()
    return None if values is None else (version, values, autocast_type(model))


@contextmanager
def forwarded(model: Model, state: State, result: State, *, checksum: Hashable | None = None) -> Iterator[Ahead]:
    """In this context, `forward` of that very model and state gives `result`, unless the model has changed.

    Afterwards `.was_used` says whether it did. With a `checksum`, all the weights must still have that one.

    >>> state = fd.init(counter, [[0]], max_new_tokens=1)
    >>> with fd.extend.forwarded(counter, state, fd.forward(counter, state)) as ahead:
    ...     fd.completions(fd.greedy_step(counter, state)), ahead.was_used
    ([[1]], True)
    """
    check_model(model)
    check_state(state)
    check_state(result)
    outer = _ahead.set(ahead := Ahead(model, state, result, autocast_type(model), checksum))
    try:
        yield ahead
    finally:
        _ahead.reset(outer)


def result_ahead(model: Model, state: State, version: WeightsVersion) -> State | None:
    if torch.compiler.is_compiling() or (ahead := _ahead.get()) is None or ahead.state is not state:
        return None
    made = ahead.result.logits_version
    if ahead.model is not model or made is None or _has_hooks(version) or not made.matches(version):
        return None
    if ahead.autocast != autocast_type(model) or (model.differentiable and torch.is_grad_enabled()):
        return None
    if ahead.checksum is not None and ahead.checksum != weights_checksum(model):
        return None
    ahead.was_used = True
    return ahead.result


def _has_hooks(version: WeightsVersion) -> bool:
    return bool(version.hooks) or any(map(_has_hooks, version.members))
