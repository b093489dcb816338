"""Which models are packed. Those with a trap must be right, whether or not they are."""

import gc
import weakref
from contextlib import nullcontext

import peft
import pytest
import torch
from torch import nn

import fdecode as fd
from tests.support.families import LLAMA, SMALL, assert_close, build, causal
from tests.support.spies import tokens_run
from tests.support.walk import Walk

EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
WINDOW = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
QWEN = {"num_experts": 3, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "use_sliding_window": True}
NO_WINDOW = {"use_sliding_window": False}
LLAMA4 = {"num_local_experts": 2, "intermediate_size_mlp": 8, "experts_implementation": "eager"}

TRAPS = {
    "a soft cap": (True, causal("gemma2", **LLAMA, **WINDOW, attn_logit_softcapping=0.5, final_logit_softcapping=2.0)),
    "sinks": (True, causal("gpt_oss", **LLAMA, **WINDOW, **EXPERTS, num_local_experts=3)),
    "a mask that no layer takes": (True, causal("qwen2_moe", **LLAMA, **EXPERTS, **QWEN | NO_WINDOW)),
    "a window in the mask alone": (True, causal("qwen2_moe", **LLAMA, **WINDOW, **EXPERTS, **QWEN)),
    "no keywords reach attention": (True, causal("stablelm", **LLAMA, partial_rotary_factor=0.5)),
    "chunked attention": (False, causal("llama4_text", **LLAMA, **LLAMA4, attention_chunk_size=6)),
    "a bias": (False, causal("falcon", **SMALL, alibi=True)),
    "a mask of its own": (False, causal("doge", **LLAMA)),
    "attention twice": (True, causal("diffllama", **LLAMA | {"num_key_value_heads": 2})),
    "a view of the keys": (False, causal("gpt_neox_japanese", **SMALL)),
}


def is_packed(tiny, model=None):
    model = model or tiny.model
    with tokens_run(tiny.module) as counts:
        fd.forward(model, fd.init(model, [[3, 4, 5], [6]], max_new_tokens=1))
    return counts[-1:] == [4]  # a trial may come first


@pytest.mark.parametrize("trap", TRAPS)
def test_a_model_is_packed_only_if_that_is_right(trap):
    packs, builder = TRAPS[trap]
    tiny = build(trap, builder=builder)
    assert is_packed(tiny) == packs
    Walk(tiny, 0).go(10)
    rows = tiny.rows([80, 40])
    forks = fd.select_rows(fd.forward(tiny.model, fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=2)), [0, 0, 1])
    state = fd.forward(tiny.model, fd.append(forks, [3, 4, 5]))
    expected = torch.stack([tiny.oracle(rows[row], [token]) for row, token in ((0, 3), (0, 4), (1, 5))])
    assert_close(state.logits, expected)
    assert_close(fd.token_logprobs(tiny.model, fd.append(state, [6] * 3))[:, 1], expected.log_softmax(-1)[:, 6])


def test_tokens_that_meet_outside_attention_are_found_however_faintly():
    class Leaky(nn.Identity):
        def forward(self, hidden):
            return hidden + 1e-9 * hidden.cumsum(1)

    tiny = build("llama")
    assert is_packed(tiny)
    tiny.module.model.layers[1].mlp = Leaky()
    assert not is_packed(tiny)


@pytest.mark.parametrize("way", ["hook", "backward hook", "global hook", "forward", "new layer"])
def test_a_module_is_called_as_it_is_for_as_long_as_it_is_watched(way):
    tiny = build("llama")
    layer = tiny.module.model.layers[1]
    assert is_packed(tiny)
    if way == "forward":
        layer.mlp.forward = lambda hidden, old=layer.mlp.forward: old(hidden)
    elif way == "new layer":
        layer.mlp = nn.Sequential(layer.mlp)
    register = {
        "backward hook": layer.register_full_backward_hook,
        "global hook": nn.modules.module.register_module_forward_hook,
    }
    with register.get(way, layer.mlp.register_forward_hook)(lambda *_: None) if way != "forward" else nullcontext():
        assert not is_packed(tiny)
    vars(layer.mlp).pop("forward", None)
    assert is_packed(tiny)


def embedded_shapes():
    """A forward hook, and the shapes of the ids that it has seen embedded."""
    shapes = set()

    def hook(layer, inputs, outputs):
        if isinstance(layer, nn.Embedding):
            shapes.add(inputs[0].shape)

    return hook, shapes


def test_a_snapshot_is_watched_by_the_hooks_that_it_copied():
    module, (hook, shapes) = build("llama").module, embedded_shapes()
    with module.get_input_embeddings().register_forward_hook(hook):
        snapshot = fd.optimize(fd.wrap(module))
    fd.forward(snapshot, fd.init(snapshot, [[3, 4, 5], [6, 7, 8]], max_new_tokens=1))
    assert shapes == {(2, 3)}


def test_a_snapshot_is_watched_by_a_global_hook_that_comes_later():
    snapshot, (hook, shapes) = fd.optimize(build("llama").model), embedded_shapes()
    with nn.modules.module.register_module_forward_hook(hook):
        fd.forward(snapshot, fd.init(snapshot, [[3, 4, 5], [6, 7, 8]], max_new_tokens=1))
    assert shapes == {(2, 3)}


def test_recording_leaves_one_set_of_idle_hooks():
    tiny = build("llama")
    state = fd.init(tiny.model, [[3, 4]], max_new_tokens=1, record="hidden_states")
    assert [len(fd.forward(tiny.model, state).record.hidden_states) for _ in range(3)] == [3] * 3
    assert len(tiny.module(torch.tensor([[3]]), output_hidden_states=True).hidden_states) == 3
    assert is_packed(tiny)


def test_a_packed_call_follows_train_mode():
    tiny = build("dropout", builder=causal("llama", **LLAMA, attention_dropout=0.5))
    state = fd.append(fd.init(tiny.model, [[3, 4, 5, 6]], max_new_tokens=1), [7])
    before = fd.token_logprobs(tiny.model, state)
    tiny.module.train()
    assert not torch.equal(fd.token_logprobs(tiny.model, state), before)
    tiny.module.eval()
    assert torch.equal(fd.token_logprobs(tiny.model, state), before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_gradient_checkpointing_is_packed_and_gets_its_gradients(reentrant):
    tiny = build("llama")
    module = peft.get_peft_model(tiny.module, peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    model, weights = fd.wrap(module.train()), [each for each in module.parameters() if each.requires_grad]
    state, gradients = fd.append(fd.init(model, [[3, 4, 5]] * 2, max_new_tokens=2), [[6, 7], [8, 9]]), []
    for _ in range(2):
        module.zero_grad()
        with tokens_run(tiny.module) as counts:
            fd.token_logprobs(model, state).sum().backward()
        assert counts == [5]
        gradients.append(torch.cat([each.grad.flatten() for each in weights]))
        module.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_close(*gradients)


def test_the_trial_keeps_no_weights_alive():
    gc.disable()
    try:
        weight = weakref.ref(build("qwen3_5").module.get_input_embeddings().weight)
        assert weight() is None
    finally:
        gc.enable()
