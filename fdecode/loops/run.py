"""Repeat a step until every row has finished."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

from fdecode.core.public import DecodeError, Finish, Model, State, completions
from fdecode.extend import forward_ahead, require_values, to_host
from fdecode.loops.decoding import S
from fdecode.loops.progress import with_progress
from fdecode.processors.failures import collecting
from fdecode.steps.simple import greedy_step, sample_step


def iterate(step: Callable[[S], S], state: S) -> Iterator[S]:
    """Yield the state after each step. If a row fails, the others go on to their ends, and then it raises.

    >>> state = fd.init(counter, [[0]], max_new_tokens=2)
    >>> [fd.completions(each) for each in fd.iterate(partial(fd.greedy_step, counter), state)]
    [[[1]], [[1, 2]]]
    """
    reasons: list[str] = []
    model, ahead = model_of(step), state
    while not is_finished(state):
        state = ahead = collecting(reasons, step, ahead)
        yield state
        if model is not None:
            ahead = cast(S, forward_ahead(model, cast(State, state)))
    check_no_row_failed(state.state, reasons)


def run(step: Callable[[S], S], state: S, *, progress: bool = False) -> S:
    """The last state of `iterate`. With `progress`, a bar shows the rows that have finished, and the tokens a second.

    >>> fd.completions(fd.run(partial(fd.greedy_step, counter), fd.init(counter, [[0]], max_new_tokens=3)))
    [[1, 2, 3]]
    """
    states = iterate(step, state)
    if progress and not is_finished(state):
        states = with_progress(states, state)
    for state in states:  # noqa: B007 (rebinding lets go of the first state's cache)
        pass
    return state


def model_of(step: object) -> Model | None:
    """The model whose `forward` is certain to be the first thing that the step does. Any other step may first steer."""
    is_ours = type(step) is partial and step.func in (greedy_step, sample_step) and len(step.args) == 1
    return cast(partial[State], step).args[0] if is_ours else None


def is_finished(state: object) -> bool:
    return all(finished_rows(state))


def finished_rows(state: object) -> list[bool]:
    """On an accelerator this is a step's one wait, so it also reads the states that the next step will run."""
    finished = getattr(state, "finished", None)
    if finished is None:
        raise DecodeError(f"A loop needs a state with `.finished`, and a `step` that returns one; got {state!r:.80}.")
    require_values(finished, "A loop that waits for its rows to finish", "Take a fixed number of steps there.")
    if isinstance(state, State) and not finished.is_cpu:
        finished = to_host(state)[0].finished
    elif not finished.is_cpu:
        held = [each for each in getattr(state, "__dict__", {}).values() if isinstance(each, State)]
        finished = to_host(finished, *held)[0]
    return finished.flatten().tolist()


def check_no_row_failed(state: State, reasons: list[str]) -> None:
    if failed := (state.finish_reason.flatten() == Finish.FAILED).nonzero().flatten().tolist():
        if reasons:
            raise DecodeError("\n".join([f"Decoding failed in rows {failed[:10]}.", *reasons[-3:]]), state=state)
        completions(state)  # raises, and says which row failed
