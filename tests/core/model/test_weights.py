"""One idea of "the same weights", for caches, snapshots and files."""

import copy
from functools import partial

import peft
import pytest
import torch
from torch.nn.utils import prune

import fdecode as fd
from tests.support.adapters import adapted
from tests.support.families import WIDTH, assert_close, build, sensitive

PROMPT = [[3, 4, 5]]
LORA = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]}


def layer_of(module):
    return module.get_decoder().layers[0]


def stepped(model):
    return fd.greedy_step(model, fd.init(model, PROMPT, max_new_tokens=5, eos_token_id=[]))


def optimizer_step(kind, **options):
    def change(module):
        parameters = list(layer_of(module).mlp.parameters())
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        parameters[0].grad[1, 1] = 1  # so little changes that only counting the step can notice it
        kind(parameters, lr=0.5, weight_decay=0, **options).step()

    return change


def swap_layers(module):
    first, second = (layer.mlp.up_proj.weight for layer in module.get_decoder().layers)
    first.data, second.data = second.data, first.data


def reverse_layers(module):
    module.get_decoder().layers = module.get_decoder().layers[::-1]


def replace_mlp(make):
    return lambda module: setattr(layer_of(module), "mlp", make(layer_of(module).mlp).to(module.dtype))


def steer_in_place(layer, inputs, output):
    output.add_(1)


def steer_through_data(layer, inputs, output):
    output.data[..., :2] += torch.tensor([1, -1])


class Doubled(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, hidden):
        return 2 * self.layer(hidden)


CHANGES = {
    "a fused optimizer": optimizer_step(torch.optim.AdamW, fused=True),
    "a foreach optimizer": optimizer_step(torch.optim.SGD, foreach=True),
    "an edit through .data": lambda module: layer_of(module).mlp.up_proj.weight.data.mul_(2),
    "another .data": swap_layers,
    "another parameter": lambda module: setattr(
        layer_of(module).mlp.up_proj, "weight", torch.nn.Parameter(layer_of(module).mlp.up_proj.weight * 2)
    ),
    "another layer": replace_mlp(lambda mlp: sensitive(copy.deepcopy(mlp), 1)),
    "one more layer": replace_mlp(lambda mlp: torch.nn.Sequential(mlp, torch.nn.Linear(WIDTH, WIDTH))),
    "another activation": lambda module: setattr(layer_of(module).mlp, "act_fn", torch.nn.Tanh()),
    "layers in another order": reverse_layers,
    "load_state_dict": lambda module: module.load_state_dict(sensitive(copy.deepcopy(module), 1).state_dict()),
    "set_adapter": lambda module: module.set_adapter("other"),
    "disabled adapters": lambda module: module.base_model.disable_adapter_layers(),
    "merge_adapter": lambda module: module.merge_adapter(),
    "a scaled adapter": lambda module: layer_of(module).self_attn.q_proj.set_scale("default", 3.0),
    "a hook": lambda module: layer_of(module).mlp.register_forward_hook(lambda _, __, output: output + 1),
    "a hook through .data": lambda module: layer_of(module).mlp.register_forward_hook(steer_through_data),
    "a steering layer": replace_mlp(Doubled),
    "pruning": lambda module: prune.l1_unstructured(layer_of(module).mlp.up_proj, "weight", 0.5),
    "a hook in place": lambda module: layer_of(module).mlp.register_forward_hook(steer_in_place),
    "a pre-hook": lambda module: layer_of(module).mlp.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0],)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_cache_is_refused_after_a_change_and_the_remedy_works(change):
    module = adapted()
    model = fd.wrap(module)
    state = stepped(model)
    CHANGES[change](module)
    for each in (model, fd.wrap(module)):
        with pytest.raises(fd.DecodeError, match="other weights"):
            fd.forward(each, state)
    again = fd.forward(model, fd.with_logits(fd.without_cache(state), None))
    assert_close(again.logits, module(input_ids=state.ids, use_cache=False).logits[:, -1])


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.rotates(len(CHANGES) // 3)
def test_snapshots_from_before_and_after_a_change_refuse_each_other(change):
    module = adapted().float()
    before, twin = (fd.optimize(fd.wrap(module)) for _ in range(2))
    CHANGES[change](module)
    after = fd.optimize(fd.wrap(module))
    assert fd.forward(twin, stepped(before)).logits is not None
    for maker, reader in ((before, after), (after, before)):
        with pytest.raises(fd.DecodeError, match="other weights"):
            fd.forward(reader, stepped(maker))


@pytest.mark.usefixtures("no_compiler")
def test_snapshots_notice_an_edit_of_one_value():
    tiny = build("llama")
    before = fd.optimize(tiny.model)
    layer_of(tiny.module).mlp.up_proj.weight.data[1, 1] += 1
    with pytest.raises(fd.DecodeError, match="other weights"):
        fd.forward(fd.optimize(tiny.model), stepped(before))


def test_a_cache_is_good_again_when_the_adapter_or_the_hook_is_back():
    module = adapted()
    model = fd.wrap(module)
    hook = layer_of(module).mlp.register_forward_hook(steer_in_place)
    state = stepped(model)
    expected = fd.forward(model, state).logits
    hook.remove()
    with pytest.raises(fd.DecodeError, match="a hook"):
        fd.forward(model, state)
    layer_of(module).mlp.register_forward_hook(steer_in_place)
    with module.disable_adapter(), pytest.raises(fd.DecodeError, match="an adapter"):
        fd.forward(model, state)
    assert torch.equal(fd.forward(model, state).logits, expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: layer_of(module).register_forward_hook(lambda *_: None),
        lambda module: layer_of(module).mlp.register_forward_hook(lambda _, __, output: output),
        lambda module: module.add_adapter("third", peft.LoraConfig(**LORA)),
        lambda module: module.add_adapter("third", peft.LoraConfig(target_modules=["up_proj"])),
        lambda module: optimizer_step(torch.optim.AdamW, fused=True)(build("llama").module),
        lambda module: module(input_ids=torch.tensor(PROMPT)).logits.sum().backward(),
        lambda module: module.requires_grad_(False),
    ],
)
def test_what_changes_no_result_costs_no_cache(change):
    module = adapted()
    model = fd.wrap(module)
    layer_of(module).mlp.up_proj.register_forward_hook(lambda _, __, output: output + 1)
    state = stepped(model)
    expected = fd.forward(model, state).logits
    change(module)
    for each in (model, fd.wrap(module)):
        assert_close(fd.forward(each, state).logits, expected)


