"""PEFT's adapters, where they differ from row to row or from token to token."""

from functools import partial

import peft
import pytest
import torch

import fdecode as fd
from tests.support.adapters import adapted
from tests.support.families import assert_close, build, sensitive
from tests.support.loops import LOOPS
from tests.support.spies import tokens_run

NAMES, PROMPTS = ["other", "__base__", "default"], [[3, 4], [5, 6, 7, 8], [3, 4]]
INVOCATION = [20, 21]


def begin(model, prompts, **inputs):
    return fd.init(model, prompts, **inputs, max_new_tokens=9, eos_token_id=[], seed=0)


@torch.no_grad()
def check(module, state, names=None):
    state = fd.forward(fd.wrap(module), state)
    for row, (ids, mask, logits) in enumerate(zip(state.ids, state.mask, state.logits, strict=True)):
        chosen = {} if names is None else {"adapter_names": [names[row]]}
        assert_close(logits, module(input_ids=ids[mask][None], **chosen, use_cache=False).logits[0, -1])
    return state


def test_adapter_names_follow_their_rows(tmp_path):
    module = adapted()
    model = fd.wrap(module)
    state = check(module, begin(model, PROMPTS, adapter_names=NAMES), NAMES)
    assert (state.logits[0] - state.logits[2]).abs().max() > 0.1
    forks = check(module, fd.append(fd.select_rows(state, [2, 0, 0]), [9, 9, 10]), ["default", "other", "other"])
    joined = fd.concat_rows([fd.rewind(forks, 1), begin(model, [[3]], adapter_names=["__base__"])])
    fd.save_state(model, joined, tmp_path / "state")
    for each in (joined, fd.load_state(model, tmp_path / "state")):
        check(module, each, ["default", "other", "other", "__base__"])
    borrowed = fd.with_cache(begin(model, [[3, 4, 5]] * 2, adapter_names=["__base__", "default"]), state)
    assert borrowed.cache is not None
    check(module, borrowed, ["__base__", "default"])


@pytest.mark.parametrize(("name", "loop"), [*(("llama", loop) for loop in LOOPS), ("t5", "beams")])
@pytest.mark.rotates(5)
def test_each_row_gets_what_its_adapter_gives_alone(name, loop):
    module = adapted(name)
    model = fd.wrap(module)
    options = {"max_new_tokens": 4, "eos_token_id": []}
    together = LOOPS[loop](model, fd.init(model, PROMPTS, adapter_names=NAMES, **options, seed=[0, 1, 2]))
    alone = []
    for seed, (adapter, prompt) in enumerate(zip(NAMES, PROMPTS, strict=True)):
        module.base_model.disable_adapter_layers() if adapter == "__base__" else module.set_adapter(adapter)
        alone += fd.completions(LOOPS[loop](model, fd.init(model, [prompt], **options, seed=[seed])))
        module.base_model.enable_adapter_layers()
    assert fd.completions(together) == alone


@pytest.mark.parametrize("names", [["default"], ["default", "missing"], "default", [0, 1]])
def test_names_that_do_not_fit_are_refused(names):
    with pytest.raises(fd.DecodeError, match="adapter_names"):
        begin(fd.wrap(adapted()), [[3], [4]], adapter_names=names)


@pytest.mark.parametrize("names", [None, ["other", "default", "__base__"]])
def test_an_activated_adapter_acts_from_its_last_invocation_on(names):
    module = adapted(alora_invocation_tokens=INVOCATION)
    model, inputs = fd.wrap(module), {} if names is None else {"adapter_names": names}
    state = check(module, begin(model, [[3, *INVOCATION, 4], [5, 6, 20], [*INVOCATION, 7, 8, 9]], **inputs), names)
    for tokens in ([5, 21, 5], [20, 6, 6], [21, 7, 7]):  # the second row completes one, and the first has another
        state = check(module, fd.append(state, tokens), names)
    check(module, fd.rewind(state, [1, 3, 2]), names)
    for each in fd.forward_each(model, fd.rewind(state, 3), [[5, 20, 21], [21, 6, 7], [20, 21, 8]]):
        check(module, each, names)


