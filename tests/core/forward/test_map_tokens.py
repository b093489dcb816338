"""`map_tokens`, against plain passes with all the logits."""

from functools import partial
from typing import NamedTuple

import peft
import pytest
import torch

import fdecode as fd
from tests.support import families, spies, toys
from tests.support.adapters import adapted
from tests.support.families import LLAMA, VOCAB, WIDTH, assert_close, build, causal, family

NEW = [[5, 6, 7], [8], []]


def rollouts(tiny, model=None, **inputs):
    state = fd.init(model or tiny.model, **tiny.batch(rows := tiny.rows([4, 1, 3])), **inputs, max_new_tokens=3)
    tokens, mask = families.pad(NEW, "right")
    return rows, fd.append(state, tokens, mask=mask.bool())


def everything(tokens):
    return tokens.logits, tokens.hidden, tokens.ids, tokens.row, tokens.position


@pytest.mark.parametrize(
    "name", [*families.TRANSFORMERS, *families.TODAYS[:-1], "optimized llama", "optimized qwen3_5", "optimized t5"]
)
@pytest.mark.rotates(6, name=["llama", "optimized llama", "t5", "qwen3_5"])
def test_each_token_gets_the_logits_that_it_was_chosen_from_and_what_the_output_layer_read(name):
    tiny, read = build(name), []
    rows, state = rollouts(tiny)
    logits, hidden, ids, row, position = fd.map_tokens(everything, state, tiny.model)
    tiny.module.get_output_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0][0, -1]))
    for index, new in enumerate(NEW):
        for at in range(len(new)):
            assert_close(logits[index, at], tiny.oracle(rows[index], new[:at]))
            assert_close(hidden[index, at], read[-1])
    assert not logits[~state.new_mask].any() and not hidden[~state.new_mask].any()
    assert (ids.tolist(), row[:, 0].tolist()) == ([[5, 6, 7], [8, 0, 0], [0, 0, 0]], [0, 1, 0])
    assert position.tolist() == [[0, 1, 2], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("way", ["a hook", "a hook on the output layer", "adapters by row", "a scaled head"])
def test_hidden_states_are_there_if_the_output_layer_cannot_run_apart(way):
    tiny = build("llama", builder=causal("granite", **LLAMA, logits_scaling=4.0) if way == "a scaled head" else None)
    module, inputs = tiny.module, {}
    if way == "adapters by row":
        module, inputs = adapted(), {"adapter_names": ["default", "other", "__base__"]}
    elif way != "a scaled head":
        spies.hooked_on(module if way == "a hook" else module.lm_head)
    model = fd.wrap(module, tokenwise_hooks=way != "a hook")
    logits, hidden, *_ = fd.map_tokens(everything, rollouts(tiny, model, **inputs)[1], model)
    assert logits.any()
    assert_close(module.get_output_embeddings()(hidden), logits * (4 if way == "a scaled head" else 1))


class Terms(NamedTuple):
    entropy: torch.Tensor
    more: dict


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("name", ["llama", "qwen3_5", "bloom"])
def test_entropy_a_value_head_and_a_teacher_have_the_gradients_of_plain_passes(name, checkpoints):
    student, teacher, critic = build(name).module, build("gpt2").module, torch.nn.Linear(WIDTH, 1).double()
    if checkpoints:
        student.train().gradient_checkpointing_enable()
    ids = torch.randint(3, VOCAB, (6, 70))
    ids[:, :20] = ids[0, :20]

    def terms(logits, hidden, theirs):
        divergence = (logits.softmax(-1) * (logits.log_softmax(-1) - theirs.log_softmax(-1))).sum(-1)
        return Terms(fd.entropy(logits), {"value": critic(hidden), "divergence": divergence})

    def gradients(found):
        loss = sum(each.square().mean() for each in (found.entropy, *found.more.values()))
        return loss, torch.autograd.grad(loss, [*student.parameters(), *teacher.parameters(), critic.weight])

    models = fd.wrap(student), fd.wrap(teacher)
    state = fd.append(fd.init(models[0], ids[:, :20], max_new_tokens=50, eos_token_id=[]), ids[:, 20:])
    ours = fd.map_tokens(lambda own, other: terms(own.logits, own.hidden, other.logits), state, *models)
    assert ours.more["value"].shape == (6, 50, 1)
    ours, plain = gradients(ours), student(ids, output_hidden_states=True, use_cache=False)
    given = (each[:, 19:-1].flatten(0, 1) for each in (plain.logits, plain.hidden_states[-1], teacher(ids).logits))
    torch.testing.assert_close(ours, gradients(terms(*given)), atol=1e-3, rtol=1e-3)


def test_only_a_slice_of_logits_is_held_in_the_backward_pass_too():
    tiny = build("wide", builder=causal("llama", **LLAMA | {"vocab_size": 8192}))
    state = fd.init(tiny.model, [[3]] * 32, max_new_tokens=100, eos_token_id=[])
    state = fd.append(state, torch.randint(8192, (32, 100)))
    with spies.Memory(peaks=True) as memory:
        fd.map_tokens(lambda own: (fd.entropy(own.logits), own.logits[:, 0]), state, tiny.model)[0].sum().backward()
    assert memory.peak_bytes < 0.5 * 3200 * 8192 * 8


@pytest.mark.parametrize("way", ["plain", "a soft cap", "LoRA with checkpointing under autocast"])
def test_a_tree_of_prefixes_takes_memory_in_proportion_to_its_tokens(way):
    settings = LLAMA | {"max_position_embeddings": 8192, "num_hidden_layers": 1}
    module = build("long", builder=causal("gemma2" if way == "a soft cap" else "llama", **settings)).module.float()
    if "LoRA" in way:
        module = peft.get_peft_model(module, peft.LoraConfig(target_modules=["q_proj", "v_proj"])).train()
        module.gradient_checkpointing_enable()
    model = fd.wrap(module)

    def peak(prompt, samples):
        state = fd.init(model, torch.randint(3, VOCAB, (1, prompt)), max_new_tokens=64, eos_token_id=[])
        state = fd.append(fd.select_rows(state, [0] * samples), torch.randint(3, VOCAB, (samples, 64)))
        with spies.Memory(peaks=True) as memory, torch.autocast("cpu", enabled="LoRA" in way):
            fd.token_logprobs(model, state).sum().backward()
        return memory.peak_bytes

    assert peak(4096, 16) < 5 * peak(1024, 4)


def test_a_combined_model_has_its_rules_logits_and_its_first_members_hidden_states():
    first, second = family("llama"), family("gpt2")
    state = rollouts(first)[1]
    alone = [fd.map_tokens(everything, state, each.model) for each in (first, second)]
    logits, hidden, *_ = fd.map_tokens(everything, state, fd.combine(torch.add, first.model, second.model))
    assert_close(logits, alone[0][0] + alone[1][0])
    assert_close(hidden, alone[0][1])


@pytest.mark.parametrize("name", ["llama", "t5", "optimized llama"])
def test_a_state_without_new_tokens_gives_empty_results_of_the_right_shapes(name):
    tiny = family(name)
    state = fd.init(tiny.model, **tiny.batch(tiny.rows([2, 3])), max_new_tokens=1)
    for rows in (state, *[fd.select_rows(state, [])] * (name != "t5")):
        logits, hidden, ids, *_ = fd.map_tokens(everything, rows, tiny.model)
        assert [each.shape[1:] for each in (logits, hidden, ids)] == [(0, VOCAB), (0, WIDTH), (0,)]
        assert len(ids) == rows.batch_size


def test_it_works_under_vmap():
    model = toys.counter()

    def mapped(tokens):
        state = fd.append(
            fd.init(model, [[0]], max_new_tokens=2, record="support", seed=0), tokens[None], logits=scores
        )
        return fd.map_tokens(lambda own: own.logits.logsumexp(-1), state, model)

    scores, tokens = (
        torch.zeros(1, 2, 10).index_fill(2, torch.tensor([1, 7]), -torch.inf),
        torch.tensor([[2, 3], [6, 5]]),
    )
    assert_close(torch.vmap(mapped)(tokens), torch.stack([mapped(each) for each in tokens]))


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda tokens: tokens.logits.sum(), "an entry for each token"),
        (lambda tokens: None, "got None"),
        (lambda tokens: {"ids": tokens.ids, "count": 3}, "got a int"),
        (lambda tokens: tokens.ids.expand(len(tokens.ids), -1), "same shape"),
        (lambda first, second: first.ids, "one argument for each model"),
        (lambda tokens: tokens.hidden, "no `.hidden`"),
        (None, "a function, a state and"),
    ],
)
def test_a_function_that_does_not_fit_is_refused(fn, cause):
    model = toys.counter()
    state = fd.append(fd.init(model, [[0]], max_new_tokens=130), torch.ones(1, 130).long())
    with pytest.raises(fd.DecodeError, match=cause):
        fd.map_tokens(fn, state, model)


def test_a_function_that_has_changed_before_the_backward_pass_is_refused():
    tiny = build("llama")
    state, loss = rollouts(tiny)[1], 0
    for advantage in torch.tensor([1.0, -1.0]):
        loss += fd.map_tokens(lambda own: own.logits[:, 0] * advantage, state, tiny.model).sum()  # noqa: B023
    with pytest.raises(fd.DecodeError, match="partial"):
        loss.backward()
    dropped = fd.map_tokens(lambda own: torch.nn.functional.dropout(own.hidden), state, tiny.model)
    assert torch.autograd.grad(dropped.sum(), tiny.module.model.norm.weight)[0].any()


def test_it_compiles_as_one_graph():
    tiny = family("llama")
    scored, state = partial(fd.token_logprobs, tiny.model), rollouts(tiny)[1]
    assert_close(torch.compile(scored, fullgraph=True, backend="eager")(state), scored(state))
