"""What `init` makes of its input."""

import numpy as np
import pytest
import torch

import fdecode as fd
from tests.support.families import build, family
from tests.support.loops import greedy
from tests.support.spies import calls_to
from tests.support.toys import counter


def real_tokens(state):
    return [ids[mask].tolist() for ids, mask in zip(state.ids, state.mask, strict=True)]


@pytest.mark.parametrize(
    ("tokens", "options", "expected"),
    [
        ({"pad": 0, "eos": 9}, {}, [3, 4]),
        ({"eos": 9}, {"pad_token_id": 0}, [3, 4]),
        ({"pad": 0, "eos": [9, 0]}, {}, [0, 3, 0, 4]),
        ({"pad": 0, "eos": 0}, {"eos_token_id": []}, [0, 3, 0, 4]),
        ({"eos": 0}, {}, [0, 3, 0, 4]),
        ({}, {}, [0, 3, 0, 4]),
    ],
)
def test_the_mask_is_inferred_only_from_a_pad_id_that_is_no_eos(tokens, options, expected):
    model = counter(special_tokens=fd.SpecialTokens(**tokens))
    assert real_tokens(fd.init(model, torch.tensor([[0, 3, 0, 4]]), max_new_tokens=1, **options)) == [expected]


def test_a_list_has_no_padding_inside_it():
    model = counter(special_tokens=fd.SpecialTokens(pad=0, eos=1))
    for prompts in ([[5, 0, 7]], [[5, 0, 7], [0, 3]]):
        assert real_tokens(fd.init(model, prompts, max_new_tokens=1)) == prompts
    padded_by_a_tokenizer = [[5, 0, 7], [0, 3, 4]]
    assert real_tokens(fd.init(model, padded_by_a_tokenizer, max_new_tokens=1)) == [[5, 0, 7], [3, 4]]


def test_where_pad_is_the_eos_only_filler_is_masked():
    model = counter(special_tokens=fd.SpecialTokens(pad=5, eos=5))
    state = fd.init(model, [[5, 1, 5, 3], [1, 5, 1, 1]], [[0, 1, 1, 1], [1, 1, 1, 1]], max_new_tokens=9)
    assert real_tokens(greedy(model, state)) == [[1, 5, 3, 4, 5], [1, 5, 1, 1, 2, 3, 4, 5]]


@pytest.mark.parametrize("eos", [0, [0], [7, 0], torch.tensor(0), torch.tensor([0, 7]), np.array([0])])
@pytest.mark.parametrize("pad", [None, 0, 3, -100])
def test_eos_in_any_form_and_id_zero(eos, pad):
    own, bare = counter(special_tokens=fd.SpecialTokens(eos=eos, pad=pad)), counter()
    for model, options in ((own, {}), (bare, {"eos_token_id": eos, "pad_token_id": pad})):
        state = greedy(model, fd.init(model, [[7], [9]], max_new_tokens=5, **options))
        assert fd.completions(state) == [[8, 9, 0], [0]]
        assert state.finish_reason.tolist() == [fd.Finish.EOS] * 2


@pytest.mark.parametrize(
    ("ids", "mask"),
    [
        ([[9, 3, 4]], [[0, 1, 1]]),
        ([9, 3, 4], [False, True, True]),
        (np.array([[9, 3, 4]], dtype=np.uint16), np.array([[0.0, 1.0, 1.0]])),
        (np.array([4, 3, 9])[::-1], torch.tensor([0, 1, 1])),
        (torch.tensor([[9, 3, 4]], dtype=torch.int32), torch.tensor([[False, True, True]])),
        ([torch.tensor([3, 4])], None),
    ],
)
def test_any_container_is_as_good_as_a_tensor(ids, mask):
    state = fd.init(counter(), ids, mask, max_new_tokens=1)
    assert (state.ids.tolist(), state.ids.dtype, state.mask.dtype) == ([[3, 4]], torch.int64, torch.bool)


def test_a_tokenizers_unpadded_lists_are_taken():
    state = fd.init(counter(), [[1, 2, 3], [4]], [[1, 1, 1], [1]], max_new_tokens=1)
    assert real_tokens(state) == [[1, 2, 3], [4]]


@pytest.mark.parametrize("ids", [None, [], [[]], torch.zeros(1, 0, dtype=torch.long)])
def test_an_empty_prompt_starts_from_bos(ids):
    model = counter(special_tokens=fd.SpecialTokens(bos=0, pad=0))
    assert real_tokens(fd.init(model, ids, max_new_tokens=1)) == [[0]]
    with pytest.raises(fd.DecodeError, match="no bos"):
        fd.init(counter(), ids, max_new_tokens=1)


@pytest.mark.parametrize("name", ["gpt2", "gptj", "opt", "bart", "whisper", "own_cache"])
def test_a_budget_beyond_the_position_table_is_refused_before_the_model_runs(name):
    tiny = family(name)
    limit = 256 if name == "gptj" else 128
    inputs = tiny.batch(tiny.rows([2, 10]))
    state = fd.init(tiny.model, **inputs, max_new_tokens=limit - 10)
    with calls_to(tiny.module) as calls, pytest.raises(fd.DecodeError, match=f"10 tokens.*{limit - 9}.*{limit} pos"):
        fd.init(tiny.model, **inputs, max_new_tokens=limit - 9)
    assert not calls
    with pytest.raises(fd.DecodeError, match=f"{limit} positions"):
        fd.next_turn(state, [[3], [3]], max_new_tokens=limit - 10)


def test_a_source_beyond_the_encoders_position_table_is_refused():
    with pytest.raises(fd.DecodeError, match=r"129 tokens.*128 positions"):
        fd.init(family("bart").model, [3] * 129, max_new_tokens=1)


@pytest.mark.parametrize("name", ["llama", "mamba", "t5"])
def test_nothing_is_allocated_for_a_huge_budget(name):
    tiny = family(name)
    (row,) = tiny.rows([3])
    state = fd.init(tiny.model, **tiny.batch([row]), max_new_tokens=10**15, eos_token_id=tiny.greedy(row, 3)[-1])
    assert 1 <= greedy(tiny.model, state).new_ids.shape[1] <= 3


@pytest.mark.parametrize("name", ["gpt2", "bart"])
def test_train_mode_with_dropout_is_refused_and_stays(name):
    tiny = build(name)
    state = fd.init(tiny.model, [[3]], max_new_tokens=1)
    tiny.module.train()
    with pytest.raises(fd.DecodeError, match="train mode"):
        fd.forward(tiny.model, state)
    assert tiny.module.training


def test_the_encoder_runs_once_and_its_outputs_can_be_given():
    tiny = family("t5")
    inputs = tiny.batch(tiny.rows([2, 4]), "right")
    with calls_to(tiny.module.encoder) as calls:
        expected = fd.completions(greedy(tiny.model, fd.init(tiny.model, **inputs, max_new_tokens=4)))
    assert len(calls) == 1
    outputs = tiny.module.encoder(inputs.pop("input_ids"), inputs["attention_mask"])
    for given in (outputs, outputs.to_tuple(), outputs.last_hidden_state):
        state = fd.init(tiny.model, **inputs, encoder_outputs=given, max_new_tokens=4)
        assert fd.completions(greedy(tiny.model, state)) == expected


def test_audio_of_the_wrong_length_is_refused():
    with pytest.raises(fd.DecodeError, match=r"`input_features` of shape \[1, 4, 30\]"):
        fd.init(family("whisper").model, input_features=torch.zeros(1, 4, 30), max_new_tokens=1)
