"""`token_logprobs` and differentiable loops, against a plain teacher-forced pass."""

import peft
import pytest
import torch
from torch.func import functional_call, grad, vmap

import fdecode as fd
from tests.support.families import ALL, IMAGE, WIDTH, WITH_IMAGES, assert_close, build, family
from tests.support.loops import sampled
from tests.support.spies import calls_to

NAMES = ["gpt2", "llama", "t5"]


def rollout(tiny, model=None, **options):
    rows = tiny.rows([2, 5])
    state = fd.init(model or tiny.model, **tiny.batch(rows), max_new_tokens=[4, 2], seed=0, eos_token_id=[], **options)
    return rows, sampled(model or tiny.model, state)


def teacher_forced(tiny, params, row, new):
    ids = torch.tensor([row.prompt + new])
    inputs = (
        {"decoder_input_ids": ids, "input_ids": row.inputs["input_ids"][None]} if row.inputs else {"input_ids": ids}
    )
    logits = functional_call(tiny.module, params, (), inputs).logits[0, len(row.prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(new)), new].sum()


def assert_same_gradients(ours, expected):
    assert any(gradient.abs().max() > 1e-2 for gradient in expected.values())
    for name in expected:
        assert_close(ours[name], expected[name])


@pytest.mark.parametrize("name", ALL)
def test_the_values_are_the_oracles_under_another_model_in_one_pass(name):
    (rows, state), other = rollout(family(name)), family(name, 1)
    with calls_to(other.module) as calls:
        logprobs = fd.token_logprobs(other.model, state, temperature=2.0)
    # A generated token that happens to be the image placeholder cannot run in one call with the image.
    assert len(calls) == (2 if name in WITH_IMAGES and IMAGE in state.new_ids else 1)
    assert logprobs.requires_grad
    for ours, row, new in zip(logprobs, rows, fd.completions(state), strict=True):
        expected = [(other.oracle(row, new[:at]) / 2).log_softmax(0)[token] for at, token in enumerate(new)]
        assert_close(ours, torch.tensor(expected + [0] * (4 - len(new))))


@pytest.mark.parametrize("name", [*NAMES, "bart", "mistral"])
def test_gradients_and_per_sample_gradients(name):
    tiny = family(name)
    (rows, state), params = rollout(tiny), dict(tiny.module.named_parameters())

    def loss(params, weights):
        return (weights * fd.token_logprobs(fd.wrap(tiny.module, params=params), state).sum(1)).sum()

    def own_loss(params, row):
        return fd.token_logprobs(fd.wrap(tiny.module, params=params), fd.select_rows(state, row[None])).sum()

    by_weight = vmap(grad(loss), in_dims=(None, 0))(params, torch.eye(2).double())
    by_row = vmap(grad(own_loss), in_dims=(None, 0))(params, torch.arange(2))
    for index, (row, new) in enumerate(zip(rows, fd.completions(state), strict=True)):
        expected = grad(teacher_forced, argnums=1)(tiny, params, row, new)
        assert_same_gradients(grad(loss)(params, torch.eye(2).double()[index]), expected)
        for per_sample in (by_weight, by_row):
            assert_same_gradients({key: value[index] for key, value in per_sample.items()}, expected)


@pytest.mark.parametrize("name", [*NAMES, "mistral", "mamba"])
def test_gradients_flow_through_a_cached_loop_of_a_differentiable_model(name):
    tiny = build(name)
    rows, state = rollout(tiny, fd.wrap(tiny.module, differentiable=True), record="logprobs")
    state.record.raw_logprobs[0].sum().backward()
    params = dict(tiny.module.named_parameters())
    expected = torch.autograd.grad(teacher_forced(tiny, params, rows[0], fd.completions(state)[0]), [*params.values()])
    assert_same_gradients({key: value.grad for key, value in params.items()}, dict(zip(params, expected, strict=True)))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("cached", [False, True])
