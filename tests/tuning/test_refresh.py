"""`refresh`, and LoRA in a snapshot: decoding between updates of the weights."""

import subprocess
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch

import fdecode as fd
from fdecode.hf import capability
from fdecode.tuning.step.recorder import Recorder
from tests.support.families import LLAMA, assert_close, build, causal
from tests.tuning.support import in_float32, with_fast_step


def logits_of(model, tiny):
    state = fd.forward(model, fd.init(model, **tiny.batch(tiny.rows([5, 3])), max_new_tokens=3))
    return fd.forward(model, fd.append(state, [5, 6])).logits


def train(module):
    with torch.no_grad():
        for parameter in (each for each in module.parameters() if each.requires_grad):
            parameter.add_(0.2 * torch.randn_like(parameter))


def adapted(tiny, targets=("q_proj", "v_proj", "down_proj"), **options):
    config = peft.LoraConfig(target_modules=list(targets), init_lora_weights=False, r=2, **options)
    return peft.get_peft_model(tiny.module, config).eval()


def has_lora(model):
    return any(hasattr(layer, "lora_A") for layer in model.parts.module.modules())


@pytest.fixture
def forbid_slow_work(monkeypatch):
    def forbid():
        for owner, name in ((subprocess, "run"), (Recorder, "__init__"), (capability, "packing_of")):
            monkeypatch.setattr(owner, name, lambda *_, name=name, **__: pytest.fail(f"{name} was called"))

    return forbid


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2", "t5", "bloom", "own_cache"])
def test_it_takes_the_new_weights_with_no_slow_work_and_the_old_snapshot_stays_good(name, forbid_slow_work):
    tiny = in_float32(name)
    tiny.module.bfloat16().float()  # so the weights are first stored in 16 bits, and then no longer fit
    old, quantized, before = fd.optimize(tiny.model), fd.quantize(tiny.model, 4), logits_of(tiny.model, tiny)
    state = fd.greedy_step(old, fd.init(old, **tiny.batch(tiny.rows([4])), max_new_tokens=3, eos_token_id=[]))
    train(tiny.module.train())
    expected = logits_of(fd.quantize(tiny.model, 4), tiny)
    forbid_slow_work()
    new = fd.refresh(old, tiny.model)
    assert torch.equal(logits_of(fd.refresh(quantized, tiny.model), tiny), expected)
    assert tiny.module.training and new.parts.method.shortfall() == old.parts.method.shortfall()
    tiny.module.eval()
    assert_close(logits_of(new, tiny), logits_of(tiny.model, tiny))
    assert_close(logits_of(old, tiny), before)
    with pytest.raises(fd.DecodeError, match="other weights"):
        fd.forward(new, state)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.options = SimpleNamespace(act=partial(torch.mul, other=1.0))

    def forward(self, inputs):
        return self.options.act(inputs)


def fused_step(module):
    module(torch.tensor([[3, 4]])).logits.sum().backward()
    torch.optim.AdamW([each for each in module.parameters() if each.requires_grad], lr=0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        lambda module: module.lm_head.weight.data.add_(torch.randn_like(module.lm_head.weight)),
        lambda module: module.get_submodule("model.model.layers.0.self_attn.q_proj").scale_layer(3),
        lambda module: module.get_submodule("model.model.layers.0.mlp.act_fn").options.act.keywords.update(
            other=float(torch.rand(()))
        ),
    ],
)
def test_changes_that_torch_does_not_count_are_seen_too(change):
    tiny = in_float32("llama")
    tiny.module.model.layers[0].mlp.act_fn = Scaled()
    model = fd.wrap(module := adapted(tiny))
    snapshots = [with_fast_step(model)]
    for _ in range(2):
        change(module)
        snapshots.append(with_fast_step(fd.refresh(snapshots[-1], model)))
    assert_close(logits_of(snapshots[-1], tiny), logits_of(model, tiny))
    state = fd.greedy_step(snapshots[-1], fd.init(model, [[3, 4]], max_new_tokens=3))
    fd.forward(fd.refresh(snapshots[-1], model), state)
    for earlier in snapshots[:-1]:
        with pytest.raises(fd.DecodeError, match="other weights"):
            fd.forward(earlier, state)


