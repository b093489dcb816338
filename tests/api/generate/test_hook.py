"""`model.generate(custom_generate=fd.custom_generate)`."""

from unittest import mock

import pytest
import torch
import transformers as hf

import fdecode as fd
from tests.support.families import WIDTH, family

HOOK = {"custom_generate": fd.custom_generate}


@pytest.mark.parametrize("name", ["gpt2", "mamba", "t5", "bart"])
@pytest.mark.parametrize("num_beams", [1, 3])
def test_the_hook_gives_transformers_output(name, num_beams):
    tiny = family(name)
    arguments = tiny.batch(tiny.rows([4])) | {"max_new_tokens": 6, "repetition_penalty": 1.5, "output_scores": True}
    arguments |= {"return_dict_in_generate": True, "eos_token_id": [5, 6], "num_beams": num_beams}
    ours, theirs = tiny.module.generate(**arguments, **HOOK), tiny.module.generate(**arguments)
    assert type(ours) is type(theirs)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.scores[:2], theirs.scores[:2], check_dtype=False, atol=1e-5, rtol=1e-5)


def test_a_right_padded_batch_is_right_through_the_hook_and_a_pad_that_counts_stays():
    tiny = family("gpt2")
    rows = tiny.rows([2, 5])
    ids = tiny.module.generate(**tiny.batch(rows, "right"), max_new_tokens=4, eos_token_id=47, **HOOK)
    assert ids[:, 5:].tolist() == [tiny.greedy(row, 4) for row in rows]
    counted = {"input_ids": torch.tensor([[3, 0, 0]]), "attention_mask": torch.ones(1, 3), "max_new_tokens": 4}
    assert torch.equal(tiny.module.generate(**counted, **HOOK), tiny.module.generate(**counted))


def test_embeddings_samples_and_a_seed_come_through():
    module = family("llama").module
    arguments = {"inputs_embeds": torch.randn(2, 3, WIDTH).double(), "do_sample": True, "num_return_sequences": 3}
    first, again, other = (module.generate(**arguments, max_new_tokens=4, seed=seed, **HOOK) for seed in (1, 1, 2))
    assert first.shape == (6, 4)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_contrastive_search_comes_through():
    module = family("gpt2").module
    arguments = {"input_ids": torch.tensor([[3, 4]]), "penalty_alpha": 0.6, "top_k": 3, "max_new_tokens": 20}
    assert torch.equal(module.generate(**arguments, **HOOK), fd.generate(module, **arguments))


def test_what_the_hook_cannot_carry_is_refused():
    llava, gpt2 = family("llava"), family("gpt2")
    with pytest.raises(fd.DecodeError, match="images"):
        llava.module.generate(**llava.batch(llava.rows([2])), **HOOK)
    with pytest.raises(fd.DecodeError, match="`cache`"):
        gpt2.module.generate(torch.tensor([[3]]), past_key_values=hf.DynamicCache(), **HOOK)


@pytest.mark.parametrize("num_beams", [1, 2])
def test_given_positions_come_through(num_beams):
    module = family("gpt2").module
    arguments = {"input_ids": torch.tensor([[3, 4, 5]]), "max_new_tokens": 6, "num_beams": num_beams}
    moved = arguments | {"position_ids": torch.tensor([[40, 41, 50]])}
    assert torch.equal(module.generate(**moved, **HOOK), module.generate(**moved))
    assert not torch.equal(module.generate(**moved), module.generate(**arguments))


def test_a_streamer_gets_what_transformers_would_give_it_and_is_ended_after_an_error():
    module, ours, theirs = family("gpt2").module, mock.Mock(), mock.Mock()
    module.generate(torch.tensor([[3, 4]]), max_new_tokens=3, streamer=ours, **HOOK)
    module.generate(torch.tensor([[3, 4]]), max_new_tokens=3, streamer=theirs)
    assert str(ours.mock_calls) == str(theirs.mock_calls)
    with pytest.raises(fd.DecodeError, match="banned"):
        module.generate(torch.tensor([[3]]), suppress_tokens=range(48), streamer=ours, **HOOK)
    assert ours.end.call_count == 2
