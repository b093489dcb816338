"""The fast step with experts, recurrent layers, latent attention and layers that read another's cache."""

import copy
import gc
import pickle
from functools import partial

import pytest
import torch

import fdecode as fd
from fdecode.core.cache import checkpoints
from fdecode.tuning.step import blocks
from tests.laws.test_nothing_twice import assert_logits, start, words
from tests.support.families import DELTA, LLAMA, TODAYS, TOKENS, assert_close, build, causal
from tests.support.media import MEDIA
from tests.support.spies import layers_called, tokens_run
from tests.support.walk import Walk
from tests.tuning.support import MIXTURES, assert_loops_agree, in_float32, with_fast_step

# These have states of several strips, whose sizes are no multiple of a vector's.
_WIDE_DELTA = DELTA | {"linear_key_head_dim": 19, "linear_value_head_dim": 70, "linear_num_value_heads": 8}
_WIDE_MAMBA = {"hidden_size": 70, "num_heads": 2, "head_dim": 70, "state_size": 19, "n_groups": 2, "chunk_size": 8}
WIDE = {
    "wide delta net": causal("qwen3_5_text", **LLAMA, **_WIDE_DELTA),
    "wide mamba2": causal("mamba2", **TOKENS, **_WIDE_MAMBA, num_hidden_layers=2),
}
SERVED = (*TODAYS, "mixtral", *MIXTURES)
KINDS = ["qwen3_5_moe", "deepseek_v3 with experts"]


def served(name):
    tiny = in_float32(name, builder=(MIXTURES | WIDE).get(name))
    return tiny, with_fast_step(tiny.model)


def logits_after(model, rows, chunk=None):
    return fd.forward(model, start(model, rows), chunk=chunk).logits


