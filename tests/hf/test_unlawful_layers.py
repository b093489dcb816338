"""Layers and adapters that would break a law are served in a way that keeps it, or refused."""

import copy
from contextlib import nullcontext
from unittest import mock

import peft
import pytest
import torch
from torch import nn

import fdecode as fd
from tests.support.families import LLAMA, VOCAB, WIDTH, build, causal, sensitive
from tests.support.loops import greedy
from tests.support.spies import hooked_on

PROMPTS = [[3, 4, 5, 6], [7, 8]]


def assert_greedy_tokens_are_right(module, model):
    def alone(ids):
        for _ in range(5):
            ids = [*ids, int(module(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax())]
        return ids[-5:]

    state = fd.init(model, PROMPTS, max_new_tokens=5, eos_token_id=[])
    assert fd.completions(greedy(model, state)) == list(map(alone, PROMPTS))


class KeepsOutliers(nn.Linear):
    """As 8-bit layers with a threshold do, it rounds only the columns in which no token of the call is large."""

    def forward(self, hidden):
        is_large = (hidden.abs() > 6).flatten(0, -2).any(0)
        return super().forward(hidden.where(is_large, hidden.round()))


class Centred(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis = axis

    def forward(self, hidden):
        return hidden - hidden.mean(self.axis, keepdim=True) / 2


class Echo(nn.Module):
    """It does nothing until it is trained."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, hidden):
        return self.gate * hidden.cumsum(1)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (KeepsOutliers(WIDTH, WIDTH), "KeepsOutliers.*mixes the tokens"),
        (Centred(1), "attend to later ones"),
        (Echo(), "earlier tokens that its cache does not keep"),
    ],
)
@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_layer_that_mixes_tokens_is_refused_with_the_cause(layer, cause, is_hooked):
    module = build("llama").module
    module.model.layers[0].mlp = layer.double()
    if is_hooked:
        hooked_on(module)
    with pytest.raises(fd.DecodeError, match=cause):
        fd.generate(module, PROMPTS, max_new_tokens=2)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("is_lawful", [False, True])
def test_a_trial_that_was_cut_short_leaves_no_verdict(failure, is_lawful):
    module = copy.deepcopy(build("llama").module)
    if not is_lawful:
        module.model.layers[1].mlp = Centred(1)
        hooked_on(module)
    with mock.patch("torch.nn.functional.silu", side_effect=failure), pytest.raises(failure):
        fd.wrap(module)
    with nullcontext() if is_lawful else pytest.raises(fd.DecodeError, match="attend to later ones"):
        assert fd.explain(fd.wrap(module)).packed


def test_a_layer_that_mixes_rows_is_refused_where_a_call_has_several():
    module = build("llama").module
    module.model.layers[0].mlp = Centred(0)
    assert_greedy_tokens_are_right(module, model := fd.wrap(module))  # a packed call has one row
    with hooked_on(module), pytest.raises(fd.DecodeError, match="mixes the rows"):
        fd.generate(model, PROMPTS, max_new_tokens=2)


@pytest.mark.filterwarnings("ignore")
def test_a_scale_that_is_taken_over_each_call_is_refused():
    module = torch.ao.quantization.quantize_dynamic(build("llama").module.float(), {nn.Linear})
    with pytest.raises(fd.DecodeError, match="mixes the tokens"):
        fd.generate(module, PROMPTS, max_new_tokens=2)


def test_lily_is_refused():
    config = peft.LilyConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], r=4, num_B=2)
    with pytest.raises(fd.DecodeError, match="mixes the tokens"):
        fd.generate(sensitive(peft.get_peft_model(build("llama").module, config)), PROMPTS, max_new_tokens=2)


def test_shadow_runs_whole_rows():
    module = sensitive(peft.get_peft_model(build("llama").module, peft.ShadowConfig(task_type="CAUSAL_LM")))
    assert_greedy_tokens_are_right(module, fd.wrap(module))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]},
    ],
)
def test_a_lora_whose_tied_layers_stay_tied_is_wrapped_and_optimized(options):
    base = build("llama", builder=causal("llama", **LLAMA, tie_word_embeddings=True)).module.float()
    config = peft.LoraConfig(task_type="CAUSAL_LM", ensure_weight_tying=True, init_lora_weights=False, **options)
    module = peft.get_peft_model(base, config).eval()
    for model in (fd.wrap(module), fd.optimize(fd.wrap(module), compile=False)):
        assert model.vocab_size == VOCAB
        assert_greedy_tokens_are_right(module, model)


def test_a_router_loss_that_training_left_on_is_not_computed():
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "experts_implementation": "eager"}
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "linear_num_value_heads": 2}
    sizes |= {"linear_num_key_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
    layers = {"layer_types": ["linear_attention", "full_attention"], "output_router_logits": True}
    tiny = build("llama", builder=causal("qwen3_5_moe_text", **LLAMA, **experts, **sizes, **layers))
    assert_greedy_tokens_are_right(tiny.module, tiny.model)
    assert tiny.module.config.output_router_logits


def test_a_hook_does_not_keep_the_trial_of_embeddings_from_running():
    sizes = {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 4, "laurel_rank": 4}
    layers = {
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.0] * 2,
        "layer_types": ["full_attention"] * 2,
    }
    module = sensitive(causal("gemma3n_text", **LLAMA, **sizes, **layers)())
    for layer in module.model.layers:
        layer.altup.correct_output_scale.data.fill_(1)  # at 0, the inputs that it looks up by id do nothing
    with hooked_on(module):
        assert_greedy_tokens_are_right(module, model := fd.wrap(module))
        state = fd.append(fd.init(model, PROMPTS[:1], max_new_tokens=2), [7], embeds=torch.ones(1, WIDTH).double())
        with pytest.raises(fd.DecodeError, match="needs the ids of tokens"):
            fd.forward(model, state)
