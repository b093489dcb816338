"""Nothing that was computed before a change to the model is used after it."""

import copy
import io
import multiprocessing
import os
import pickle
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from tqdm import tqdm
from transformers.models.llama import modeling_llama

import fdecode as fd
from tests.support.adapters import adapted
from tests.support.families import LLAMA, WIDTH, Row, assert_close, build, causal, family

PROMPT = [3, 4, 5]


def prefilled(model):
    return fd.forward(model, fd.init(model, [PROMPT], max_new_tokens=5, eos_token_id=[]))


def mlp_of(module):
    return module.model.layers[0].mlp


def replace_forward(module, monkeypatch):
    own = mlp_of(module).forward
    mlp_of(module).forward = lambda hidden: 2 * own(hidden)


def patch_class(module, monkeypatch):
    kind = type(mlp_of(module))
    monkeypatch.setattr(kind, "forward", lambda layer, hidden, own=kind.forward: 2 * own(layer, hidden))


CHANGES = {
    "inv_freq": lambda module, _: module.model.rotary_emb.inv_freq.mul_(0.25),
    "rotary_emb.inv_freq": lambda module, _: setattr(module.model.rotary_emb, "inv_freq", torch.ones(4).double()),
    "scaling": lambda module, _: setattr(module.model.layers[0].self_attn, "scaling", 2.0),
    "num_hidden_layers": lambda module, _: setattr(module.config, "num_hidden_layers", 1),
    "mlp.forward": replace_forward,
    "forward": patch_class,
    "apply_rotary_pos_emb": lambda _, patch: patch.setattr(
        modeling_llama, "apply_rotary_pos_emb", lambda *own: own[:2]
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_buffer_a_setting_or_code_that_changes_is_named_and_the_remedy_works(name, monkeypatch):
    tiny = build("llama")
    state = prefilled(tiny.model)
    CHANGES[name](tiny.module, monkeypatch)
    with pytest.raises(fd.DecodeError, match=rf"{name}` has changed.*fd.without_cache"):
        fd.greedy_step(tiny.model, state)
    again = fd.forward(tiny.model, fd.without_cache(state))
    assert_close(again.logits[0], tiny.oracle(Row(PROMPT)))
    assert (again.logits - state.logits).abs().max() > 1e-2


def test_settings_that_bear_on_no_logit_may_change():
    tiny = build("llama")
    state = prefilled(tiny.model)
    tiny.module.config.use_cache, tiny.module.config.pad_token_id = False, 7
    tiny.module.generation_config.max_new_tokens = 3
    tiny.module.train()  # it has no dropout
    assert_close(fd.forward(tiny.model, fd.append(state, [6])).logits[0], tiny.oracle(Row(PROMPT), [6]))


@pytest.mark.parametrize("optimized", [False, True])
def test_what_a_steering_hook_holds_is_part_of_the_model(optimized):
    module, steering = build("llama").module.float(), {"strength": 1.0}
    mlp_of(module).register_forward_hook(lambda layer, inputs, output: output + steering["strength"])
    model = fd.optimize(fd.wrap(module), compile=False) if optimized else fd.wrap(module)
    state = prefilled(model)
    steering["strength"] = 2.0
    with pytest.raises(fd.DecodeError, match="strength` has changed"):
        fd.greedy_step(model, fd.append(state, [6]))


@dataclass(slots=True)
class Slotted:
    strength: float = 1.0


def steering():
    class Steering:
        in_class = 1.0

        def __init__(self):
            self.slotted, self.array, self.neurons, self.long = Slotted(), np.ones(2), {1}, [0] * 300
            self.vector, self.calls = torch.ones(WIDTH), 0

        def __call__(self, layer, inputs, output):
            self.vector, self.calls = self.vector.to(output), self.calls + 1
            return output + self.vector * self.strength()

        def strength(self):
            return self.in_class * self.slotted.strength * self.array[0] * len(self.neurons) + self.long[7]

    return Steering()


EDITS = {
    "in_class": lambda hook: setattr(type(hook), "in_class", 2.0),
    "slotted.strength": lambda hook: setattr(hook.slotted, "strength", 2.0),
    "array": lambda hook: hook.array.fill(2),
    "neurons": lambda hook: hook.neurons.add(2),
    "long": lambda hook: hook.long.__setitem__(7, 1),
    "vector": lambda hook: setattr(hook, "vector", 2 * hook.vector),  # which its first call has replaced too
}


@pytest.mark.parametrize("name", EDITS)
def test_a_value_is_found_wherever_a_hook_keeps_it(name):
    tiny = build("llama")
    mlp_of(tiny.module).register_forward_hook(hook := steering())
    state = prefilled(tiny.model)
    hook.calls = 0
    fd.forward(tiny.model, state)
    EDITS[name](hook)
    with pytest.raises(fd.DecodeError, match=f"{name}` has changed"):
        fd.forward(tiny.model, state)


class Bookkeeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.step, self.device, self.noise_scale = nn.Embedding(10, 10), 0, "cpu", 2.0

    @torch.no_grad()
    def forward(self, ids, positions, mask, cache):
        return self.table(ids) * self.noise_scale + (self.shift if hasattr(self, "shift") else 0), ids[:, -1:]


def test_of_a_users_module_only_what_its_forward_reads_counts(tmp_path):
    model = fd.Model(module := Bookkeeping(), vocab_size=10)
    fd.save_state(model, state := prefilled(model), tmp_path / "state")
    module.step, module.device, module.history = 1, "cuda", []
    assert fd.forward(model, state) is state and fd.load_state(model, tmp_path / "state").ids.tolist() == [PROMPT]
    for name in ("noise_scale", "shift"):
        state = prefilled(model)
        setattr(module, name, 3.0)
        with pytest.raises(fd.DecodeError, match="has changed"):
            fd.forward(model, state)


def test_a_function_around_a_module_follows_its_adapters_and_its_mode():
    module = adapted(lora_dropout=0.5)
    state = prefilled(model := fd.wrap(lambda ids: module(ids).logits))
    with module.disable_adapter():
        assert_close(fd.forward(model, state).logits, module(torch.tensor([PROMPT])).logits[:, -1])
    module.train()
    with pytest.raises(fd.DecodeError, match="train mode"):
        fd.forward(model, state)


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.scale, self.shift, self.served = nn.Embedding(10, 10), 1.0, 0.0, 0

    def forward(self, ids):
        return self.table(ids)

    def step(self, ids, positions, mask, cache):
        self.last = logits = self(ids)
        return logits * getattr(self, "scale", 1), ids[:, -1:]


@pytest.mark.parametrize("name", ["scale", "shift"])
def test_what_only_a_method_or_a_hook_reads_of_a_layer_counts(name):
    (module := Stepper()).register_forward_hook(lambda layer, inputs, output: output + layer.shift)
    state = prefilled(model := fd.Model(module.step, vocab_size=10))
    module.served, module.last = 1, None
    assert fd.forward(model, state) is state
    setattr(module, name, 2.0)
    with pytest.raises(fd.DecodeError, match=f"{name}` has changed"):
        fd.forward(model, state)


@pytest.mark.filterwarnings("ignore")
def test_a_function_may_hold_what_cannot_be_watched_and_its_modules_layers_count():
    module, bar = nn.Sequential(nn.Embedding(10, 10)), tqdm(file=io.StringIO())
    others = torch.jit.script(nn.Linear(2, 2)), nn.LazyLinear(2)

    def fn(ids, positions, mask, cache):
        bar.set_postfix(others=len(others))
        return module(ids), ids[:, -1:]

    state = prefilled(model := fd.Model(fn, vocab_size=10))
    bar.update(5)
    assert fd.forward(model, state) is state
    module[0] = nn.Embedding(10, 10)
    with pytest.raises(fd.DecodeError, match="module` has changed"):
        fd.forward(model, state)


def collectors(seen):
    counts = {"calls": 0}

    def keep(output):
        seen.append(output)

    def counting(layer, inputs, output):
        counts["calls"] += 1
        keep(output)
        return output

    return counting, lambda layer, inputs, output: seen.append(output)


@pytest.mark.parametrize("which", [0, 1])
def test_a_hook_that_collects_is_shown_only_the_steps(which):
    tiny, seen = build("llama"), []
    state = prefilled(tiny.model)
    for token in (6, 7, 8):
        with mlp_of(tiny.module).register_forward_hook(collectors(seen)[which]):
            state = fd.forward(tiny.model, fd.append(state, [token]))
    assert [output.shape[1] for output in seen] == [1, 1, 1]
    assert_close(state.logits[0], tiny.oracle(Row(PROMPT), [6, 7, 8]))


def test_a_hook_that_is_switched_on_for_prompts_is_found():
    tiny, is_on = build("llama"), False
    mlp_of(tiny.module).register_forward_hook(lambda *call: call[2] + 1 if is_on and call[2].shape[1] > 1 else None)
    state, is_on = fd.append(prefilled(tiny.model), [6]), True
    with pytest.raises(fd.DecodeError, match="is_on` has changed"):
        fd.forward(tiny.model, state)


def steer_by_helper(layer, inputs, output):
    steer_by_slice(layer, inputs, output)


def steer_by_slice(layer, inputs, output):
    output[:, 1:] += 1


def steer_by_keyword(layer, inputs, output):
    torch.neg(output[:, 1:], out=output[:, 1:])


@pytest.mark.parametrize(
    "hook",
    [
        lambda layer, inputs, output: output + 1 if output.shape[1] > 1 else None,
        steer_by_slice,
        steer_by_keyword,
        steer_by_helper,
    ],
)
def test_a_new_hook_that_steers_only_a_prompt_is_found(hook):
    tiny = build("llama")
    state = fd.append(prefilled(tiny.model), [6])
    mlp_of(tiny.module).register_forward_hook(hook)
    with pytest.raises(fd.DecodeError, match="a hook that changes activations"):
        fd.forward(tiny.model, state)


def test_a_bare_function_is_known_by_what_it_holds():
    table = torch.eye(10)
    model = fd.Model(lambda ids, positions, mask, cache: (table[ids], ids[:, -1:]), vocab_size=10)
    state = prefilled(model)
    table.mul_(-1)
    with pytest.raises(fd.DecodeError, match="table` has changed"):
        fd.greedy_step(model, state)


@pytest.mark.parametrize("name", ["plain", "llama", "t5"])
def test_logits_do_not_outlive_their_weights(name):
    tiny, other = build(name), family(name, 1)
    (row,) = tiny.rows([3])
    state = fd.without_cache(fd.forward(tiny.model, fd.init(tiny.model, **tiny.batch([row]), max_new_tokens=2)))
    tiny.module.load_state_dict(other.module.state_dict())
    assert_close(fd.forward(tiny.model, state).logits[0], other.oracle(row))
    assert_close(fd.forward_each(tiny.model, state, [[6]])[0].logits[0], other.oracle(row))
    assert_close(fd.forward_all(tiny.model, [state])[0].logits[0], other.oracle(row))
    assert_close(fd.score(tiny.model, state, [[6]])[0, 0], other.oracle(row).log_softmax(-1)[6])


def test_logits_that_the_user_gave_are_kept_whatever_changes():
    tiny, own = build("plain"), torch.arange(48.0)[None]
    state = fd.with_logits(prefilled(tiny.model), own)
    tiny.module.load_state_dict(family("plain", 1).module.state_dict())
    assert torch.equal(fd.forward(tiny.model, state).logits, own)


def test_the_remedy_runs_an_encoder_again_after_an_edit_that_nothing_notices():
    config = hf.T5Config(**family("t5").module.config.to_dict() | {"d_ff": 512})  # of which a spot check reads little
    tiny = build("t5", builder=partial(hf.T5ForConditionalGeneration, config))
    (row,) = tiny.rows([3])
    state = fd.forward(tiny.model, fd.init(tiny.model, **tiny.batch([row]), max_new_tokens=2))
    tiny.module.encoder.block[0].layer[1].DenseReluDense.wi.weight.data[5, 2] += 50
    assert fd.forward(tiny.model, state) is state
    again = fd.forward(tiny.model, fd.with_logits(fd.without_cache(state), None))
    assert_close(again.logits[0], tiny.oracle(row))
    assert (again.logits - state.logits).abs().max() > 1e-2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pickled_cache_is_not_taken_by_other_weights_in_another_process(tmp_path):
    def in_a_child(seed):
        torch.set_num_threads(1)  # OpenMP's threads are not copied
        tiny = build("own_cache", seed)
        if seed == 0:
            (tmp_path / "state").write_bytes(pickle.dumps(fd.append(prefilled(tiny.model), [6])))
        state = pickle.loads((tmp_path / "state").read_bytes())
        assert_close(fd.forward(tiny.model, state).logits[0], tiny.oracle(Row(PROMPT), [6]))

    for seed in (0, 1):
        (child := multiprocessing.get_context("fork").Process(target=in_a_child, args=(seed,))).start()
        child.join()
        assert child.exitcode == 0


@pytest.mark.parametrize("name", ["t5", "jamba", "own_cache"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda state: pickle.loads(pickle.dumps(state))])
def test_a_copy_of_one_row_takes_nothing_of_the_others(name, duplicate):
    tiny = family(name)
    rows = tiny.rows([9] * 32)
    whole, alone = (
        fd.forward(tiny.model, fd.init(tiny.model, **tiny.batch(each), max_new_tokens=2)) for each in (rows, rows[5:6])
    )
    selected = fd.select_rows(whole, [5])
    assert len(pickle.dumps(selected)) < 1.2 * len(pickle.dumps(alone))
    with fd.extend.count_calls() as counts:
        state = fd.forward(tiny.model, fd.append(duplicate(selected), [6]))
    assert counts.tokens == 1
    assert_close(state.logits[0], tiny.oracle(rows[5], [6]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}, "rope_theta` was 10000.0, and is now 50.0"),
        ({"sliding_window": 2}, "sliding_window` was None, and is now 2"),
    ],
)
def test_a_saved_state_is_refused_under_another_config(change, cause, tmp_path):
    def mistral(**changes):
        return build("mistral", builder=causal("mistral", **LLAMA, **{"sliding_window": None} | changes)).model

    fd.save_state(model := mistral(), prefilled(model), tmp_path / "state")
    assert fd.load_state(mistral(attention_dropout=0.5), tmp_path / "state").ids.tolist() == [PROMPT]
    with pytest.raises(fd.DecodeError, match=cause):
        fd.load_state(mistral(**change), tmp_path / "state")


def test_train_mode_with_dropout_is_refused_for_decoding_and_not_for_training():
    module = nn.Sequential(nn.Embedding(10, WIDTH), nn.Dropout(0.5), nn.Linear(WIDTH, 10)).eval()
    state = fd.init(model := fd.wrap(module), [PROMPT], max_new_tokens=1)
    module.train()
    with pytest.raises(fd.DecodeError, match=r"train mode.*`1`.*\.eval\(\)"):
        fd.forward(model, state)
    assert fd.token_logprobs(model, fd.append(state, [6])).requires_grad
