"""The logits after each of several tokens, from one model call."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fdecode.core.base.convert import TensorLike
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import is_traced
from fdecode.core.base.transfers import fetch, mirrored
from fdecode.core.forward.activated import adapted_from
from fdecode.core.forward.forward import check_pair, forward, in_grad_mode, run_with_cache
from fdecode.core.model.model import Model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.ops.append import append, append_untrimmed, as_block
from fdecode.core.ops.rewind import trim
from fdecode.core.state.host import host_copies
from fdecode.core.state.record import RECORD_FIELDS, only_inputs
from fdecode.core.state.state import State, zero_finished


def forward_each(
    model: Model, state: State, tokens: TensorLike, *, mask: TensorLike | None = None
) -> tuple[State, ...]:
    """The states after 0, 1, ... n of `tokens`, each with its `logits`, from one model call.

    `tokens` and `mask` are as for `append`. The states share one cache, and the record of that call.

    >>> states = fd.forward_each(counter, fd.init(counter, [[0]], max_new_tokens=3), [[1, 4]])
    >>> [int(state.logits.argmax()) for state in states]
    [1, 2, 5]
    """
    version = check_pair(model, state)
    tokens, mask = as_block(state, tokens, mask)
    columns = [(tokens[:, index], None if mask is None else mask[:, index]) for index in range(tokens.shape[1])]
    if not columns or not state.batch_size:
        return (forward(model, state),) * (len(columns) + 1)
    # Append the tokens once with no stop, to find how many each row accepts before an eos or its budget.
    trials = [evolve(state, stop=None, record=only_inputs(state.record, state.record.kinds))]
    for column, column_mask in columns:
        trials.append(append_untrimmed(trials[-1], column, column_mask))
    lengths = torch.stack([each.length for each in trials], dim=1)
    host_copies(trials, lengths)  # one wait for all that is read below
    starts = [adapted_from(model, each) for each in (trials[0], trials[-1])]
    if starts[0] is not None and starts[1] is not None and not torch.equal(starts[0], starts[1]):
        return _one_by_one(model, state, columns)  # these tokens switch an adapter on, which changes earlier ones
    # A track may read what is recorded of the token before it, so that one runs even if its logits are there.
    reruns_first = bool(state.record.trackers) and state.record.positions is not None
    logits, ran = _logits_after(model, trials, lengths, version, reruns_first)
    fields = (name for kind in ran.record.kinds for name in RECORD_FIELDS[kind])
    recorded = {name: value for name in fields if (value := getattr(ran.record, name)) is not None}
    state, states = evolve(state, prompt=ran.prompt, record=evolve(state.record, **recorded)), []
    for index, trial in enumerate(trials):
        if state.stop is None and not state.record.per_token:
            trial = trim(trial) if index and mask is not None else trial
            state = evolve(trial, prompt=state.prompt, record=state.record)
        elif index:  # the stop and the record may read the logits, so the token is appended again now that they exist
            state = append(states[-1], columns[index - 1][0], mask=columns[index - 1][1])
        cache = None if ran.cache is None else ran.cache.forget_after(state.length)
        states.append(evolve(state, cache=cache, logits=zero_finished(logits[:, index], state)))
    return tuple(states)


def _one_by_one(
    model: Model, state: State, columns: list[tuple[Int[Tensor, "batch"], Bool[Tensor, "batch"] | None]]
) -> tuple[State, ...]:
    states = [forward(model, state)]
    for column, mask in columns:
        states.append(forward(model, append(states[-1], column, mask=mask)))
    return tuple(states)


def _logits_after(
    model: Model, states: list[State], lengths: Int[Tensor, "batch states"], version: WeightsVersion, reruns_first: bool
) -> tuple[Float[Tensor, "batch states vocab"], State]:
    """The logits of each state, from running the last. Those that the first has are kept."""
    first, known = states[0], lengths if is_traced() else fetch(lengths)
    last = evolve(states[-1], finish_reason=first.finish_reason)  # a row that ends on the way needs logits until then
    wanted = known - 1 if first.logits is None or reruns_first else (known - 1).maximum(known[:, :1])
    logits, ran = in_grad_mode(model, lambda: run_with_cache(model, last, version, mirrored(wanted, first.device)))
    if first.logits is not None:
        logits = logits.where((lengths > lengths[:, :1])[..., None], first.logits[:, None])
    return logits, ran