def tree_of_rows():
    """Some part in their prompts, one is a prefix of another, and one is alone."""
    trunk = words(70)
    return [trunk, trunk[:9], [*trunk[:40], *words(5, 1)], [*trunk[:40], *words(3, 1), 3], words(2, 2)]


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.rotates(2, name=[*MIXTURES, "qwen3_5_moe", "lfm2"])
def test_prompts_steps_drafts_rewinds_and_scores_run_none_of_the_models_code(name):
    (tiny, model), rows = served(name), tree_of_rows()
    with layers_called() as called:
        state = fd.forward(model, start(model, rows))
        state = fd.forward(model, fd.append(fd.select_rows(state, [0, 0, 1, 3, 4]), [5, 6, 7, 8, 9]))
        drafts = fd.forward_each(model, state, [[7, 8, 9]] * 5)
        rewound = fd.forward(model, fd.append(fd.rewind(drafts[-1], [4, 1, 0, 2, 3]), [4] * 5))
        scores = fd.token_logprobs(model, rewound)
    assert not called
    for each in (state, drafts[1], rewound):
        assert_logits(tiny, each)
    assert_close(scores, fd.token_logprobs(tiny.model, fd.without_cache(rewound)))


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.rotates(1, name=KINDS[:1])
def test_the_laws_hold(name):
    tiny, model = served(name)
    assert_loops_agree(tiny, model)
    Walk(tiny, 1, model).go(12)


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("name", [*WIDE, "deepseek_v3 with experts", "gpt_oss"])
def test_each_set_of_instructions_is_right(name, kernels):
    tiny, model = served(name)
    state = fd.forward(model, start(model, tree_of_rows()))
    assert model.parts.method.kernels is kernels
    assert_logits(tiny, fd.forward(model, fd.append(state, [5, 6, 7, 8, 9])))


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("name", [*SERVED, *WIDE])
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "4 bits"])
@pytest.mark.rotates(4, name=KINDS)
def test_a_token_has_the_same_bits_in_any_batch_and_any_chunks(name, kind):
    tiny = in_float32(name, builder=(MIXTURES | WIDE).get(name))
    model = fd.wrap(tiny.module.bfloat16()) if kind == "bfloat16" else tiny.model
    model, rows = with_fast_step(fd.quantize(model, 4) if kind == "4 bits" else model), tree_of_rows()
    together = logits_after(model, rows)
    assert torch.equal(logits_after(model, rows, chunk=7), together)
    assert torch.equal(torch.cat([logits_after(model, [row], chunk=1) for row in rows]), together)


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "lfm2", "deepseek_v3", "gemma4"])
def test_it_and_the_models_own_code_go_on_from_each_others_caches(name, tmp_path):
    tiny, model = served(name)
    state = fd.forward(tiny.model, start(tiny.model, tree_of_rows()))
    with tokens_run(model.parts.module) as counts:
        state = fd.forward(model, fd.append(state, [5] * 5))
    fd.save_state(model, state, tmp_path / "state")
    copies = copy.deepcopy(state), pickle.loads(pickle.dumps(state)), fd.load_state(model, tmp_path / "state")
    with tokens_run(tiny.module) as own:
        assert_logits(tiny, fd.forward(tiny.model, fd.append(state, [6] * 5)))
    assert counts == [5] and own[0] == 5
    for each in copies:
        assert_logits(tiny, fd.forward(model, fd.append(each, [7] * 5)))


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "qwen2_vl"])
def test_a_vision_language_class_takes_it_for_text_and_after_an_image(name):
    family = MEDIA[name]
    module, rows = copy.deepcopy(family.module).float(), family.rows((9,), ())
    if "image_grid_thw" in rows[0].inputs:  # a square one has fewer positions than tokens
        rows[0].inputs["image_grid_thw"] = torch.tensor([[1, 6, 6]])
    model, inputs = with_fast_step(fd.wrap(module)), family.batch(rows)
    types = {"mm_token_type_ids": torch.zeros(1, 3, dtype=torch.long)} if "mm_token_type_ids" in inputs else {}
    seen = fd.forward(model, fd.init(model, **inputs, max_new_tokens=3))
    with layers_called() as called:
        text = fd.forward(model, fd.append(fd.forward(model, start(model, [[3, 4, 5]], **types)), [6]))
        seen = fd.forward(model, fd.append(seen, [6, 7]))
    assert not called
    assert_close(text.logits, module(torch.tensor([[3, 4, 5, 6]])).logits[:, -1])
    assert_close(seen.logits, torch.stack([family.oracle(rows[0], [6]), family.oracle(rows[1], [7])]))


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "lfm2"])
def test_states_in_16_bits_are_right(name):
    tiny, row = build(name), words(9)
    expected = tiny.module.half().double()(torch.tensor([row])).logits[:, -1]
    ours = logits_after(with_fast_step(fd.wrap(tiny.module.half())), [row], chunk=2)
    torch.testing.assert_close(ours.double(), expected.double(), atol=0.01, rtol=0)


def test_rows_whose_trails_would_pass_the_cap_make_and_drop_one_checkpoint_in_each_step(monkeypatch):
    monkeypatch.setattr(checkpoints, "MOST_BYTES", 0)
    _, model = served("qwen3_5")
    states = fd.iterate(partial(fd.greedy_step, model), start(model, [[3 + row] for row in range(12)], 8))
    counts = [len(state.cache.kv.store.checkpoints.by_slot) for state in states if state.cache is not None]
    assert len(counts) > 5 and max(counts) == 2 * 12


def test_a_decode_step_uses_the_memory_of_dropped_checkpoints_and_of_no_others(monkeypatch):
    fresh, pages = [], blocks.huge_pages
    monkeypatch.setattr(blocks, "WORTH_MAPPING", 0)
    monkeypatch.setattr(blocks, "huge_pages", lambda size: fresh.append(size) or pages(size))
    tiny, model = served("qwen3_5")
    old = fd.forward(model, start(model, [[3, 4], [5, 6]], 40))
    fresh.clear()
    state = fd.run(partial(fd.greedy_step, model), old)
    assert 0 < len(fresh) < 16 and state.new_length.min() > 30
    assert_logits(tiny, fd.forward(model, fd.append(old, [7, 8])))
    del old, state
    gc.collect()
    assert not model.parts.runners[0].blocks.spare