@pytest.mark.usefixtures("no_compiler")
def test_a_hook_that_a_snapshot_copied_still_only_looks_on_in_the_module():
    tiny = build("llama")
    hook = layer_of(tiny.module).register_forward_hook(lambda *_: None)
    state = stepped(tiny.model)
    fd.optimize(tiny.model)
    hook.remove()
    assert_close(fd.forward(tiny.model, state).logits, tiny.module(state.ids).logits[:, -1])


@pytest.mark.parametrize(
    "config",
    [
        partial(peft.LNTuningConfig, target_modules=["input_layernorm"]),
        partial(peft.IA3Config, target_modules=["v_proj"], feedforward_modules=[]),
        partial(peft.PromptTuningConfig, num_virtual_tokens=2),
    ],
)
def test_a_switch_between_adapters_of_other_methods_is_noticed(config, tmp_path):
    module = peft.get_peft_model(build("llama").module, config(task_type="CAUSAL_LM"))
    module.add_adapter("other", config(task_type="CAUSAL_LM"))
    model = fd.wrap(module.eval())
    fd.save_state(model, stepped(model), tmp_path / "state")
    module.set_adapter("other")
    with pytest.raises(fd.DecodeError, match="adapters"):
        fd.load_state(model, tmp_path / "state")


@pytest.mark.parametrize(("change", "named"), [(swap_layers, "another model"), (CHANGES["set_adapter"], "adapters")])
def test_a_file_is_refused_by_the_same_tensors_in_other_places(change, named, tmp_path):
    module = adapted()
    model = fd.wrap(module)
    fd.save_state(model, stepped(model), tmp_path / "state")
    assert fd.load_state(fd.wrap(adapted()), tmp_path / "state").new_length == 1
    change(module)
    with pytest.raises(fd.DecodeError, match=named):
        fd.load_state(model, tmp_path / "state")
