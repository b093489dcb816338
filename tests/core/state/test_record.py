"""Log-probabilities, hidden states and attentions."""

from functools import partial

import pytest
import torch

import fdecode as fd
from tests.support.families import TRANSFORMERS, assert_close, build, family
from tests.support.toys import counter


def test_raw_and_processed_logprobs_follow_their_tokens():
    tiny = family("gpt2")
    rows = tiny.rows([2, 4])
    state = fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=[2, 4], seed=0, record="logprobs", eos_token_id=[])
    state = fd.run(partial(fd.sample_step, tiny.model, process=fd.temperature(2.0)), state)
    state = fd.select_rows(fd.rewind(state, [0, 1]), [1, 0])
    for index, (row, new) in enumerate(zip(rows[::-1], fd.completions(state), strict=True)):
        for recorded, heat in ((state.record.raw_logprobs, 1), (state.record.processed_logprobs, 2)):
            expected = [(tiny.oracle(row, new[:at]) / heat).log_softmax(0)[token] for at, token in enumerate(new)]
            assert_close(recorded[index], torch.tensor(expected + [0] * (3 - len(new))))


def test_a_token_appended_without_logits_has_no_logprob_but_forward_each_gives_it_one():
    state = fd.init(counter(), [[1]], max_new_tokens=5, record=["logprobs"])
    forced = fd.greedy_step(counter(), fd.append(state, [[2, 3]]))
    assert forced.generated_mask.tolist() == [[False, False, True]]
    assert forced.record.raw_logprobs[0, :2].tolist() == forced.record.processed_logprobs[0, :2].tolist() == [0, 0]
    expected = (5 * torch.eye(10)[0]).log_softmax(0)[:2]
    assert_close(fd.forward_each(counter(), state, [[2, 7]])[-1].record.raw_logprobs[0], expected)


@pytest.mark.parametrize("name", [name for name in TRANSFORMERS if name != "mamba"])
def test_hidden_states_and_attentions_are_the_models_own(name):
    tiny = build(name)
    tiny.module.set_attn_implementation("eager")
    config, rows = tiny.module.config.to_dict(), tiny.rows([3, 1])
    state = fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=3, record=["hidden_states", "attentions"])
    state = fd.forward(tiny.model, state)
    theirs = tiny.module(**tiny.batch(rows[:1]), output_hidden_states=True, output_attentions=True)
    for kind in ("hidden_states", "attentions", "cross_attentions", "encoder_hidden_states", "encoder_attentions"):
        expected = theirs.get(f"decoder_{kind}") or theirs.get(kind) or ()
        for ours, layer in zip(getattr(state.record, kind) or (), expected, strict=True):
            assert_close(ours[:1], layer)
    assert (state.record.positions >= 0).sum(1).tolist() == [len(row.prompt) for row in rows]
    if name != "jamba":  # its recurrent layers multiply the NaN of eager float64 padding by zero
        assert_close(state.logits[1], tiny.oracle(rows[1]))
    assert tiny.module.config.to_dict() == config


def test_nothing_is_recorded_unasked():
    tiny = family("t5")
    record = fd.greedy_step(tiny.model, fd.init(tiny.model, [[3]], max_new_tokens=2)).record
    assert not any(value for value in vars(record).values())


@pytest.mark.parametrize(
    ("name", "cause"), [("llama", "sdpa.*eager"), ("mamba", "no attention"), ("plain", "takes no")]
)
def test_attentions_that_do_not_exist_are_refused_with_the_cause(name, cause):
    with pytest.raises(fd.DecodeError, match=cause):
        fd.init(family(name).model, [[3]], max_new_tokens=1, record=["attentions"])
