"""`optimize(live=True)` and `dtype=` on a CPU. `tests/device/graph_cases.py` has them on a GPU's stand-in."""

import copy
import pickle
import weakref
from functools import partial

import pytest
import torch

import fdecode as fd
from fdecode.api import live as following
from tests.support import real
from tests.support.adapters import adapted
from tests.support.families import assert_close
from tests.support.loops import run_together
from tests.tuning.support import assert_loops_agree, in_float32

PROMPTS = [[3, 4, 5, 6], [7, 8]]


def start(model, **options):
    return fd.init(model, PROMPTS, max_new_tokens=3, eos_token_id=[], seed=0, **options)


def logits_of(model, **options):
    return fd.forward(model, fd.append(fd.forward(model, start(model, **options)), [5, 6])).logits


def train(model, module):
    """One step on the model's own rollouts, with an optimizer that counts no update."""
    state = fd.run(partial(fd.sample_step, model), start(model))
    fd.token_logprobs(model, state).sum().backward()
    torch.optim.Adam([each for each in module.parameters() if each.grad is not None], lr=0.05, fused=True).step()
    return state


@pytest.fixture
def copies(monkeypatch):
    """A weak reference to each copy that a live model makes. It is an error if an earlier one is still held then."""
    made, make = [], following.laid_out

    def counted(*arguments):
        assert not any(each() for each in made)
        made.append(weakref.ref((result := make(*arguments))[0].parts.module))
        return result

    monkeypatch.setattr(following, "laid_out", counted)
    return made


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "mixtral", "jamba", "own_cache", "plain"])
@pytest.mark.rotates(1, name=["llama", "t5", "plain"])
def test_one_object_samples_and_is_trained(name):
    tiny = in_float32(name)
    live, before = fd.optimize(tiny.model, live=True), logits_of(tiny.model)
    old = train(live, tiny.module)
    assert_close(logits_of(live), logits_of(tiny.model))
    assert (logits_of(live) - before).abs().max() > 0.1
    assert_loops_agree(tiny, live)
    if old.cache is not None:
        with pytest.raises(fd.DecodeError, match="updated"):
            fd.forward(live, fd.rewind(old, 1))


def test_it_copies_once_for_each_change_and_never_holds_two_copies(copies):
    tiny = in_float32("llama")
    live = fd.optimize(tiny.model, live=True)
    assert fd.explain(live).fast and repr(live).startswith("Model(LlamaForCausalLM, live, packed, fast step")
    for count in (1, 2):
        tiny.module.train(), logits_of(live), tiny.module.eval()
        train(live, tiny.module)
        assert len(copies) == count
    assert fd.explain(live).fast and len(copies) == 3


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_new_state_sees_one_value_that_was_written_through_data(dtype):
    module = in_float32("llama").module
    module.resize_token_embeddings(4096, mean_resizing=False)  # too many to all be spot-checked
    live = fd.optimize(fd.wrap(module), live=True, dtype=dtype)
    before, version = logits_of(live), live.weights.version()
    module.lm_head.weight.data[1001, 3] += 5
    assert live.weights.version() == version
    assert (logits_of(live) != before).any(0).nonzero()[:, 0].tolist() == [1001]


def test_it_follows_adapters_and_scoring_under_another_copies_nothing(copies):
    module = adapted().float().eval()
    model = fd.wrap(module)
    live = fd.optimize(model, live=True)
    state = train(live, module)
    with module.disable_adapter(), torch.no_grad():
        assert torch.equal(fd.token_logprobs(live, state), fd.token_logprobs(model, state)) and len(copies) == 1
        assert_close(logits_of(live), logits_of(model))
        base = fd.greedy_step(live, start(live))
    module.set_adapter("other")
    assert_close(logits_of(live), logits_of(model))
    with module.disable_adapter():  # an older state takes its turn on the module
        assert_close(fd.forward(live, base).logits, fd.forward(model, base).logits)
        assert "begun under other adapters" in fd.explain(live, base).reasons[0] and len(copies) == 3
    names = {"adapter_names": ["default", "__base__"]}
    train(model, module)
    assert_close(logits_of(live, **names), logits_of(model, **names))
    assert len(copies) == 3


def test_states_that_take_turns_under_a_dtype_lay_nothing_out_again(copies):
    module = adapted().float().eval()
    live = fd.optimize(fd.wrap(module), live=True, dtype=torch.float16)
    expected, tuned = logits_of(live), fd.forward(live, start(live))
    with module.disable_adapter():
        assert (logits_of(live) - expected).abs().max() > 0.2
    torch.testing.assert_close(fd.forward(live, fd.append(tuned, [5, 6])).logits, expected, atol=0.03, rtol=0)
    assert len(copies) == 2


