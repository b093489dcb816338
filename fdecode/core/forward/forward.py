"""Give states their logits."""

from collections.abc import Iterable

import torch

from fdecode.core.base.errors import DecodeError, check_count
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import is_traced, require_values
from fdecode.core.cache.cache import UNLIMITED
from fdecode.core.forward.dispatch import missing_tokens, run_model
from fdecode.core.model.model import Model, check_model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.state.host import host_copies
from fdecode.core.state.state import State, check_runnable, zero_finished


def forward(model: Model, state: State, *, chunk: int | None = None) -> State:
    """Run the tokens that the cache lacks, and set `logits`. If they are set already, nothing is called.

    With `chunk`, no model call takes more than that many tokens, but for those that must run together, such as an
    image's. By default a transformers model takes 512 tokens of each row at a time, or 8,192 in all if it is packed and
    on a GPU.

    >>> fd.forward(counter, fd.init(counter, [[2]], max_new_tokens=1)).logits.argmax(-1).tolist()
    [3]
    """
    version = check_pair(model, state)
    _check_limit("chunk", chunk, [state])
    return _forward(model, [state], version, chunk, UNLIMITED)[0]


def forward_all(model: Model, states: Iterable[State], *, max_tokens: int | None = None) -> list[State]:
    """`forward` for each of the states, in one model call if the model is [packed](models.md#what-is-shared).

    The states may differ in their stops, eos ids, records and extras. With `max_tokens` it runs no more than that,
    nearest to done first. A state that was not completed comes back with `logits` None, and keeps what did run in its
    cache: call again until all have logits. Tokens that must run together, such as an image's, may pass the limit.

    >>> states = [fd.init(counter, prompt, max_new_tokens=1) for prompt in ([1, 2, 3], [7])]
    >>> [state.logits is not None for state in fd.forward_all(counter, states, max_tokens=2)]
    [False, True]
    """
    check_model(model)
    if not isinstance(states, Iterable):
        raise DecodeError(f"`states` must be a list of states, got a {type(states).__name__}.")
    states, version = list(states), model.weights.version()
    for state in states:
        check_pair(model, state, version)
    _check_limit("max_tokens", max_tokens, states)
    return _forward(model, states, version, None, max_tokens or UNLIMITED)


def _forward(model: Model, states: list[State], version: WeightsVersion, chunk: int | None, limit: int) -> list[State]:
    states, waiting = [without_stale_logits(state, version) for state in states], []
    for index, state in enumerate(states):
        if state.logits is None and state.batch_size:
            waiting.append(index)
        elif state.logits is None:
            states[index] = evolve(state, logits=torch.zeros(0, model.vocab_size, device=model.device))
    if len(waiting) > 1 and limit < UNLIMITED:
        host_copies([states[index] for index in waiting])  # one wait for all that planning will read
        waiting.sort(key=lambda index: missing_tokens(model, states[index], version))
    results = run_model(model, [states[index] for index in waiting], version, None, chunk, limit) if waiting else []
    for index, (logits, state, _) in zip(waiting, results, strict=True):
        if logits is not None:
            state = evolve(state, logits=zero_finished(logits, state), logits_version=stamp(state, version))
        states[index] = state
    return states


def _check_limit(name: str, limit: int | None, states: list[State]) -> None:
    if limit is not None:
        check_count(name, limit)
        for state in states:
            require_values(state.new_length, f"`{name}`", "Leave it out.")


def stamp(state: State, version: WeightsVersion) -> WeightsVersion | None:
    """The version to keep beside new logits. A model may have finished setting itself up in the call."""
    if is_traced():  # there it would be part of the state's structure
        return None
    return version if state.cache is None else state.cache.version


def without_stale_logits(state: State, version: WeightsVersion) -> State:
    """The state, without its logits unless the model would give the same now."""
    old = state.logits_version
    if state.logits is None or old is None or old.gives_same_logits(version):
        return state
    return evolve(state, logits=None, logits_version=None, cache=state.cache and evolve(state.cache, pending=None))


def check_pair(model: Model, state: State, version: WeightsVersion | None = None) -> WeightsVersion:
    """Raise unless the state belongs to the model. Returns the version of its weights."""
    check_model(model)
    check_runnable(state)
    version = version or model.weights.version()
    version.check_lawful()
    if state.cache is not None:
        state.cache.check_weights(version)
    if state.vocab_size != model.vocab_size:
        raise DecodeError(f"`state` was made for {state.vocab_size} tokens, but `model` has {model.vocab_size}.")
    return version
