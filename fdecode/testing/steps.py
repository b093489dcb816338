"""Check that a step lets the laws hold."""

from collections.abc import Callable
from typing import TypeAlias

from fdecode import extend
from fdecode.core import public as fd
from fdecode.core.base.pytrees import tensors_in
from fdecode.core.model.model import leaves_of
from fdecode.testing.case import Case
from fdecode.testing.subjects import given_or_small, starting_rows
from fdecode.testing.watch import changing_nothing, counting

Step: TypeAlias = Callable[[fd.Model, fd.State], fd.State]

_MOST_STEPS = 32
_LONG = 40  # tokens of a prompt, which no lookahead is likely to match


def check_step(step: Step, model: fd.Model | None = None, *, start: fd.State | None = None, seed: int = 0) -> None:
    """Raise an `AssertionError`, which names the law and a small case, unless the laws hold for this step.

    It finds one that remembers earlier calls, draws from a global generator, mixes rows or loses its cache.

    >>> fd.testing.check_step(fd.sample_step)
    >>> fd.testing.check_step(lambda model, state: fd.greedy_step(model, fd.without_cache(state)))
    Traceback (most recent call last):
    AssertionError: Law 6 (nothing twice) is broken: ...

    Args:
        step: `step(model, state)` gives a `State`, and is repeated until all rows have finished, or 32 times. To check
            a search, give a function that runs all of it; it may return several adjacent rows for each prompt.
        model: By default, two small ones with 256 ids, of which 0 pads and 1 is the eos. Tokens are compared, so give
            one in float32 or wider.
        start: A few rows of that model, with any `extras`, tracks or record that `step` reads. By default, random
            prompts that record "logprobs".
        seed: Another seed tries other cases.
    """
    if not callable(step):
        raise fd.DecodeError(f"`step` must be a function from a model and a state to a state, got {step!r:.60}.")
    for each in given_or_small(model, start):
        rows = starting_rows(each, start, seed)
        for law, check in ((5, _runs), (1, _pure), (2, _uncached), (3, _rows_alone), (6, _nothing_twice)):
            with (case := Case(each, rows)).trying(law):
                check(case, step)


def _run(case: Case, step: Step, state: fd.State, *, drops_cache: bool = False) -> fd.State:
    def repeat_step(model: fd.Model, state: fd.State, drops_cache: bool = False) -> fd.State:
        for _ in range(_MOST_STEPS):
            if state.finished.all():
                break
            rows, state = state.batch_size, step(model, fd.without_cache(state) if drops_cache else state)
            case.expect(isinstance(state, fd.State), f"`step` must return a `State`, got a {type(state).__name__}.")
            fits = state.batch_size == rows or (state.batch_size > rows and state.finished.all())
            case.expect(fits, f"`step` was given {rows} rows, and returned {state.batch_size} that have not all ended.")
        return state

    return (
        case(repeat_step, case.model, state, drops_cache=True) if drops_cache else case(repeat_step, case.model, state)
    )


def _expect_same(case: Case, actual: fd.State, expected: fd.State) -> None:
    names = f"{case.show(actual)} and {case.show(expected)}"
    states = extend.trim(actual), extend.trim(expected)
    tokens = [[ids[mask].tolist() for ids, mask in zip(each.ids, each.mask, strict=True)] for each in states]
    case.expect(tokens[0] == tokens[1], f"{names} should be the same, but have the tokens {tokens[0]} and {tokens[1]}.")
    ours, theirs = (extend.completion_of(each) | {"extras": dict(each.extras)} for each in states)
    for name in sorted(ours.keys() & theirs.keys()):
        for own, other in zip(tensors_in(ours[name]), tensors_in(theirs[name]), strict=True):
            case.expect_close(own, other, f"{names} should be the same, but differ in their {name}")


def _first_row(case: Case) -> fd.State:
    return case(fd.select_rows, case.start, [0])


def _runs(case: Case, step: Step) -> None:
    state = _run(case, step, start := _first_row(case))
    case.expect(
        state.finished.all() or state.length.min() > start.length, "`step` adds no tokens, so no loop would end."
    )


def _pure(case: Case, step: Step) -> None:
    state = case(fd.forward, case.model, _first_row(case))
    with changing_nothing(case, state):
        first, again = _run(case, step, state), _run(case, step, state)
    _expect_same(case, again, first)


def _uncached(case: Case, step: Step) -> None:
    state = _first_row(case)
    expected = _run(case, step, state)
    _expect_same(case, _run(case, step, state, drops_cache=True), expected)
    _expect_same(case, _run(case, step, case(fd.with_cache, state, case(fd.forward, case.model, state))), expected)


def _rows_alone(case: Case, step: Step) -> None:
    """Then again with the rows in the other order, the first of them a token ahead."""
    rows = range(case.start.batch_size)
    token = int((~extend.eos_mask(case.start)).nonzero()[-1])
    ahead = fd.append(fd.select_rows(case.start, rows[::-1]), [token] * len(rows), mask=[row == 0 for row in rows])
    for is_ahead in (False, True):
        if is_ahead:
            case.lines[1:] = [f"# `ahead` is `start` in the other order, with token {token} appended to its first row."]
            case.names[ahead] = "ahead"
        batch = ahead if is_ahead else case.start
        together = _run(case, step, batch)
        copies = together.batch_size // len(rows)
        for row in (row for row in rows if not batch.finished[row]):
            own = case(fd.select_rows, together, list(range(row * copies, (row + 1) * copies)))
            _expect_same(case, own, _run(case, step, case(fd.select_rows, batch, [row])))


def _nothing_twice(case: Case, step: Step) -> None:
    """Each member may run a prompt twice, as for a draft or for hidden states, but not at every step."""
    row, members = _first_row(case), len(leaves_of(case.model))
    if int(row.length) + _LONG + 8 > (case.model.max_positions or 2**20):
        return
    case.model, counts = counting(case.model)
    for token in (~extend.eos_mask(row)).nonzero()[-3:, 0].tolist():  # after some prompts, a row may end at once
        state = case(fd.next_turn, row, [[token] * _LONG], max_new_tokens=8)
        ran = fd.forward(case.model, fd.append(fd.forward(case.model, fd.with_stop(state, None)), [[token] * 7]))
        counts.clear()
        fd.forward(case.model, fd.rewind(ran, 7))
        if max(counts) >= _LONG:  # a model that cannot rewind runs its prompt again, whatever the step does
            return
        counts.clear()
        _run(case, step, state)
        problem = f"the prompt ran again and again: the model's calls had {counts} tokens. Is a cache being dropped?"
        case.expect(sum(count >= _LONG for count in counts) <= 2 * members, problem)
