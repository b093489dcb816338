"""`record="experts"`, and the replay of those in a training pass."""

from functools import partial

import peft
import pytest
import torch
import transformers as hf

import fdecode as fd
from tests.support import families, spies
from tests.support.families import LLAMA, assert_close, build, causal
from tests.support.loops import LOOPS, run_together
from tests.tuning.support import MIXTURES, in_float32, with_fast_step

PROMPTS = [[3, 4, 5, 6, 3, 4], [7], [3, 4, 5, 8]]
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
GROUPS |= {"topk_method": "group_limited_greedy", "experts_implementation": "eager", "num_key_value_heads": 2}
BUILDERS = MIXTURES | {"qwen3_5_moe": None, "mixtral": None}


def mixture(name="qwen3_moe"):
    return build(name, builder=BUILDERS[name])


def start(model, prompts=PROMPTS, budget=4, record=("experts", "logprobs")):
    return fd.init(model, prompts, max_new_tokens=budget, seed=0, eos_token_id=[], record=record)


def experts_of(module):
    return [layer for layer in module.modules() if type(layer).__name__.endswith("Experts")]


def routers_of(module):
    return [
        each
        for name, each in module.named_parameters()
        if name.endswith(("gate.weight", "router.weight", "router.proj.weight")) and len(each) > 1
    ]


@torch.no_grad()
def used_by_a_plain_pass(module, ids):
    seen = []
    hooks = [each.register_forward_pre_hook(lambda _, given: seen.append(given[1])) for each in experts_of(module)]
    module(torch.tensor([ids]), use_cache=False)
    [hook.remove() for hook in hooks]
    return torch.stack(seen, 1).sort().values


def assert_recorded(module, state):
    """Tokens have the experts of a plain pass. Those of a prompt may skip last layers, which only their logits read."""
    for ids, mask, new, recorded in zip(state.ids, state.mask, state.new_length, state.record.experts, strict=True):
        expected = used_by_a_plain_pass(module, ids[mask].tolist())[:-1]
        ours, is_skipped = recorded[: len(expected)].sort().values, recorded[: len(expected)] == -1
        assert torch.equal(ours, expected.masked_fill(is_skipped, -1))
        assert not is_skipped[len(expected) - new :].any() and (recorded[len(expected) + 1 :] == -1).all()
        assert expected.shape[1] == 1 or not is_skipped[:, 0].any()


@torch.no_grad()
def shake(module):
    for weight in routers_of(module):
        weight.copy_(torch.randn_like(weight))


@pytest.mark.parametrize("how", ["packed", "padded", "in chunks", "padded in chunks"])
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.rotates(6, name=["qwen3_moe"])
def test_each_tokens_experts_are_recorded_the_prompts_too(name, how):
    tiny = mixture(name)
    if "padded" in how:
        spies.hooked_on(tiny.module)
    state = start(tiny.model, budget=[4, 2, 3])
    assert fd.explain(tiny.model, state).packed == ("padded" not in how)
    state = fd.forward(tiny.model, state, chunk=3 if "chunks" in how else None)
    assert_recorded(tiny.module, fd.run(partial(fd.sample_step, tiny.model), state))


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.rotates(1, name=["qwen3_moe"])
def test_the_fast_step_records_them(name):
    tiny = in_float32(name, MIXTURES[name])
    model = with_fast_step(tiny.model)
    assert fd.explain(model, start(model, record=["experts", "support"])).fast
    with spies.layers_called() as called:
        state = fd.run(partial(fd.sample_step, model), start(model))
    assert not called
    again = fd.forward(model, fd.with_budget(fd.without_cache(state), 1))
    for each in (state, again):
        assert_recorded(tiny.module, each)
    with spies.layers_called() as called:
        assert_close(fd.token_logprobs(model, state), state.record.raw_logprobs)
    assert not called
    shake(tiny.module)
    assert_close(*(fd.token_logprobs(each, state) for each in (fd.refresh(model, tiny.model), tiny.model)))


