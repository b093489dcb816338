"""Law 6 with recurrent layers, latent attention, and layers that read another's cache."""

import copy
import pickle
from functools import partial

import peft
import pytest
import torch
from torch.utils._pytree import tree_map

import fdecode as fd
from tests.laws.test_nothing_twice import assert_logits, start, words
from tests.support.families import LLAMA, SHARED_LAYERS, TODAYS, assert_close, build, causal, family
from tests.support.loops import LOOPS, run_together
from tests.support.spies import hooked_on, tokens_run
from tests.support.walk import Walk

todays = pytest.mark.parametrize("name", TODAYS)
KINDS = ["qwen3_5", "deepseek_v3", "gemma4"]


def group(model, prompt):
    return fd.append(start(model, [words(prompt)] * 8), [[3 + row, *words(7, row)] for row in range(8)])


@pytest.mark.parametrize("name", ["qwen3", *TODAYS])
def test_they_run_as_few_tokens_as_plain_attention_does(name):
    tiny = family(name)
    model, prompt = tiny.model, words(400)
    state = fd.run(partial(fd.greedy_step, model), start(model, prompt, 6))
    with tokens_run(tiny.module) as counts:
        fd.token_logprobs(model, group(model, 400))
        rewound = fd.forward(model, fd.rewind(state, 1))
        rows = fd.forward(model, start(model, [[*prompt, 3 + row, *words(6, row)] for row in range(5)]))
    assert counts == [400 + 8 * 7, 1, 400 + 5 * 7]
    assert_logits(tiny, rewound)
    assert_logits(tiny, rows)


@pytest.mark.parametrize("name", [*TODAYS, "jamba"])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.rotates(4, name=KINDS, checkpointing=[True])
def test_a_training_pass_has_the_gradients_of_rows_alone(name, checkpointing):
    tiny = build(name)
    prompts = [words(21)] * 4 + [words(21)[:18], [5]]
    new = [[3, 4, 5, 6], [3, 4, 7, 8], [3, 9, 9, 9], [4, 4, 4, 4], [6, 6, 6, 6], [7, 8, 9, 3]]
    state, weights = fd.append(start(tiny.model, prompts, [4, 4, 3, 1, 2, 4]), new), [*tiny.module.parameters()]
    rows = [
        tiny.module(ids[mask][None]).logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(own)), own]
        for ids, mask, prompt, own in zip(state.ids, state.mask, prompts, fd.completions(state), strict=True)
    ]
    if checkpointing:
        tiny.module.train().gradient_checkpointing_enable()
    together = fd.token_logprobs(tiny.model, state)[state.new_mask]
    assert_close(together, torch.cat(rows))
    gradients = [
        torch.autograd.grad(each.sum(), weights, materialize_grads=True) for each in (together, torch.cat(rows))
    ]
    for ours, expected in zip(*gradients, strict=True):
        torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", [*KINDS, "nemotron_h", "mamba"])