def test_an_activated_adapter_keeps_its_cache_and_is_not_merged():
    module = adapted(alora_invocation_tokens=INVOCATION).float()
    ids, options = torch.tensor([[3, 4, *INVOCATION, 5]]), {"max_new_tokens": 4, "min_new_tokens": 4}
    model = fd.wrap(module)
    with tokens_run(module) as counts:
        ours = fd.generate(model, ids, **options)
    assert counts == [5, 1, 1, 1]
    assert torch.equal(ours, module.generate(input_ids=ids, **options))
    assert torch.equal(ours, fd.generate(fd.optimize(model), ids, **options))


def test_the_generation_config_that_is_set_on_a_peft_model_is_honoured():
    module = adapted()
    module.generation_config = type(module.generation_config)(max_new_tokens=3, eos_token_id=9, suppress_tokens=[9])
    assert fd.generate(module, [[3]]).shape == (1, 4)
    assert fd.wrap(module).special_tokens.eos.tolist() == [9]


def test_an_adapter_that_only_rows_name_is_watched_too():
    module = adapted()
    state = fd.append(check(module, begin(fd.wrap(module), PROMPTS, adapter_names=NAMES), NAMES), [5, 5, 5])
    module.get_decoder().layers[0].self_attn.v_proj.set_scale("other", 3.0)
    with pytest.raises(fd.DecodeError, match="scaled"):
        fd.forward(fd.wrap(module), state)


@pytest.mark.usefixtures("no_compiler")
def test_what_cannot_serve_names_refuses_them():
    module, dora = adapted(), adapted(use_dora=True)
    with pytest.raises(fd.DecodeError, match="`adapter_names`"):
        fd.forward(fd.optimize(fd.wrap(module)), begin(fd.wrap(module), PROMPTS, adapter_names=NAMES))
    with pytest.raises(fd.DecodeError, match="DoRA"):
        fd.generate(dora, PROMPTS, adapter_names=NAMES)


def test_a_token_is_scored_as_it_was_chosen_before_a_later_invocation():
    model = fd.wrap(adapted(alora_invocation_tokens=INVOCATION))
    state = begin(model, [[3], [*INVOCATION, 4], [5, 20]], record="logprobs")
    for tokens in zip([8, 20, 21, 3, 20, 21], [6, 7, 8, 9, 10, 11], [21, 4, 20, 21, 5, 6], strict=True):
        state = fd.append(fd.forward(model, state), list(tokens))
    assert_close(fd.token_logprobs(model, state), state.record.raw_logprobs)


def with_virtual_tokens(config, name="llama"):
    kind = "SEQ_2_SEQ_LM" if name == "t5" else "CAUSAL_LM"
    return sensitive(peft.get_peft_model(build(name).module, config(task_type=kind, num_virtual_tokens=3)))


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (partial(with_virtual_tokens, peft.PromptTuningConfig), {}),
        (partial(with_virtual_tokens, peft.PrefixTuningConfig), {}),
        (partial(with_virtual_tokens, peft.PromptTuningConfig, "t5"), {}),
        (adapted, {"adapter_names": NAMES, "num_beams": 2}),
        (adapted, {"adapter_names": NAMES, "eos_token_id": list(range(25))}),
        (partial(adapted, "t5"), {"adapter_names": NAMES, "num_beams": 2}),
        (partial(adapted, alora_invocation_tokens=[4, 5]), {}),
    ],
)
def test_adapters_come_through_the_hook_of_pefts_generate(make, options):
    module, ids = make(), torch.tensor([[3, 4, 5], [6, 7, 8], [4, 5, 9]])
    arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 4, "pad_token_id": 46}
    ours = module.generate(**arguments, **options, custom_generate=fd.custom_generate)
    assert torch.equal(ours, module.generate(**arguments, **options))


def test_prompt_learning_on_an_encoder_decoder_is_refused():
    with pytest.raises(fd.DecodeError, match="prompt learning"):
        fd.wrap(with_virtual_tokens(peft.PrefixTuningConfig, "t5"))
