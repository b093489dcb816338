"""The logits after each of several tokens, from one model call."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode.core.base.convert import TensorLike
from fdecode.core.base.pytrees import evolve
from fdecode.core.base.tracing import is_traced, on_host
from fdecode.core.base.transfers import fetch, mirrored
from fdecode.core.forward.activated import adapted_from
from fdecode.core.forward.dispatch import run_model
from fdecode.core.forward.forward import check_pair, forward, stamp, without_stale_logits
from fdecode.core.forward.rescaled import scales_at
from fdecode.core.model.model import Model
from fdecode.core.model.weights import WeightsVersion
from fdecode.core.ops.append import append, append_untrimmed, as_block
from fdecode.core.ops.rewind import trim
from fdecode.core.state.host import host_copies
from fdecode.core.state.record import only_inputs, with_recorded
from fdecode.core.state.routing import forget_routing
from fdecode.core.state.state import State, logits_of, with_results_of, zero_finished


def forward_each(
    model: Model, state: State, tokens: TensorLike, *, mask: TensorLike | None = None
) -> tuple[State, ...]:
    """The states after 0, 1, ... n of `tokens`, each with its `logits`, from one model call.

    `tokens` and `mask` are as for `append`. The states share one cache, and the record of that call. A row takes no
    tokens after it has ended, so from the first that it lacks, its logits are NaN. So are those of a row that had ended
    before.

    >>> states = fd.forward_each(counter, fd.init(counter, [[0]], max_new_tokens=3), [[1, 4]])
    >>> [int(state.logits.argmax()) for state in states]
    [1, 2, 5]
    """
    state = without_stale_logits(state, version := check_pair(model, state))
    tokens, mask = as_block(state, tokens, mask)
    columns = [(tokens[:, index], None if mask is None else mask[:, index]) for index in range(tokens.shape[1])]
    if not state.batch_size:
        return (forward(model, state),) * (len(columns) + 1)

    # Append the tokens once with no stop, to find how many each row accepts before an eos or its budget.
    trials = [evolve(state, stop=None, record=only_inputs(state.record, state.record.kinds))]
    for column, column_mask in columns:
        trials.append(append_untrimmed(trials[-1], column, column_mask))
    # A track may read what is recorded of the token before it, so that one runs even if its logits are there.
    reruns_first = bool(state.record.trackers) and state.record.positions is not None

    states, lacks_tokens = [], state.finished
    for index, (logits, ran) in enumerate(_run_trials(model, trials, version, reruns_first)):
        if index:
            column, column_mask = columns[index - 1]
            lacks_tokens = lacks_tokens | (state.finished if column_mask is None else state.finished & column_mask)
            if state.stop is None and not state.record.per_token:
                state = evolve(trials[index] if mask is None else trim(trials[index]), record=state.record)
            else:  # the stop and the record may read the logits, so the token is appended again now that they exist
                state = append(state, column, mask=column_mask)
        record = forget_routing(with_recorded(state.record, ran.record), state.length)
        cache = None if ran.cache is None else ran.cache.forget_after(state.length)
        state = evolve(state, prompt=ran.prompt, record=record, cache=cache)
        state = evolve(state, logits=zero_finished(logits, state), logits_version=stamp(state, version))
        if not on_host(lacks_tokens) or lacks_tokens.any():
            logits = logits.masked_fill(lacks_tokens[:, None], torch.nan)
        states.append(evolve(state, logits=logits))
    return tuple(states)


def _run_trials(
    model: Model, trials: list[State], version: WeightsVersion, reruns_first: bool
) -> list[tuple[Float[Tensor, "batch vocab"], State]]:
    """For each, its logits, and the state that has the cache and the record of the call which gave them."""
    lengths = torch.stack([each.length for each in trials], dim=1)
    host_copies(trials, lengths)  # one wait for all that is read below
    if len(trials) > 1 and not change_earlier_tokens(model, trials[0], trials[-1], lengths):
        logits, ran = _logits_after(model, trials, lengths, version, reruns_first)
        return [(each, ran) for each in logits.unbind(1)]
    results = [ran := forward(model, trials[0])]
    for trial in trials[1:]:
        cache = ran.cache and ran.cache.forget_after(ran.length)
        trial = evolve(with_results_of(trial, ran), finish_reason=ran.finish_reason, prompt=ran.prompt, cache=cache)
        ran = forward(model, trial)
        results.append(ran)
    return [(logits_of(each), each) for each in results]


def change_earlier_tokens(model: Model, first: State, last: State, lengths: Int[Tensor, "batch states"]) -> bool:
    """Whether the tokens switch an adapter on or rescale a RoPE, so that each needs a call of its own."""
    before, after = adapted_from(model, first), adapted_from(model, last)
    if before is not None and after is not None and not torch.equal(before, after):
        return True
    return (scales := scales_at(model, last, lengths)) is not None and not torch.equal(scales[:, 0], scales[:, -1])


def wanted_after(lengths: Int[Tensor, "batch states"], *, has_first: bool) -> Int[Tensor, "batch states"]:
    """The last token at each of these lengths. If the first one's logits are there already, it does not run again."""
    return (lengths - 1).maximum(lengths[:, :1]) if has_first else lengths - 1


def _logits_after(
    model: Model, states: list[State], lengths: Int[Tensor, "batch states"], version: WeightsVersion, reruns_first: bool
) -> tuple[Float[Tensor, "batch states vocab"], State]:
    """The logits of each state, from running the last. Those that the first has are kept."""
    first, known = states[0], lengths if is_traced() else fetch(lengths)
    last = evolve(states[-1], finish_reason=first.finish_reason)  # a row that ends on the way needs logits until then
    wanted = wanted_after(known, has_first=first.logits is not None and not reruns_first)
    logits, ran, _ = run_model(model, [last], version, [mirrored(wanted, first.device)])[0].by_row()
    assert logits is not None
    if first.logits is not None:
        logits = logits.where((lengths > lengths[:, :1])[..., None], first.logits[:, None])
    return logits, ran