@pytest.mark.parametrize("way", ["plain", "checkpointing", "padded", "autocast"])
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.rotates(6, name=["qwen3_moe", "gemma4 with experts"])
def test_a_training_pass_uses_them_whatever_the_routers_now_prefer(name, way):
    tiny, seen = in_float32(name, BUILDERS[name]), []
    model, module = fd.wrap(tiny.module, tokenwise_hooks=way != "padded"), tiny.module
    state = fd.run(partial(fd.sample_step, model), start(model, PROMPTS[:1]))
    shake(module)
    last = slice(-5, -1) if way == "padded" else slice(-4, None)  # the tokens whose logits count
    for each in experts_of(module):
        each.register_forward_pre_hook(lambda _, given: seen.append(given[1][last].sort().values))
    if way == "checkpointing":
        module.train().gradient_checkpointing_enable()
    with torch.autocast("cpu", enabled=way == "autocast"):
        logprobs = fd.token_logprobs(model, state)
    logprobs.sum().backward()
    recorded = state.record.experts[0, 5:9].sort().values.unbind(1)
    expected = [*recorded, *recorded[::-1]] if way == "checkpointing" else recorded
    assert len(seen) == len(expected) and all(map(torch.equal, seen, expected))
    assert all(weight.grad.any() for weight in routers_of(module))
    seen.clear()
    fd.token_logprobs(model, state, replay=False)
    assert not all(map(torch.equal, seen, recorded))


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v2"])
def test_they_are_weighted_by_the_router_as_it_is_now_with_its_gradients(name):
    grouped = causal(name, **families.SMALL, **families.LATENT, **GROUPS) if name == "deepseek_v2" else None
    tiny = build(name, builder=grouped or MIXTURES[name])
    state = fd.run(partial(fd.sample_step, tiny.model), start(tiny.model, PROMPTS[:1] * 2))
    shake(module := tiny.module)
    ours = fd.token_logprobs(tiny.model, state)
    for layer, block in enumerate(each.mlp for each in module.model.layers):
        chosen = state.record.experts[:, :9, layer].flatten(0, 1)

        def forced(_, given, chosen=chosen, block=block):
            weights = (given[0].float() @ block.gate.weight.float().T).softmax(-1).gather(1, chosen)
            return given[0], chosen, weights.to(given[0])

        block.experts.register_forward_pre_hook(forced)
    expected = module(state.ids[:, :-1]).logits[:, 5:].log_softmax(-1).gather(2, state.new_ids[..., None])[..., 0]
    assert_close(ours, expected)
    gradients = (torch.autograd.grad(each.sum(), routers_of(module)) for each in (ours, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_rows_share_a_prompt_only_if_they_used_the_same_experts_for_it():
    tiny = mixture()
    sampled = partial(fd.run, partial(fd.sample_step, tiny.model))
    old = fd.without_cache(sampled(fd.select_rows(start(tiny.model, PROMPTS[:1], budget=1), [0, 0])))
    shake(tiny.module)
    new = sampled(start(tiny.model, PROMPTS[:1], budget=1))
    with spies.tokens_run(tiny.module) as counts:
        together = fd.token_logprobs(tiny.model, fd.concat_rows([old, new]))
    assert counts == [12]
    assert_close(together, torch.cat([fd.token_logprobs(tiny.model, each) for each in (old, new)]))


@pytest.mark.parametrize("loop", LOOPS)
def test_every_search_keeps_them(loop):
    tiny = mixture()
    state = fd.init(tiny.model, PROMPTS, max_new_tokens=[6, 3, 5], seed=0, eos_token_id=[10, 11], record="experts")
    assert_recorded(tiny.module, LOOPS[loop](tiny.model, state))


def test_they_follow_forks_rewinds_joins_turns_and_donors():
    tiny = mixture()
    step = partial(fd.sample_step, tiny.model)
    root = step(step(step(start(tiny.model, budget=6))))
    forks = step(fd.rewind(fd.select_rows(root, [0, 0, 2]), [2, 0, 1]))
    turn = step(fd.next_turn(root, [[3, 4, 9, 9], [7, 7], [5]], whole=True, max_new_tokens=2))
    with spies.tokens_run(tiny.module) as counts:
        lent = step(fd.with_cache(start(tiny.model, [[9, 9], [3, 4, 5, 6, 9]]), root))
        step(fd.with_cache(start(tiny.model, [[3, 4, 5, 6, 9]]), step(start(tiny.model, record=()))))
    assert counts == [3, 8, 5]
    assert_recorded(tiny.module, step(fd.concat_rows([forks, turn, lent, start(tiny.model)])))


def test_an_image_that_rows_share_has_its_experts_in_each_of_them():
    def llava():
        text, vision = (
            hf.AutoConfig.for_model("mixtral", **LLAMA, num_local_experts=5),
            hf.CLIPVisionConfig(**families.VISION),
        )
        config = hf.LlavaConfig(text_config=text, vision_config=vision, image_token_id=families.IMAGE)
        return hf.LlavaForConditionalGeneration(config)

    (tiny := build("llava", builder=llava)).module.float()
    step, (first, second) = (
        partial(fd.greedy_step, tiny.model, process=fd.suppress_tokens([families.IMAGE])),
        tiny.rows([2, 3]),
    )

    def decoded(rows):
        return fd.run(
            step, fd.init(tiny.model, **tiny.batch(rows), max_new_tokens=2, eos_token_id=[], record="experts")
        )

    together, alone = decoded([first, second, first]), [decoded([each]) for each in (first, second, first)]
    assert torch.equal(together.record.experts[0, :7], alone[0].record.experts[0, :7])
    assert (together.record.experts[:, :7] >= 0).all()
    shake(tiny.module)
    assert_close(
        fd.token_logprobs(tiny.model, together), torch.cat([fd.token_logprobs(tiny.model, each) for each in alone])
    )


def test_tokens_that_took_the_place_of_others_and_never_ran_have_none():
    tiny = mixture()
    done = fd.run(partial(fd.sample_step, tiny.model), start(tiny.model))
    ahead = fd.forward_each(tiny.model, start(tiny.model), torch.full((3, 3), 5))[1]
    other = fd.extend.completion_of(fd.append(start(tiny.model), torch.full((3, 4), 9)))
    states = [fd.append(each, torch.full((3, 3), 9)) for each in (fd.rewind(done, 3), ahead)]
    states += [fd.append(fd.next_turn(done, [[3, 4], [7], [3]], whole=True, max_new_tokens=4), torch.full((3, 4), 9))]
    for state in (*states, fd.extend.with_completion(done, other)):
        assert_close(*(fd.token_logprobs(tiny.model, state, replay=each) for each in (True, False)))


def test_the_engine_records_them_for_requests_that_borrow_a_prefix():
    tiny = mixture()
    states = [start(tiny.model, [[*range(3, 23), 30 + n]], 2 + n, "experts" if n else ()) for n in range(4)]
    results, stats = run_together(tiny.model, states, max_rows=2, max_tokens=8)
    assert stats.tokens_reused >= 40
    for result in results[1:]:
        assert_recorded(tiny.module, result)


def test_a_model_with_other_experts_or_none_routes_by_itself():
    student, others = mixture(), [mixture("mixtral").model, build("llama").model]
    state = fd.run(partial(fd.sample_step, student.model), start(student.model))
    for model in (*others, fd.combine(torch.add, student.model, others[0])):
        assert_close(*(fd.token_logprobs(model, state, replay=each) for each in (True, False)))


def test_only_the_sampler_replays_them_and_a_copy_of_it_if_it_is_not_there():
    student, teacher, learner = mixture(), build("qwen3_moe", 1, MIXTURES["qwen3_moe"]).model, mixture()
    state = fd.run(partial(fd.sample_step, student.model), start(student.model))
    shake(student.module)
    learner.module.load_state_dict(student.module.state_dict())

    def logits(*models, **options):
        return fd.map_tokens(lambda *tokens: [each.logits for each in tokens], state, *models, **options)

    expected = [*logits(student.model), *logits(teacher, replay=False)]
    torch.testing.assert_close(logits(teacher, student.model)[::-1], expected)
    torch.testing.assert_close(logits(learner.model, teacher), expected)
    both = fd.combine(torch.add, student.model, teacher)
    state = fd.run(partial(fd.sample_step, both), start(both))
    assert_close(fd.token_logprobs(both, state), state.record.raw_logprobs)


def test_a_padded_call_that_also_records_hidden_states_piles_up_no_hooks():
    tiny = mixture()
    spies.hooked_on(tiny.module)
    state = fd.run(partial(fd.sample_step, tiny.model), start(tiny.model, record=["experts", "hidden_states"]))
    assert len(state.record.hidden_states) == 3 and len(tiny.module.model.layers[0]._forward_hooks) == 1


def test_lora_on_the_experts_is_recorded_and_replayed():
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    model = fd.wrap(module := families.sensitive(peft.get_peft_model(mixture().module, config)))
    state = fd.run(partial(fd.sample_step, model), start(model))
    assert_close(logprobs := fd.token_logprobs(model, state), state.record.raw_logprobs)
    logprobs.sum().backward()
    assert all(each.grad.any() for each in module.parameters() if each.requires_grad)


def test_a_router_that_can_skip_the_experts_is_not_forced_onto_their_stand_ins():
    sizes = {
        "num_layers": 1,
        "ffn_hidden_size": 8,
        "expert_ffn_hidden_size": 8,
        "head_dim": 4,
        "num_key_value_heads": 2,
    }
    choice = {"n_routed_experts": 4, "zero_expert_num": 4, "moe_topk": 1, "experts_implementation": "eager"}
    tiny = build("longcat", builder=causal("longcat_flash", **families.SMALL, **families.LATENT, **sizes, **choice))
    state = fd.run(partial(fd.sample_step, tiny.model), start(tiny.model))
    assert_close(fd.token_logprobs(tiny.model, state), state.record.raw_logprobs)


def test_what_cannot_be_recorded_or_replayed_is_refused():
    with pytest.raises(fd.DecodeError, match="Cannot record experts"):
        start(build("llama").model)
    experts = {"num_local_experts": 5, "experts_implementation": "eager"}
    tiny = build("phimoe", builder=causal("phimoe", **LLAMA, **experts))
    state = fd.run(partial(fd.sample_step, tiny.model), start(tiny.model))
    shake(tiny.module)
    with pytest.raises(fd.DecodeError, match="replay=False"):
        fd.token_logprobs(tiny.model, state)
    compiled = fd.wrap(torch.compile(mixture().module, backend="eager"))
    with pytest.raises(fd.DecodeError, match="uncompiled"):
        fd.forward(compiled, start(compiled))