def test_the_kernels_are_never_given_a_pool_of_other_shapes():
    tiny = in_float32("llama")
    state = fd.greedy_step(tiny.model, fd.init(tiny.model, [[3, 4]], max_new_tokens=3))
    for layer in tiny.module.model.layers:  # the same weights, as twice the heads of half the size
        layer.self_attn.head_dim = 4
    tiny.module.model.rotary_emb.inv_freq = tiny.module.model.rotary_emb.inv_freq[:2]
    with pytest.raises(fd.DecodeError, match="head_dim` has changed"):
        fd.forward(fd.optimize(tiny.model), state)


def test_layers_of_other_shapes_are_recorded_again():
    tiny = in_float32("llama")
    old = fd.optimize(tiny.model)
    state = fd.greedy_step(old, fd.init(old, [[3, 4]], max_new_tokens=3))
    tiny.module.model = in_float32("llama", causal("llama", **LLAMA | {"num_key_value_heads": 2})).module.model
    new = fd.refresh(old, tiny.model)
    assert_close(logits_of(new, tiny), logits_of(fd.wrap(tiny.module), tiny))
    with pytest.raises(fd.DecodeError, match="other tensors"):
        fd.forward(new, state)


def test_the_wrong_models_are_refused():
    model, other = in_float32("llama").model, in_float32("gpt2").model
    snapshot = fd.optimize(model)
    for arguments, reason in (
        ((model, snapshot), "order"),
        ((snapshot, snapshot), "never change"),
        ((snapshot, other), "GPT2"),
    ):
        with pytest.raises(fd.DecodeError, match=reason):
            fd.refresh(*arguments)


@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word_embeddings|tied)")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True}),
        ("gpt2", {"targets": ["c_attn", "wte"]}),
        ("gpt2", {"targets": ["lm_head"]}),
    ],
)
def test_lora_is_merged_into_the_snapshot_and_not_into_the_module(name, options, forbid_slow_work):
    tiny = in_float32(name)
    model = fd.wrap(module := adapted(tiny, **options))
    snapshot = with_fast_step(model)
    train(module)
    weights = {key: each.clone() for key, each in module.state_dict().items()}
    forbid_slow_work()
    snapshot = fd.refresh(snapshot, model)
    assert not has_lora(snapshot)
    assert_close(logits_of(snapshot, tiny), logits_of(model, tiny))
    assert all(torch.equal(each, weights[key]) for key, each in module.state_dict().items())


def test_a_snapshot_has_the_adapters_that_were_on():
    tiny = in_float32("llama")
    base, model = logits_of(tiny.model, tiny), fd.wrap(module := adapted(tiny))
    expected, snapshot = logits_of(model, tiny), fd.optimize(model)
    with module.disable_adapter():
        assert_close(logits_of(fd.refresh(snapshot, model), tiny), base)
        assert_close(logits_of(snapshot, tiny), expected)
    module.merge_adapter()
    assert_close(logits_of(fd.refresh(snapshot, model), tiny), expected)


def test_a_hook_inside_an_adapter_keeps_running():
    tiny = in_float32("llama")
    model = fd.wrap(module := adapted(tiny))
    module.get_submodule("model.model.layers.0.self_attn.v_proj.lora_B.default").register_forward_hook(
        lambda *each: -each[2]
    )
    assert_close(logits_of(fd.optimize(model), tiny), logits_of(model, tiny))


def test_in_bfloat16_lora_stays_apart_and_still_takes_the_fast_step():
    tiny = build("llama")
    tiny.module.bfloat16()
    model = fd.wrap(module := adapted(tiny))
    snapshot = with_fast_step(model)
    train(module)
    snapshot = fd.refresh(snapshot, model)
    adapter = fd.quantize(model, 4).parts.module.get_submodule("model.model.layers.0.self_attn.q_proj")
    assert has_lora(snapshot) and "int4" in repr(adapter.base_layer) and "int4" not in repr(adapter.lora_A)
    torch.testing.assert_close(logits_of(snapshot, tiny), logits_of(model, tiny), atol=0.2, rtol=0)


def test_lora_that_waits_for_its_tokens_is_not_merged():
    tiny = in_float32("llama")
    model = fd.wrap(adapted(tiny, task_type="CAUSAL_LM", alora_invocation_tokens=[7, 8]))
    snapshot = fd.optimize(model)
    assert has_lora(snapshot)
    for prompt in ([3, 4, 5], [3, 7, 8, 5]):
        assert_close(
            *(fd.forward(each, fd.init(each, [prompt], max_new_tokens=1)).logits for each in (snapshot, model))
        )