def test_gradients_of_a_soft_prompt_pass_gradcheck(name, cached):
    model = fd.wrap(family(name).module, differentiable=cached)

    def score(embeds):
        state = fd.init(
            model, inputs_embeds=embeds, attention_mask=[[0, 1], [1, 1]], max_new_tokens=3, record="logprobs"
        )
        if not cached:
            return fd.token_logprobs(model, fd.append(state, [[3, 4], [5, 6]]))
        return fd.append(fd.forward(model, fd.append(fd.forward(model, state), [3, 5])), [4, 6]).record.raw_logprobs

    embeds = torch.randn(2, 2, WIDTH, dtype=torch.float64, requires_grad=True)
    # Llama and T5 normalise in float32, so their differences need a wider step.
    tolerances = {} if name == "gpt2" else {"eps": 1e-3, "atol": 5e-3, "rtol": 2e-2}
    assert torch.autograd.gradcheck(score, embeds, fast_mode=True, **tolerances)
    assert_close(grad(lambda embeds: score(embeds).sum())(embeds), torch.autograd.grad(score(embeds).sum(), embeds)[0])


def test_a_differentiable_model_takes_a_long_prompt_before_another():
    tiny = family("llama")
    model, rows = fd.wrap(tiny.module, differentiable=True), tiny.rows([520, 5])
    logits = fd.forward(model, fd.init(model, **tiny.batch(rows), max_new_tokens=1)).logits
    assert logits.requires_grad
    assert_close(logits, torch.stack([tiny.oracle(row) for row in rows]))


def test_a_gradient_is_never_silently_zero():
    module, embeds = family("gpt2").module, torch.randn(1, 2, WIDTH).double()

    def logit(model, embeds):
        return fd.forward(model, fd.init(model, inputs_embeds=embeds, max_new_tokens=1)).logits[0, 0]

    def logprob(model, embeds):
        return fd.token_logprobs(model, fd.append(fd.init(model, inputs_embeds=embeds, max_new_tokens=1), [3])).sum()

    with pytest.raises(fd.DecodeError, match="differentiable=True"):
        grad(logit, argnums=1)(fd.wrap(module), embeds)
    for function in (logit, logprob):
        with pytest.raises(fd.DecodeError, match="optimized"):
            grad(function, argnums=1)(fd.optimize(fd.wrap(module)), embeds)


def test_decoding_under_autocast_costs_a_later_pass_no_gradient():
    module = build("llama").module.float()
    with torch.autocast("cpu"):
        ids = fd.generate(module, [[3, 4]], max_new_tokens=2)
        loss = module(ids, labels=ids).loss
    loss.backward()
    assert all(parameter.grad is not None for parameter in module.parameters())


def test_the_backward_pass_uses_the_adapter_that_scored():
    config = peft.LoraConfig(target_modules=["lm_head", "v_proj"], init_lora_weights=False)
    module = peft.get_peft_model(build("llama").module, config).eval()
    module.add_adapter("other", config)
    module.set_adapter("default")
    model, weight = fd.wrap(module), module.get_input_embeddings().weight.requires_grad_()
    state = fd.append(fd.init(model, [[3, 4]], max_new_tokens=2), [[5, 6]])
    expected, later = (fd.token_logprobs(model, state).sum() for _ in range(2))
    expected = torch.autograd.grad(expected, weight)[0]
    module.set_adapter("other")
    assert_close(torch.autograd.grad(later, weight)[0], expected)


def test_eager_attention_has_second_derivatives_and_forward_mode():
    module = build("gpt2").module
    module.set_attn_implementation("eager")
    model = fd.wrap(module, differentiable=True)

    def score(embeds):
        return fd.token_logprobs(model, fd.append(fd.init(model, inputs_embeds=embeds, max_new_tokens=2), [[3, 4]]))

    embeds = torch.randn(1, 2, WIDTH, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(score, embeds, fast_mode=True)
    assert torch.autograd.gradcheck(score, embeds, fast_mode=True, check_forward_ad=True)
