"""Law 3: in any batch, with padding on either side, a row gives what it gives alone with its own seed."""

import pytest
import torch

import fdecode as fd
from tests.support.families import SUBJECTS, TEXT_DECODERS, build, family
from tests.support.loops import greedy
from tests.support.spies import hooked_on


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_greedy_decoding_of_a_padded_batch_is_the_oracles(name, side):
    tiny = family(name)
    rows = tiny.rows([1, 7, 3])
    state = fd.init(tiny.model, **tiny.batch(rows, side), max_new_tokens=7, eos_token_id=[])
    assert fd.completions(greedy(tiny.model, state)) == [tiny.greedy(row, 7) for row in rows]


@pytest.mark.parametrize("name", [*TEXT_DECODERS, "t5", "bart", "plain", "own_cache"])
def test_masked_tokens_in_the_middle_are_left_out(name):
    tiny = family(name)
    rows = tiny.rows([4, 2])
    inputs = tiny.batch(rows)
    for key, tensor in inputs.items():
        hole = torch.full_like(tensor[:, :1], 0 if "mask" in key else 9)
        inputs[key] = torch.cat([tensor[:, :-1], hole, tensor[:, -1:], hole], dim=1)
    state = fd.init(tiny.model, **inputs, max_new_tokens=4, eos_token_id=[])
    assert fd.completions(greedy(tiny.model, state)) == [tiny.greedy(row, 4) for row in rows]


@pytest.mark.parametrize("name", ["gpt2", "opt", "bart", "own_cache"])
def test_rows_that_each_just_fit_the_position_table_share_a_batch(name):
    tiny = family(name)
    rows = tiny.rows([126, 2])
    state = fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=[2, 6], eos_token_id=[])
    assert fd.completions(greedy(tiny.model, state)) == [tiny.greedy(rows[0], 2), tiny.greedy(rows[1], 6)]


@pytest.mark.parametrize("name", ["llama", "bloom", "mamba", "t5"])
def test_padding_cannot_overflow_in_half_precision(name):
    """No row holds the lowest ids, whose embeddings are not finite."""
    tiny = build(name)
    embed = tiny.module.half().get_input_embeddings()
    embed.weight = torch.nn.Parameter(embed.weight.detach().index_fill(0, torch.tensor([0, 1, 2]), torch.inf))
    tiny.module.generation_config.decoder_start_token_id = 9
    model, prompts = fd.wrap(tiny.module), [[5, 6], [7, 8, 9, 10, 11]]

    def logits(prompts):
        with hooked_on(tiny.module):
            state = fd.forward(model, fd.init(model, prompts, max_new_tokens=3))
            return fd.forward(model, fd.append(state, [[5, 6]] * len(prompts))).logits[0]

    torch.testing.assert_close(logits(prompts), logits(prompts[:1]), atol=0.05, rtol=0.05)
