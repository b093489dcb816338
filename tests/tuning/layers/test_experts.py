"""Experts in snapshots: their matmuls, their quantization, and their adapters."""

from functools import partial

import peft
import pytest
import torch

import fdecode as fd
from fdecode.hf.closeness import are_close
from fdecode.tuning.layers.blocked import BlockedLinear
from fdecode.tuning.layers.experts import BlockedStack
from tests.support.families import LLAMA, assert_close, causal
from tests.support.spies import layers_called
from tests.tuning.support import MIXTURES, in_float32, with_fast_step

PROMPT = [[3, 4, 5, 6, 7, 8]]


def logits_of(model, **options):
    return fd.forward(model, fd.init(model, PROMPT, max_new_tokens=1, **options)).logits


def mixture(name="qwen3_moe"):
    return in_float32(name, builder=MIXTURES[name])


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("inputs", [1, 3])
def test_each_choice_gets_the_bits_of_its_expert_alone(kernels, bits, inputs):
    layers = [BlockedLinear(torch.randn(70, 45), torch.randn(70), kernels, bits=bits) for _ in range(7)]
    (stack := BlockedStack(layers)).use_integers()
    for tokens in (0, 1, 2, 150):  # the last has more than one panel for the first expert, and none for the fourth
        given, choices = (
            torch.randn(tokens, inputs, 45),
            torch.tensor([0, 0, 0, 1, 2, 4, 5, 6])[torch.randint(8, (tokens, 3))],
        )
        alone = torch.stack([layer(given.expand(-1, 3, -1)) for layer in layers], 2)
        assert torch.equal(stack(given, choices), alone.take_along_dim(choices[..., None, None], 2)[:, :, 0])


@pytest.mark.parametrize("name", MIXTURES)
def test_a_call_on_the_models_own_code_runs_the_same_experts(name):
    tiny = mixture(name)
    assert_close(logits_of(with_fast_step(tiny.model), record="hidden_states"), logits_of(tiny.model))


@pytest.mark.parametrize("compile", [None, False])
def test_quantize_rounds_the_experts(compile):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 16, "num_experts_per_tok": 16}
    tiny = in_float32("qwen3_moe", builder=causal("qwen3_moe", **LLAMA | sizes))
    exact, snapshot = logits_of(tiny.model), fd.optimize(tiny.model, compile=compile)
    small, smaller = (fd.quantize(snapshot, bits) for bits in (8, 4))
    assert small.weight_bytes < 0.32 * tiny.model.weight_bytes and smaller.weight_bytes < 0.2 * tiny.model.weight_bytes
    errors = [float((logits_of(each) - exact).norm() / exact.norm()) for each in (small, smaller)]
    assert errors[0] < 0.1 and errors[0] < errors[1] < 0.7


def test_a_router_that_is_a_linear_layer_is_not_rounded():
    tiny = mixture("gemma4 with experts")
    ours, own = (each.model.layers[0].router.proj for each in (fd.quantize(tiny.model, 4).parts.module, tiny.module))
    assert torch.equal(ours.weight + 0, own.weight)


def test_a_shared_expert_that_is_as_wide_as_there_are_experts_is_rounded():
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 8}
    model = fd.quantize(in_float32("qwen2_moe", builder=causal("qwen2_moe", **LLAMA, **sizes)).model, 4)
    assert "int4" in repr(model.parts.module.model.layers[0].mlp.shared_expert.up_proj)


def test_only_with_experts_in_16_bits_may_a_trial_be_well_off_for_one_token():
    expected = torch.randn(10, 48, generator=torch.Generator().manual_seed(0))
    ours = torch.cat([expected[:1] * 1.6, expected[1:]])
    sparse, dense = mixture().module, in_float32("llama").module
    assert not are_close([ours], [expected], sparse) and not are_close([ours], [expected], dense.bfloat16())
    assert are_close([ours], [expected], sparse.bfloat16()) and not are_close([expected * 1.6], [expected], sparse)


def test_a_live_model_follows_its_experts():
    tiny = mixture()
    live = fd.optimize(tiny.model, live=True)
    before, optimizer = logits_of(live), torch.optim.SGD(tiny.module.model.layers[0].mlp.experts.parameters(), lr=1)
    fd.token_logprobs(live, fd.append(fd.init(live, PROMPT, max_new_tokens=1), [5])).sum().backward()
    optimizer.step()
    with layers_called() as called:
        after = logits_of(live)
    assert type(tiny.module) not in called and not after.allclose(before, atol=1e-2)
    assert_close(after, logits_of(tiny.model))


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_lora_on_the_experts_is_merged_as_it_is_switched(name):
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = fd.wrap(adapted := peft.get_peft_model(mixture(name).module, config).eval())
    with adapted.disable_adapter():
        plain = logits_of(model)
        assert_close(logits_of(with_fast_step(model)), plain)
    assert_close(logits_of(with_fast_step(model)), logits_of(model))
    assert not plain.allclose(logits_of(model), atol=1e-2)
    decode = partial(fd.generate, input_ids=torch.tensor(PROMPT), max_new_tokens=4)
    assert torch.equal(decode(fd.wrap(adapted)), decode(with_fast_step(model)))
