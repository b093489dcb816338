"""`fd.explain` says what really happens, and why."""

import gc

import pytest
import torch

import fdecode as fd
from tests.hf.test_packing import TRAPS, is_packed
from tests.support.families import TEXT_DECODERS, build, family
from tests.support.spies import layers_called
from tests.tuning.support import in_float32

TOKEN_BYTES = 2 * 2 * 8 * 4  # of the tiny Llama in float32: layers, keys and values, their width, and its bytes
CAUSES = {
    "chunked attention": "counts the columns",
    "a bias": "trial",
    "a mask of its own": "trial",
    "a view of the keys": "trial",
}


@pytest.fixture(scope="module")
def snapshot():
    return fd.optimize(in_float32("llama").model)


@pytest.mark.parametrize("name", TEXT_DECODERS)
@pytest.mark.rotates(3)
def test_it_says_packed_of_the_models_that_are(name):
    explanation = fd.explain(family(name).model)
    assert explanation.packed == is_packed(family(name))
    assert not explanation.fast and len(explanation.reasons) == 1 + (not explanation.packed)


@pytest.mark.parametrize("trap", CAUSES)
def test_a_trial_names_what_it_found(trap):
    explanation = fd.explain(build(trap, builder=TRAPS[trap][1]).model)
    assert not explanation.packed and CAUSES[trap] in explanation.reasons[0]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("t5", "encoder-decoder"), ("bloom", "`position_ids`"), ("plain", "not a")],
)
def test_a_models_structure_is_named(name, cause):
    assert cause in fd.explain(family(name).model).reasons[0]


def test_a_hook_is_named_with_its_remedy_and_is_not_called():
    tiny, calls = build("llama"), []
    with tiny.module.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1)):
        reason = fd.explain(tiny.model).reasons[0]
        assert "not packed" in repr(tiny.model)
    assert "a hook on `model.layers.1.mlp`" in reason and "tokenwise_hooks=True" in reason and not calls
    assert fd.explain(tiny.model).packed


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"input_ids": [[3, 4]]}, None),
        ({"input_ids": [[3, 4]], "record": "hidden_states"}, "hidden states"),
        ({"inputs_embeds": torch.ones(1, 2, 16)}, "`inputs_embeds`"),
    ],
)
def test_it_says_fast_of_the_calls_that_are(snapshot, inputs, cause):
    state = fd.init(snapshot, **inputs, max_new_tokens=3)
    explanation = fd.explain(snapshot, state)
    with layers_called() as called:
        fd.forward(snapshot, state)
    assert explanation.packed and explanation.fast == (not called) == (cause is None)
    assert explanation.reasons == [] if cause is None else cause in explanation.reasons[0]


def test_a_state_with_logits_is_explained_by_its_next_call(snapshot):
    state = fd.init(snapshot, inputs_embeds=torch.ones(1, 2, 16), max_new_tokens=1)
    assert fd.explain(snapshot, fd.forward(snapshot, state)).fast
    tiny = family("llava")
    state = fd.init(tiny.model, **tiny.batch(tiny.rows([2])), max_new_tokens=2)
    assert "media" in fd.explain(tiny.model, state).reasons[0]
    assert fd.explain(tiny.model, fd.forward(tiny.model, state)).packed


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: in_float32("llama").model, "`fd.optimize(model)`"),
        (lambda: fd.optimize(in_float32("llama").model, compile=False), "compile=False"),
        (lambda: fd.optimize(in_float32("mamba").model), "recurrent layers"),
        (lambda: fd.optimize(build("llama").model), "float"),
    ],
)
def test_it_says_why_a_packed_model_has_no_fast_step(make, cause):
    (reason,) = fd.explain(make()).reasons
    assert cause in reason


def test_it_says_that_autocast_and_a_missing_compiler_cost_the_fast_step(snapshot, no_compiler):
    with torch.autocast("cpu"):
        assert "Autocast" in fd.explain(snapshot).reasons[0] and "no fast step" in repr(snapshot)
    assert "no C++ compiler" in fd.explain(fd.optimize(in_float32("llama").model)).reasons[0]


def test_it_counts_the_bytes_of_living_tokens_once():
    model = in_float32("llama").model
    assert (fd.explain(model).token_bytes, fd.explain(model).used_bytes) == (TOKEN_BYTES, 0)
    state = fd.forward(model, fd.init(model, [[3, 4, 5], [3, 4, 6]], max_new_tokens=3))
    forks = fd.select_rows(state, [0] * 9)
    assert fd.explain(model).used_bytes == 4 * TOKEN_BYTES <= fd.explain(model).held_bytes
    del state
    assert fd.explain(model, forks).used_bytes == 3 * TOKEN_BYTES
    del forks
    gc.collect()
    assert fd.explain(model).held_bytes == 0


def test_the_table_and_the_repr_tell_the_three_ways_apart(snapshot):
    model = in_float32("llama").model
    models = {"wrapped": model, "optimized": snapshot, "quantized": fd.quantize(model, 4)}
    for way, each in models.items():
        assert f"LlamaForCausalLM, {way}, packed, {'no ' * (way == 'wrapped')}fast step" in repr(each)
        assert "\n" not in repr(each) and way in str(fd.explain(each)).splitlines()[0]
    assert [fd.explain(each).attention for each in (model, snapshot)] == ["torch", "C++, in the fast step"]
    assert f"cache, a token  {TOKEN_BYTES} B" in str(fd.explain(model))


def test_a_combined_model_names_the_member():
    explanation = fd.explain(fd.combine(torch.add, family("llama").model, family("bloom").model))
    assert not explanation.packed and any(
        each.startswith("Model 2 of 2: Its `forward`") for each in explanation.reasons
    )


def test_what_is_no_model_or_no_state_is_refused():
    tiny = family("llama")
    with pytest.raises(fd.DecodeError, match=r"fd\.wrap"):
        fd.explain(tiny.module)
    with pytest.raises(fd.DecodeError, match="State"):
        fd.explain(tiny.model, [[3, 4]])
    with pytest.raises(fd.DecodeError, match="only one of them has an encoder"):
        fd.explain(tiny.model, fd.init(family("t5").model, [[3, 4]], max_new_tokens=1))


def test_a_snapshot_gives_each_reason_once():
    padded, slow = fd.explain(fd.optimize(in_float32("bloom").model)).reasons
    assert "`position_ids`" in padded and slow.endswith("its calls are not packed.")


def test_the_snapshot_of_a_compiled_module_is_that_of_the_module():
    snapshot = fd.optimize(fd.wrap(torch.compile(in_float32("llama").module, backend="eager")))
    assert "LlamaForCausalLM, optimized, packed, fast step" in repr(snapshot)
