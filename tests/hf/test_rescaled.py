"""Models that compute a long row's every token anew. A row still gets what it gets alone and uncached."""

import copy
from functools import partial

import pytest
import torch
import transformers as hf

import fdecode as fd
from tests.support.families import LLAMA, TOKENS, WIDTH, Row, assert_close, build, causal
from tests.support.loops import assisted, greedy, run_together, sampled

LIMIT = 16
_LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
_DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
ROPES = {
    "longrope": causal("phi3", **LLAMA, original_max_position_embeddings=LIMIT, rope_parameters=_LONG),
    "dynamic": causal("llama", **LLAMA | {"max_position_embeddings": LIMIT}, rope_parameters=_DYNAMIC),
}


@pytest.fixture(params=ROPES)
def tiny(request):
    return build("llama", builder=ROPES[request.param])


@pytest.fixture
def oracle(tiny):
    """A dynamic RoPE remembers its longest call, so each answer comes from a new copy."""
    module = copy.deepcopy(tiny.module).requires_grad_(False)
    return lambda ids: copy.deepcopy(module)(torch.tensor([ids]), use_cache=False).logits[0, -1]


def start(tiny, lengths, budget=6, **options):
    (row,) = tiny.rows([max(lengths)])
    prompts = [row.prompt[:length] for length in lengths]
    return fd.init(tiny.model, prompts, max_new_tokens=budget, eos_token_id=[], seed=0, **options)


def assert_right(state, oracle):
    for logits, ids, mask in zip(state.logits, state.ids, state.mask, strict=True):
        assert_close(logits, oracle(ids[mask].tolist()))


def test_rows_on_both_sides_of_the_limit_share_a_batch_cross_it_and_come_back(tiny, oracle):
    state = start(tiny, [10, 14, 24])
    for token in range(3, 8):
        assert_right(state := fd.forward(tiny.model, state), oracle)
        state = fd.append(state, [token] * 3)
    assert_right(fd.forward(tiny.model, fd.rewind(state, 4)), oracle)
    for each in fd.forward_each(tiny.model, start(tiny, [10, 15]), [[3, 4, 5]] * 2):
        assert_right(each, oracle)


def test_a_short_row_takes_no_prefix_from_a_long_one(tiny, oracle):
    donor = fd.forward(tiny.model, start(tiny, [24]))
    short = fd.init(tiny.model, donor.ids[:, :10], max_new_tokens=1)
    assert_right(fd.forward(tiny.model, fd.with_cache(short, donor)), oracle)


def test_drafts_the_engine_and_scores_agree_with_plain_steps(tiny):
    state = start(tiny, [13, 24, 5], record="logprobs")
    done = sampled(tiny.model, state)
    assert fd.completions(assisted(tiny.model, state)) == fd.completions(done)
    assert_close(fd.token_logprobs(tiny.model, done), done.record.raw_logprobs)
    served, _ = run_together(tiny.model, [fd.select_rows(state, [row]) for row in range(3)], max_tokens=8)
    assert [fd.completions(each)[0] for each in served] == fd.completions(greedy(tiny.model, state))


def test_a_reformer_takes_a_prompt_that_is_no_multiple_of_its_chunk():
    sizes = {"hidden_size": WIDTH, "axial_pos_embds_dim": [8, 8], "axial_pos_shape": [8, 8], "attention_head_size": 8}
    sizes |= {"max_position_embeddings": 64, "local_attn_chunk_length": 4, "attn_layers": ["local"] * 2}
    config = hf.ReformerConfig(**TOKENS, **sizes, feed_forward_size=24, is_decoder=True)
    tiny = build("llama", builder=partial(hf.ReformerModelWithLMHead, config))
    rows = [Row(row.prompt) for row in tiny.rows([7, 10])]
    state = fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=4, eos_token_id=[])
    assert fd.completions(greedy(tiny.model, state)) == [tiny.greedy(row, 4) for row in rows]
