"""Laws 1 to 5 together, on programs that Hypothesis writes: any move of `fd.testing`, on any living state."""

from functools import partial

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import fdecode as fd
from fdecode.testing.walk import MOVES
from tests.support.families import SUBJECTS, family
from tests.support.spies import hooked_on
from tests.support.walk import Walk

SEEDS = st.integers(0, 2**16)


class Program(RuleBasedStateMachine):
    def __init__(self, name):
        super().__init__()
        self.tiny, self.other = family(name), family(name, 1)
        self.step = partial(fd.sample_step, self.tiny.model)

    @initialize(seed=SEEDS)
    def begin(self, seed):
        self.walk = Walk(self.tiny, seed)

    def pick(self, number):
        return self.walk.visited[number % len(self.walk.visited)]

    @rule(old=SEEDS, verbs=st.lists(st.sampled_from(MOVES), min_size=1, max_size=3), hooked=st.booleans())
    def the_cache_is_invisible(self, old, verbs, hooked):
        state, rows = self.pick(old)
        for verb in verbs:
            state, rows = self.walk.move(verb, state, rows)
        if hooked:  # so that both kinds of call take turns on one cache
            with hooked_on(self.tiny.module):
                state = self.walk.check(state, rows)
        self.walk.visited.append((self.walk.check(state, rows), rows))

    @rule(old=SEEDS)
    def drop(self, old):
        if len(self.walk.visited) > 1:
            del self.walk.visited[old % len(self.walk.visited)]

    @rule(old=SEEDS)
    def a_state_stays_good(self, old):
        state, rows = self.walk.move("append", *self.pick(old))
        first, again = (self.walk.check(state, rows) for _ in range(2))
        assert torch.equal(first.logits, again.logits)

    @rule(old=SEEDS)
    def a_row_is_alone(self, old):
        state, _ = self.pick(old)
        alone = [fd.completions(self.step(fd.select_rows(state, [row])))[0] for row in range(state.batch_size)]
        assert fd.completions(self.step(state)) == alone

    @rule(old=SEEDS)
    def drafts_are_invisible(self, old):
        state, rows = self.pick(old)
        state = fd.next_turn(state, [[]] * len(rows), max_new_tokens=3)
        drafting = fd.assisted_init(state, fd.prompt_lookup())
        drafted = fd.run(partial(fd.assisted_step, self.tiny.model, do_sample=True), drafting).state
        assert fd.completions(drafted) == fd.completions(fd.run(self.step, state))

    @rule(old=SEEDS)
    def right_or_refused(self, old):
        state, rows = self.pick(old)
        with pytest.raises(fd.DecodeError, match="rewind"):
            fd.rewind(state, state.new_length + 1)
        if (cached := fd.forward(self.tiny.model, fd.next_turn(state, [[]] * len(rows), max_new_tokens=1))).cache:
            with pytest.raises(fd.DecodeError, match="other weights"):
                fd.forward_all(self.other.model, [cached])

    def teardown(self):
        for state, rows in self.walk.visited if hasattr(self, "walk") else ():
            self.walk.check(fd.with_logits(state, None), rows)


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.rotates(1)
def test_the_laws_hold_in_any_program(name):
    run_state_machine_as_test(lambda: Program(name), settings=settings(stateful_step_count=12))
