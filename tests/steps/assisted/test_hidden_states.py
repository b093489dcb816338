"""A drafter with `layers` is given each token's hidden states once, whatever ran them."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support import spies
from tests.support.drafters import Reader, branching
from tests.support.families import family
from tests.support.loops import greedy
from tests.support.toys import counter, oracle_drafter

WRONG = [[], range(12), [1, 5]]


def start(tiny, **options):
    return fd.init(
        tiny.model, **tiny.batch(tiny.rows([2, 6, 4])), max_new_tokens=[12, 12, 9], eos_token_id=[], **options
    )


def read(tiny, state, guess=oracle_drafter, layers=(0, 1, -1)):
    plain = greedy(tiny.model, state)
    reader = Reader(guess(plain, WRONG), layers)
    done = fd.run(partial(fd.assisted_step, tiny.model), fd.assisted_init(state, reader))
    assert fd.completions(done.state) == fd.completions(plain) and done.state.record.kinds == state.record.kinds
    assert done.accepted[0] >= 6
    reader.check(tiny.module, done)
    return done


@pytest.mark.parametrize(
    "name", ["llama", "optimized llama", "bloom", "jamba", "optimized qwen3_5", "optimized mixtral"]
)
@pytest.mark.rotates(1, name=["optimized llama"])
@pytest.mark.parametrize("guess", [oracle_drafter, branching])
def test_they_are_those_of_an_uncached_pass(name, guess):
    assert read(family(name), start(family(name)), guess).state.record.hidden_states is None


@pytest.mark.parametrize("layers", [(1,), (-1,)])
def test_the_fast_step_gives_them(layers):
    tiny = family("optimized llama")
    with spies.calls_to(tiny.model.parts.module) as calls:
        read(tiny, start(tiny), layers=layers)
    assert not calls


@pytest.mark.parametrize(
    "begin",
    [
        fd.forward,
        lambda model, state: fd.greedy_step(model, state),
        lambda model, state: fd.without_cache(fd.forward(model, state)),
        lambda model, state: fd.extend.with_record(model, state, ["hidden_states", "logprobs"]),
    ],
)
def test_a_state_that_has_run_or_that_records_them_too(begin):
    tiny = family("llama")
    read(tiny, begin(tiny.model, start(tiny)))


def test_nothing_runs_twice_for_them_also_after_an_insertion():
    tiny = family("llama")
    reader, step = Reader(lambda request, memo: ([[-1]] * 3, None), (1,)), partial(fd.assisted_step, tiny.model)
    with fd.extend.count_calls() as counts:
        assisted = step(step(fd.assisted_init(start(tiny), reader)))
        done = fd.run(step, replace(assisted, state=fd.insert(assisted.state, [[5, 6, 7], [], [8]])))
    assert counts.tokens == (done.state.length - 1).sum()
    reader.check(tiny.module, done)


def test_after_a_rewind_the_drafter_begins_again():
    tiny = family("llama")
    reader = Reader(oracle_drafter(greedy(tiny.model, start(tiny)), [[]] * 3), (1,))
    step = partial(fd.assisted_step, tiny.model)
    assisted = step(step(step(fd.assisted_init(start(tiny), reader, adaptive=False))))
    again = step(step(replace(assisted, state=fd.rewind(assisted.state, [8, 4, 4]))))
    assert (again.accepted > assisted.accepted).all() and len(again.memo) == 1
    reader.check(tiny.module, again, least=3)


@pytest.mark.parametrize(
    ("model", "layers", "cause"),
    [
        (counter, [1], "takes no `output_hidden_states`"),
        (lambda: family("optimized llama").model, [-4], "hidden state -4, but this model has 3"),
        (lambda: family("llama").model, 1, "list of indices"),
        (lambda: family("llama").model, torch.tensor([1]), "list of indices"),
    ],
)
def test_layers_that_cannot_be_given_are_refused(model, layers, cause):
    with pytest.raises(fd.DecodeError, match=cause):
        fd.assisted_step(model(), fd.assisted_init(fd.init(model(), [[3]], max_new_tokens=3), Reader(None, layers)))
