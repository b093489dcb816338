"""Embeddings, token types, positions and images on their way to the model."""

import pytest
import torch

import fdecode as fd
from tests.support.families import IMAGE, TEXT_DECODERS, WIDTH, assert_close, family
from tests.support.loops import greedy
from tests.support.spies import calls_to, hooked_on, token_counts


@pytest.mark.parametrize("name", [*TEXT_DECODERS, "t5", "bart"])
@pytest.mark.parametrize("filler", [False, True])
@pytest.mark.rotates(10)
def test_embeddings_give_the_tokens_of_their_ids(name, filler):
    tiny = family(name)
    rows = tiny.rows([2, 6, 4])
    inputs = tiny.batch(rows, "right")
    inputs["inputs_embeds"] = tiny.module.get_input_embeddings()(ids := inputs.pop("input_ids"))
    inputs |= {"input_ids": torch.full_like(ids, 7)} if filler else {}
    done = greedy(tiny.model, fd.init(tiny.model, **inputs, max_new_tokens=5, eos_token_id=[]))
    expected = [tiny.greedy(row, 5) for row in rows]
    assert fd.completions(done) == expected
    for back in (5, [5, 1, 3]):  # into the embedded prompt, and past any window
        assert fd.completions(greedy(tiny.model, fd.rewind(done, back))) == expected


def test_a_long_soft_prompt_runs_once_and_is_not_history():
    tiny = family("gptj")
    soft = torch.randn(2, 144, WIDTH)
    with calls_to(tiny.module) as calls:
        state = greedy(tiny.model, fd.init(tiny.model, inputs_embeds=soft, max_new_tokens=3, eos_token_id=[]))
    assert token_counts(calls) == [288, 2, 2]
    assert ["inputs_embeds" in call for call in calls] == [True, False, False]
    assert torch.equal(state.new_ids[:, 0], tiny.module(inputs_embeds=soft.double()).logits[:, -1].argmax(-1))
    assert fd.last_tokens(state, 4).tolist() == [[-1, *new] for new in fd.completions(state)]


def test_tokens_follow_embeddings_in_one_call():
    tiny = family("gemma3")  # its embedding layer scales its output
    (row,) = tiny.rows([3])
    embeds = tiny.module.get_input_embeddings()(torch.tensor([row.prompt]))
    with calls_to(tiny.module) as calls:
        states = fd.forward_each(tiny.model, fd.init(tiny.model, inputs_embeds=embeds, max_new_tokens=5), [[5, 6]])
    assert token_counts(calls) == [5]
    assert_close(states[2].logits[0], tiny.oracle(row, [5, 6]))


@pytest.mark.parametrize(
    "inputs",
    [
        {"inputs_embeds": torch.zeros(1, 3, WIDTH + 1)},
        {"inputs_embeds": torch.zeros(1, 3, WIDTH, dtype=torch.long)},
        {"inputs_embeds": torch.zeros(1, 3, WIDTH), "input_ids": [[3, 4]]},
    ],
)
def test_embeddings_that_do_not_fit_are_refused(inputs):
    with pytest.raises(fd.DecodeError, match="inputs_embeds"):
        fd.init(family("gpt2").model, **inputs, max_new_tokens=1)


def test_new_tokens_take_the_last_type_and_a_rewind_crops_them():
    tiny = family("gpt2")
    state = fd.init(tiny.model, [[3, 4, 5], [6, 7, 0]], token_type_ids=[[8, 8, 9], [9, 8, 0]], max_new_tokens=9)
    state = fd.forward(tiny.model, fd.append(fd.forward(tiny.model, state), [[10, 11, 12], [13, 14, 15]]))
    state = fd.forward(tiny.model, fd.rewind(state, [1, 2]))
    expected = [([3, 4, 5, 10, 11], [8, 8, 9, 9, 9]), ([6, 7, 13], [9, 8, 8])]
    for row, (ids, types) in enumerate(expected):
        assert state.token_type_ids[row][state.mask[row]].tolist() == types
        logits = tiny.module(torch.tensor([ids]), token_type_ids=torch.tensor([types])).logits
        assert_close(state.logits[row], logits[0, -1])


def test_given_positions_are_used_and_counted_on_from():
    tiny = family("gpt2")
    state = fd.forward(tiny.model, fd.init(tiny.model, [[3, 4]], position_ids=[[5, 9]], max_new_tokens=5))
    state = fd.forward(tiny.model, fd.append(state, [[6, 7]]))
    logits = tiny.module(
        torch.tensor([[3, 4, 6, 7]]), position_ids=torch.tensor([[5, 9, 10, 11]]), use_cache=True
    ).logits
    assert_close(state.logits[0], logits[0, -1])


@pytest.mark.parametrize(("name", "has_positions"), [("llama", True), ("bloom", False), ("mamba", False)])
def test_a_model_gets_only_what_it_takes_and_is_asked_for_the_last_logits(name, has_positions):
    tiny = family(name)
    with hooked_on(tiny.module), calls_to(tiny.module) as calls:
        greedy(tiny.model, fd.init(tiny.model, **tiny.batch(tiny.rows([2, 5])), max_new_tokens=3, eos_token_id=[]))
    assert token_counts(calls) == [10, 2, 2]
    assert all(("position_ids" in call) == has_positions and call["logits_to_keep"] == 1 for call in calls)
    assert not any(name.startswith("output_") for call in calls for name in call)


@pytest.mark.parametrize("name", ["llava", "paligemma"])
def test_images_run_only_with_the_prompt_and_new_tokens_are_as_in_transformers(name):
    tiny = family(name)
    inputs = tiny.batch(tiny.rows([3])) | {"max_new_tokens": 5, "min_new_tokens": 5, "suppress_tokens": [IMAGE]}
    with calls_to(tiny.module) as calls:
        ours = fd.generate(tiny.module, **inputs)
    assert ["pixel_values" in call for call in calls] == [True] + [False] * (
        4 + (name == "llava")
    )  # its text is packed
    assert torch.equal(ours, tiny.module.generate(**inputs))


def test_any_number_of_images_follows_its_row():
    tiny = family("llava")
    prompts, images = [[3, 4], [IMAGE] * 8 + [5], [6, *[IMAGE] * 4, 7]], torch.randn(3, 3, 4, 4).double()
    state = fd.init(tiny.model, prompts, pixel_values=images, max_new_tokens=1)
    logits = fd.forward(tiny.model, fd.select_rows(state, [2, 0, 1])).logits
    for ours, prompt, own in zip(logits, [prompts[2], *prompts[:2]], [images[2:], None, images[:2]], strict=True):
        assert_close(ours, tiny.module(torch.tensor([prompt]), pixel_values=own).logits[0, -1])


def test_images_that_do_not_match_their_placeholders_are_refused():
    model = family("llava").model
    with pytest.raises(fd.DecodeError, match="pixel_values"):
        fd.generate(model, [[IMAGE, 3]], pixel_values=torch.zeros(1, 3, 4, 4).double())
