"""Nothing that was computed before a change to the model is used after it."""

import copy
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn

import fdecode as fd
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


def test_a_hook_may_collect_and_count():
    tiny, seen, counts = build("llama"), [], {"calls": 0}
    state = prefilled(tiny.model)

    def collect(layer, inputs, output):
        seen.append(output)
        counts["calls"] += 1

    mlp_of(tiny.module).register_forward_hook(collect)
    for token in (6, 7, 8):
        state = fd.forward(tiny.model, fd.append(state, [token]))
        seen.clear()
    assert counts["calls"] == 3
    assert_close(state.logits[0], tiny.oracle(Row(PROMPT), [6, 7, 8]))


def steer_by_slice(layer, inputs, output):
    output[:, 1:] += 1


def steer_by_keyword(layer, inputs, output):
    torch.neg(output[:, 1:], out=output[:, 1:])


@pytest.mark.parametrize(
    "hook",
    [lambda layer, inputs, output: output + 1 if output.shape[1] > 1 else None, steer_by_slice, steer_by_keyword],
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


def test_a_pickled_cache_is_not_taken_by_other_weights_in_another_process():
    program = """
import pickle, sys, torch, fdecode as fd
from tests.support.toys import Transformer
torch.manual_seed(int(sys.argv[1]))
model = fd.Model(Transformer(10), vocab_size=10, cache_length_axis=1)
fresh = fd.append(start := fd.init(model, [[3, 4]], max_new_tokens=3), [5])
if given := sys.stdin.buffer.read():
    torch.testing.assert_close(fd.forward(model, pickle.loads(given)).logits, fd.forward(model, fresh).logits)
else:
    pickle.dump(fd.append(fd.forward(model, start), [5]), sys.stdout.buffer)
"""
    run = partial(subprocess.check_output, cwd=Path(__file__).parents[3])
    pickled = run([sys.executable, "-c", program, "0"], input=b"")
    assert run([sys.executable, "-c", program, "1"], input=pickled) == b""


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


def test_a_saved_state_is_refused_under_another_config(tmp_path):
    def llama(theta):
        return build(
            "llama", builder=causal("llama", **LLAMA, rope_parameters={"rope_type": "default", "rope_theta": theta})
        ).model

    fd.save_state(model := llama(1e4), prefilled(model), tmp_path / "state")
    assert fd.load_state(llama(1e4), tmp_path / "state").ids.tolist() == [PROMPT]
    with pytest.raises(fd.DecodeError, match=r"rope_theta` was 10000.0, and is now 50.0"):
        fd.load_state(llama(50.0), tmp_path / "state")


def test_train_mode_with_dropout_is_refused_for_decoding_and_not_for_training():
    module = nn.Sequential(nn.Embedding(10, WIDTH), nn.Dropout(0.5), nn.Linear(WIDTH, 10)).eval()
    state = fd.init(model := fd.wrap(module), [PROMPT], max_new_tokens=1)
    module.train()
    with pytest.raises(fd.DecodeError, match=r"train mode.*`1`.*\.eval\(\)"):
        fd.forward(model, state)
    assert fd.token_logprobs(model, fd.append(state, [6])).requires_grad