def test_a_module_in_16_bits_is_followed_in_its_last_bit_and_when_it_is_cast():
    module = in_float32("llama").module.bfloat16()
    module.resize_token_embeddings(4096, mean_resizing=False)
    live = fd.optimize(fd.wrap(module), live=True, dtype=torch.bfloat16)
    for row in range(1001, 1005):
        before = logits_of(live)
        module.lm_head.weight.data.view(torch.int16)[row, module.lm_head.weight[row].abs().argmin()] += 1
        assert not torch.equal(logits_of(live), before)
    before = logits_of(live)
    module.float()
    assert torch.equal(logits_of(live), before)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_it_follows_hooks_and_what_they_hold(dtype):
    module, vector = in_float32("llama").module, torch.ones(())
    live = fd.optimize(fd.wrap(module), live=True, dtype=dtype)
    plain, old, head = logits_of(live), fd.greedy_step(live, start(live)), module.lm_head

    def zeroed(layer, _, logits):
        return logits * vector if layer is head else None

    with head.register_forward_hook(zeroed):
        assert "no fast step" in repr(live)
        steered = fd.greedy_step(live, start(live))
        vector.zero_()
        assert not logits_of(live).any() and "hooks" in fd.explain(live).reasons[-1]
        for state in (old, steered):
            with pytest.raises(fd.DecodeError, match="hook that changes activations"):
                fd.forward(live, state)
    for _ in range(2):  # the same hook, registered anew
        with head.register_forward_hook(zeroed):
            assert not logits_of(live).any()
    assert "no fast step" not in repr(live) and torch.equal(logits_of(live), plain)


def test_an_engine_follows_it_and_lends_no_stale_prefix():
    tiny = in_float32("llama")
    live = fd.optimize(tiny.model, live=True)
    with fd.Engine(live) as engine:
        results = []
        for _ in range(2):
            results.append(fd.completions(engine.submit(partial(fd.greedy_step, live), start(live)).result()))
            assert results[-1] == fd.completions(run_together(tiny.model, [start(tiny.model)])[0][0])
            train(live, tiny.module)
    assert results[0] != results[1]


def test_calls_that_need_gradients_go_to_the_module():
    module = in_float32("llama").module
    live = fd.optimize(fd.wrap(module, differentiable=True), live=True)
    assert logits_of(live).requires_grad and "no_grad" in fd.explain(live).reasons[-1]
    with torch.no_grad():
        assert fd.explain(live).fast
    live = fd.optimize(fd.wrap(module), live=True)
    assert_close(
        torch.compile(partial(fd.forward, live), backend="eager")(start(live)).logits,
        fd.forward(live, start(live)).logits,
    )


def test_it_can_be_frozen_quantized_copied_and_combined():
    tiny = in_float32("llama")
    live = fd.optimize(tiny.model, live=True)
    others = fd.refresh(fd.optimize(tiny.model), live), copy.deepcopy(live)
    others += (pickle.loads(pickle.dumps(live)),)
    followers = fd.optimize(live, live=True), fd.optimize(fd.combine(torch.maximum, tiny.model, tiny.model), live=True)
    before = logits_of(tiny.model)
    assert torch.equal(logits_of(fd.quantize(live)), logits_of(fd.quantize(tiny.model)))
    train(live, tiny.module)
    for models, expected in ((others, before), (followers, logits_of(tiny.model))):
        for model in models:
            assert_close(logits_of(model), expected)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("name", ["llama", "t5", "gemma3", "mixtral", "mamba"])
@pytest.mark.rotates(2, name=["llama", "t5"])
def test_a_dtype_is_the_module_as_it_would_load_in_that_type(name, live, tmp_path):
    tiny = in_float32(name)
    cast, master = fd.optimize(tiny.model, dtype=torch.bfloat16, live=live), logits_of(tiny.model)
    assert torch.equal(logits_of(tiny.model), master) and "bfloat16" in fd.explain(cast).precision
    if live:
        state = train(cast, tiny.module)
        with torch.no_grad():
            assert torch.equal(fd.token_logprobs(cast, state), fd.token_logprobs(tiny.model, state))
    tiny.module.save_pretrained(tmp_path)
    options = {"dtype": torch.bfloat16, "experts_implementation": tiny.module.config._experts_implementation}
    loaded = type(tiny.module).from_pretrained(tmp_path, **options)
    assert torch.equal(logits_of(cast), logits_of(fd.optimize(fd.wrap(loaded))))


