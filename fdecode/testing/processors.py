"""Check that a processor lets the laws hold."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fdecode import extend
from fdecode.core import public as fd
from fdecode.core.base.torch_internals import tree_map_only
from fdecode.core.state.state import logits_of
from fdecode.processors.compose import Processor
from fdecode.steps.assisted.protocol import DraftRequest
from fdecode.steps.assisted.state import assisted_init
from fdecode.steps.assisted.step import assisted_step
from fdecode.testing.case import Case
from fdecode.testing.subjects import given_or_small, starting_rows
from fdecode.testing.watch import changing_nothing

_STEPS = 16


class _Seen(NamedTuple):
    state: fd.State  # one live row, with its logits
    scores: Float[Tensor, "1 vocab"]


def check_processor(
    process: Processor, model: fd.Model | None = None, *, start: fd.State | None = None, seed: int = 0
) -> None:
    """Raise an `AssertionError`, which names the law and a small case, unless the laws hold with this processor.

    It finds one that remembers earlier calls, draws from a global generator, reads padding or mixes rows.

    >>> fd.testing.check_processor(fd.top_k(5))
    >>> fd.testing.check_processor(lambda logits, state: logits.scatter(1, state.ids, -torch.inf))  # bans the pad id
    Traceback (most recent call last):
    AssertionError: Law 3 (a row is alone) is broken: ...

    Args:
        process: A function from logits and a state to logits.
        model: By default a small one with 256 ids, of which 0 pads and 1 is the eos.
        start: A few rows of that model, with any `extras`, tracks or record that `process` reads. By default, random
            prompts that record "logprobs".
        seed: Another seed tries other cases.
    """
    if not callable(process):
        raise fd.DecodeError(f"`process` must be a function from logits and a state to logits, got {process!r:.60}.")
    model = given_or_small(model, start)[0]
    start = starting_rows(model, start, seed, longest=_STEPS)
    checks = _Checks(process, Case(model, start))
    with checks.case.trying(5):
        paths = [checks.decode(row) for row in range(start.batch_size)]
    for law, check in ((1, checks.pure), (2, checks.no_history), (3, checks.rows_alone), (4, checks.drafts)):
        checks.case = Case(model, start)
        with checks.case.trying(law):
            check(paths)


class _Checks:
    def __init__(self, process: Processor, case: Case) -> None:
        self.process, self.case = process, case

    def scores(self, state: fd.State) -> Float[Tensor, "batch vocab"]:
        """Only the last call is shown, with the tokens of its state."""
        logits, new = logits_of(state), state.new_ids.where(state.new_mask, -1)
        self.case.lines[1:] = [
            f"# state.ids is {state.ids.tolist()!r:.200}, and state.mask {state.mask.long().tolist()!r:.200}.",
            f"# The completions are {[[token for token in row if token >= 0] for row in new.tolist()]}.",
            "process(logits, state)",
        ]
        return extend.check_result("`process`", self.process(logits.clone(), state), logits.shape, "float")

    def decode(self, row: int) -> list[_Seen]:
        """Sample for one row alone, and keep what the processor gave at each step."""
        state, path = fd.select_rows(self.case.start, [row]), []
        while not state.finished.all() and len(path) < _STEPS:
            state = fd.forward(self.case.model, state)
            original = tree_map_only(Tensor, torch.clone, fd.without_cache(state))  # in case it is written into
            path.append(_Seen(fd.with_cache(original, state), scores := self.scores(state).clone()))
            self.case.expect(not scores.isnan().any(), "`process` gave NaN.")
            state = fd.append(state, fd.sample(scores, state), logits=scores)
        return path

    def pure(self, paths: list[list[_Seen]]) -> None:
        for state, expected in (seen for path in paths for seen in reversed(path)):
            with changing_nothing(self.case, state):
                again = self.scores(state)
            self.case.expect_close(again, expected, "`process` gave other scores than before, for the same arguments")

    def no_history(self, paths: list[list[_Seen]]) -> None:
        for state, expected in (path[-1] for path in paths):
            detour = fd.append(
                fd.with_stop(fd.without_cache(state), None), fd.greedy(-logits_of(state).clamp(min=-1e9))
            )
            back = fd.with_logits(fd.with_stop(fd.rewind(detour, 1), state.stop), state.logits)
            self.case.expect_close(self.scores(back), expected, "its scores differ after a rewind and without a cache")

    def rows_alone(self, paths: list[list[_Seen]]) -> None:
        """Rows that have come unequally far, in both orders, beside one that has failed."""
        failed = fd.with_logits(fd.append(paths[0][0].state, [-1]), paths[0][0].state.logits)
        for step in range(max(map(len, paths))):
            seen = [path[(step + index) % len(path)] for index, path in enumerate(paths)][:: -1 if step % 2 else 1]
            batch = fd.concat_rows([*(each.state for each in seen), *[failed] * (step > 0)])
            for row, (scores, each) in enumerate(zip(self.scores(batch), seen, strict=False)):
                self.case.expect_close(scores, each.scores[0], f"row {row} gets other scores than it gets alone")

    def drafts(self, paths: list[list[_Seen]]) -> None:
        for path in paths:
            first, last = path[0].state, path[-1].state
            script = last.new_ids[:, int(first.new_length) :]
            self.case.lines[1:] = [
                f"# `fd.assisted_step` samples for {first.ids.tolist()}, with {script.tolist()} drafted."
            ]

            def drafter(
                request: DraftRequest, memo: None, script: Int[Tensor, "1 n"] = script
            ) -> tuple[Int[Tensor, "1 n"], None]:
                return script, None

            assisted = assisted_init(first, drafter, draft_tokens=_STEPS)
            done = assisted_step(self.case.model, assisted, process=self.process, do_sample=True).state
            found = done.new_ids[:, int(first.new_length) :][:, : script.shape[1]]
            self.case.expect(found.equal(script), f"it took {found.tolist()}, where plain sampling takes the draft.")