def test_gradients_flow_through_forks_of_a_cached_loop_in_float32(name):
    module = build(name).module.float()
    model, weights = fd.wrap(module, differentiable=True), [*module.parameters()]
    forks = fd.append(fd.select_rows(fd.forward(model, start(model, words(9))), [0, 0]), [3, 4])
    state = fd.forward(model, fd.append(fd.forward(model, forks), [[5, 6]] * 2))
    expected = module(state.ids, use_cache=False).logits[:, -1]
    gradients = [
        torch.autograd.grad(each[:, 7].sum(), weights, materialize_grads=True) for each in (state.logits, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@todays
@pytest.mark.rotates(2, name=KINDS)
def test_any_program_is_right_while_packed_and_padded_calls_take_turns(name):
    tiny = build(name)
    walk = Walk(tiny, 0)
    for _ in range(3):
        walk.go(4)
        with hooked_on(tiny.module):
            walk.go(3)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("loop", ["beams", "assisted", "contrastive"])
@pytest.mark.rotates(3)
def test_searches_run_a_common_prompt_once_and_give_the_tokens_of_padded_calls(name, loop):
    tiny, prompts = build(name), [[*words(60), last] for last in (3, 4, 5)]
    with tokens_run(tiny.module) as counts:
        packed = LOOPS[loop](tiny.model, start(tiny.model, prompts, 3))
    assert 63 <= sum(counts) <= 63 + 3 * 3 * 3
    with hooked_on(tiny.module):
        assert fd.completions(LOOPS[loop](tiny.model, start(tiny.model, prompts, 3))) == fd.completions(packed)


@pytest.mark.parametrize("name", KINDS)
def test_the_engine_runs_each_token_once(name):
    tiny = family(name)
    states = [start(tiny.model, [3 + index, *words(5 * index)], 1 + index % 3) for index in range(5)]
    with tokens_run(tiny.module) as counts:
        results, _ = run_together(tiny.model, states, max_tokens=7)
    assert sum(counts) == sum(int(state.length) - 1 for state in results)
    alone = [fd.run(partial(fd.greedy_step, tiny.model), state) for state in states]
    assert list(map(fd.completions, results)) == list(map(fd.completions, alone))


@pytest.mark.parametrize("name", [*KINDS, "mamba"])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda state: pickle.loads(pickle.dumps(state)), partial(tree_map, torch.clone)]
)
def test_a_copy_of_a_state_goes_on_from_its_cache(name, duplicate):
    tiny = family(name)
    both = fd.forward(tiny.model, start(tiny.model, [words(30), words(10, 1)]))
    twin = duplicate(fd.append(fd.select_rows(both, [1]), [3]))
    with tokens_run(tiny.module) as counts:
        state = fd.forward(tiny.model, fd.concat_rows([twin, fd.append(both, [4, 5])]))
        fd.forward_all(tiny.model, [twin, fd.append(both, [4, 5])], max_tokens=3)
    assert counts == [3, 3]
    assert_logits(tiny, state)


@pytest.mark.parametrize(("name", "doubles"), [("deepseek_v3", 2 * (4 + 4)), ("gemma4", 2 * (8 + 8))])
def test_only_latents_are_stored_and_a_cache_that_two_layers_read_once(name, doubles):
    assert fd.explain(family(name).model).token_bytes == 8 * doubles


def test_ids_are_not_made_embeddings_beside_a_state_that_has_some():
    tiny = family("gemma4")
    embeds = tiny.module.get_input_embeddings()(torch.tensor([[3, 4]])).detach()
    embedded = fd.init(tiny.model, inputs_embeds=embeds, max_new_tokens=1)
    assert "reads more from an id" in fd.explain(tiny.model, embedded).reasons[0]
    assert_logits(tiny, fd.forward_all(tiny.model, [embedded, start(tiny.model, [5, 6])])[1])
    with pytest.raises(fd.DecodeError, match="embeds"):
        fd.forward(tiny.model, fd.append(start(tiny.model, [5, 6]), [3], embeds=embeds[:, 0] + 1))


def test_hidden_states_with_an_axis_for_streams_are_recorded_as_the_model_gives_them():
    settings = LLAMA | SHARED_LAYERS | {"laurel_rank": 2, "activation_sparsity_pattern": [0.0] * 4}
    tiny = build("gemma3n", builder=causal("gemma3n_text", **settings))
    state = fd.forward(tiny.model, start(tiny.model, [[3, 4, 5], [3, 4, 6]], record="hidden_states"))
    assert fd.explain(tiny.model).packed
    for ours, expected in zip(
        state.record.hidden_states, tiny.module(state.ids, output_hidden_states=True).hidden_states, strict=True
    ):
        assert_close(ours, expected)


def test_a_snapshot_leaves_out_an_adapter_that_the_model_never_calls():
    config = peft.LoraConfig(target_modules=["dt_proj", "in_proj"], r=2, init_lora_weights=False)
    module = peft.get_peft_model(build("jamba").module.float(), config).eval()
    snapshot = fd.optimize(fd.wrap(module))
    logits = fd.forward(snapshot, start(snapshot, words(9))).logits
    torch.testing.assert_close(logits, module(torch.tensor([words(9)])).logits[:, -1], atol=1e-3, rtol=1e-3)


def test_with_an_older_transformers_recurrent_layers_are_right_and_say_why_they_are_slower(monkeypatch):
    for user in ("capability", "cache.bridge"):
        monkeypatch.setattr(f"fdecode.hf.{user}.KEEPS_HISTORY", False)
    tiny = build("qwen3_5")
    assert "Upgrade transformers" in fd.explain(tiny.model).reasons[0]
    Walk(tiny, 0).go(8)


def test_a_model_in_16_bits_whose_logits_and_states_have_32_is_packed():
    assert fd.explain(fd.wrap(build("nemotron_h").module.bfloat16())).packed