def test_a_dtype_makes_another_model_unless_it_changes_nothing(tmp_path):
    model = in_float32("llama").model
    frozen, live = (fd.optimize(model, dtype=torch.float16, live=each) for each in (False, True))
    state = fd.greedy_step(live, start(live))
    fd.save_state(live, state, tmp_path / "state")
    expected = fd.forward(frozen, state).logits
    assert_close(fd.forward(frozen, fd.load_state(frozen, tmp_path / "state")).logits, expected)
    assert torch.equal(logits_of(fd.refresh(frozen, model)), logits_of(frozen))
    for refused in (lambda: fd.forward(model, state), lambda: fd.load_state(model, tmp_path / "state")):
        with pytest.raises(fd.DecodeError, match=r"other weights|another model"):
            refused()
    assert fd.forward(fd.optimize(model, dtype=torch.float32), fd.greedy_step(model, start(model))).logits is not None


def test_bad_options_are_refused_by_name():
    module = in_float32("llama").module
    model, half = fd.wrap(module), torch.bfloat16
    for given, options, cause in (
        (model, {"dtype": "bfloat16"}, "`dtype` must be"),
        (model, {"dtype": torch.int8}, "`dtype` must be"),
        (model, {"live": "yes"}, "`live` must be"),
        (model, {"dtype": 0}, "`dtype` must be"),
        (fd.optimize(model, live=True), {"compile": True}, "is live"),
        (fd.optimize(model), {"live": True}, "is a snapshot"),
        (fd.optimize(model), {"dtype": half}, "optimized or quantized already"),
        (fd.quantize(model), {"dtype": torch.float32}, "optimized or quantized already"),
        (fd.wrap(module, differentiable=True), {"live": True, "dtype": half}, "differentiable"),
    ):
        with pytest.raises(fd.DecodeError, match=cause):
            fd.optimize(given, **options)
    live, cast = (fd.optimize(model, live=True, dtype=each) for each in (None, half))
    with pytest.raises(fd.DecodeError, match="needs no `refresh`"):
        fd.refresh(live, model)
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(fd.DecodeError, match="all modules"),
    ):
        logits_of(cast)
    module.resize_token_embeddings(99, mean_resizing=False)
    with pytest.raises(fd.DecodeError, match="now has 99 tokens"):
        logits_of(live)
    module.lm_head.forward = lambda hidden: hidden
    with pytest.raises(fd.DecodeError, match="`dtype` cannot be used: the `forward` of lm_head"):
        fd.optimize(fd.wrap(module), dtype=half)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.rotates(1)
def test_the_laws_hold(dtype):
    fd.testing.check_model(fd.optimize(in_float32("llama").model, live=True, dtype=dtype))


@pytest.mark.real
@pytest.mark.slow
def test_a_real_model_samples_from_what_it_was_trained_to():
    module, prompt = (
        copy.deepcopy(real.load(real.SMOLLM)[0]),
        real.tokenizer(real.SMOLLM).encode("My favourite thing is"),
    )
    live = fd.optimize(fd.wrap(module), live=True, dtype=torch.bfloat16)
    optimizer, means = torch.optim.Adam(module.parameters(), lr=3e-4), []
    for _ in range(3):
        state = fd.init(live, [prompt] * 2, max_new_tokens=4, seed=0, record="logprobs")
        state = fd.run(partial(fd.sample_step, live), state)
        rounded = fd.wrap(
            module, params={name: each.detach().bfloat16().float() for name, each in module.named_parameters()}
        )
        assert (fd.token_logprobs(rounded, state) - state.record.raw_logprobs).abs().mean() < 0.1
        scores = fd.token_logprobs(live, state)
        means.append(float(state.record.raw_logprobs.mean()))
        (-scores.sum()).backward(), optimizer.step(), optimizer.zero_grad()
    assert abs(means[-1] - means[0]) > 0.5


def test_a_norm_that_is_kept_in_float32_still_gives_16_bits():
    module = in_float32("gemma3").module
    module._keep_in_fp32_modules_strict = {"norm"}
    cast = fd.optimize(fd.wrap(module), dtype=torch.bfloat16, compile=False)
    assert cast.parts.module.model.norm.weight.dtype is torch.float32
    torch.testing.assert_close(logits_of(cast), logits_of(fd.wrap(module)), atol=0.2, rtol=0)
