"""Law 5: bad input raises `DecodeError`, and a row that cannot go on fails alone."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fdecode as fd
from tests.support.families import ALL, CORE, SUBJECTS, VOCAB, build, family
from tests.support.loops import LOOPS, serves
from tests.support.toys import counter

DAMAGE = {
    "float ids": ("input_ids", lambda ids: ids.float()),
    "an id too high": ("input_ids", lambda ids: ids + VOCAB),
    "a negative id": ("input_ids", lambda ids: -1 - ids),
    "three axes": ("input_ids", lambda ids: ids[None]),
    "no rows": ("input_ids", lambda ids: ids[:0]),
    "text": ("input_ids", lambda ids: "hello"),
    "a short mask": ("attention_mask", lambda mask: mask[:, 1:]),
    "a mask of one row": ("attention_mask", lambda mask: mask[:1]),
    "an all-masked row": ("attention_mask", lambda mask: mask * torch.tensor([[1], [0]])),
    "an additive mask": ("attention_mask", lambda mask: (mask - 1) * 1e9),
}


@pytest.mark.parametrize("name", ALL)
@given(lengths=st.tuples(st.integers(2, 6), st.integers(1, 6)), side=st.sampled_from(["left", "right"]))
def test_damaged_input_is_refused_by_name(name, lengths, side):
    tiny = family(name)
    inputs = tiny.batch(tiny.rows(lengths), side)
    for suffix, damage in DAMAGE.values():
        for key in [key for key in inputs if key.endswith(suffix)]:
            with pytest.raises(fd.DecodeError, match=key):
                fd.init(tiny.model, **inputs | {key: damage(inputs[key])}, max_new_tokens=2)
    with pytest.raises(fd.DecodeError, match=r"`atention_mask` is not.*attention_mask"):
        fd.init(tiny.model, **inputs, atention_mask=[1], max_new_tokens=2)


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize("spoil", [torch.nan, -torch.inf])
@pytest.mark.rotates(4, name=CORE, spoil=[torch.nan])
def test_a_row_with_nothing_to_choose_fails_alone(name, spoil):
    tiny = family(name)
    start = fd.init(tiny.model, **tiny.batch(tiny.rows([2, 4])), max_new_tokens=4, eos_token_id=[], seed=0)

    def process(logits, state):
        return logits.masked_fill(((state.new_length == 2) & torch.tensor([False, True]))[:, None], spoil)

    for step in (partial(fd.greedy_step, tiny.model), partial(fd.sample_step, tiny.model)):
        with pytest.raises(fd.DecodeError, match="row 1 at step 2") as caught:
            fd.run(partial(step, process=process), start)
        state = caught.value.state
        assert state.finish_reason.tolist() == [fd.Finish.LENGTH, fd.Finish.FAILED]
        assert fd.completions(fd.select_rows(state, [0])) == fd.completions(fd.run(step, start))[:1]
        with pytest.raises(fd.DecodeError, match="row 1"):
            fd.completions(state)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("spoil", [torch.nan, -torch.inf])
@pytest.mark.rotates(8)
def test_a_search_with_nothing_to_choose_fails_its_prompt_alone(name, spoil):
    tiny = family(name)
    start = fd.init(tiny.model, **tiny.batch(tiny.rows([2, 4])), max_new_tokens=3, eos_token_id=[], seed=0)
    start = fd.with_extras(start, doomed=[False, True])

    def process(logits, state):
        return logits.masked_fill(((state.new_length == 1) & state.extras["doomed"])[:, None], spoil)

    searches = [(fd.beam_step, fd.beam_init(start, 2)), (fd.beam_step, fd.beam_sample_init(start, 2))]
    searches += [(fd.contrastive_step, fd.contrastive_init(start))] * serves("contrastive", tiny)
    for step, search in searches:
        with pytest.raises(fd.DecodeError, match="row 1") as caught:
            fd.run(partial(step, tiny.model, process=process), search)
        whole = fd.run(partial(step, tiny.model), search).state
        assert fd.completions(fd.select_rows(caught.value.state, [0])) == fd.completions(whole)[:1]


@pytest.mark.parametrize("name", ["gpt2", "t5", "mamba"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_cache_is_refused_by_other_weights(name, loop):
    own, other = build(name), build(name, seed=1)
    state = fd.forward(own.model, fd.init(own.model, **own.batch(own.rows([3])), max_new_tokens=4))
    with pytest.raises(fd.DecodeError, match="other weights"):
        LOOPS[loop](other.model, state)
    with torch.no_grad():
        next(own.module.parameters()).add_(1)
    with pytest.raises(fd.DecodeError, match="other weights"):
        LOOPS[loop](own.model, state)


@pytest.mark.parametrize("name", CORE)
def test_a_cache_is_refused_by_another_model_of_the_same_kind(name):
    own, other = family(name), family(name, 1)
    state = fd.forward(own.model, fd.init(own.model, **own.batch(own.rows([3])), max_new_tokens=4))
    with pytest.raises(fd.DecodeError, match="other weights"):
        fd.greedy_step(other.model, state)


def test_a_state_without_a_cache_serves_other_weights_and_is_encoded_again():
    own, other = family("t5"), build("t5", seed=1)
    (row,) = own.rows([3])
    state = fd.init(own.model, **own.batch([row]), max_new_tokens=4, eos_token_id=[])
    assert fd.completions(LOOPS["greedy"](other.model, state)) == [other.greedy(row, 4)] != [own.greedy(row, 4)]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda model, state: fd.forward(torch.nn.Embedding(3, 3), state), "fd.wrap"),
        (lambda model, state: fd.forward(model, {}), "fd.init"),
        (lambda model, state: fd.forward(counter(7), state), "made for 10 tokens"),
        (lambda model, state: fd.append(state, [1, 2, 3]), "`tokens`"),
        (lambda model, state: fd.append(state, [0.5, 1.0]), "`tokens`"),
        (lambda model, state: fd.append(state, [1, 2], mask=[[1, 1, 1]]), "`mask`"),
        (lambda model, state: fd.append(state, [1, 2], logits=torch.zeros(2, 3)), "`logits`"),
        (lambda model, state: fd.forward_each(model, state, [[1]]), "`tokens`"),
        (lambda model, state: fd.sample(torch.zeros(3, 10), state), "logits"),
        (lambda model, state: fd.greedy(state.logits), "logits"),
        (lambda model, state: fd.rewind(state, 1), "only 0 new"),
        (lambda model, state: fd.rewind(state, -1), "`n`"),
        (lambda model, state: fd.rewind(state, [0, 0, 0]), "`n`"),
        (lambda model, state: fd.select_rows(state, [2]), "`rows`"),
        (lambda model, state: fd.select_rows(state, [True]), "`rows`"),
        (lambda model, state: fd.select_rows(state, [0.0]), "`rows`"),
        (lambda model, state: fd.next_turn(state, [[1]], max_new_tokens=1), "`tokens`"),
        (lambda model, state: fd.next_turn(state, [[1], [10]], max_new_tokens=1), "id 10"),
        (lambda model, state: fd.next_turn(state, [[1], []], max_new_tokens=1, whole=True), "row 1"),
        (lambda model, state: fd.reseed(state, [1, 2, 3]), "`seed`"),
        (lambda model, state: fd.with_extras(state, reward=[1.0]), "`reward`"),
        (lambda model, state: fd.with_stop(state, "end"), "`stop`"),
        (lambda model, state: fd.with_logits(state, torch.zeros(2, 3)), r"`logits`.*\[2, 10\]"),
        (lambda model, state: fd.without_cache(fd.beam_init(state, 2)), "its `.state`"),
        (lambda model, state: fd.last_tokens(state, -1), "`n`"),
        (lambda model, state: fd.noise(state, -1), "`n`"),
        (lambda model, state: fd.run(lambda state: None, state), "`step`"),
        (lambda model, state: fd.greedy_step(model, state, process=lambda logits, _: logits[0]), "processor"),
        (lambda model, state: fd.append(fd.init(model, [[1]], max_new_tokens=2, stop=lambda _: 1), [1]), "`stop`"),
        (lambda model, state: fd.init(model, [[1]], max_new_tokens=-1), "`max_new_tokens`"),
        (lambda model, state: fd.init(model, [[1]], max_new_tokens=1, eos_token_id=10), "`eos_token_id`"),
        (lambda model, state: fd.init(model, [[1]], max_new_tokens=1, record=["scores"]), "`record`"),
    ],
)
def test_a_bad_argument_is_named(call, named):
    model = counter()
    with pytest.raises(fd.DecodeError, match=named):
        call(model, fd.init(model, [[1], [2]], max_new_tokens=3))
