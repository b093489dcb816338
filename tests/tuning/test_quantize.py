"""`quantize`: another model, close to the original."""

import sys
from pydoc_data.topics import topics

import pytest
import torch
from torch import nn

import fdecode as fd
from fdecode.core.model.model import amend
from tests.support import real
from tests.support.families import assert_close, build
from tests.support.loops import greedy
from tests.tuning.support import in_float32, with_fast_step

PROMPTS = [[3, 4, 5, 6, 7], [8, 9], [3, 4, 10]]


def logits_of(model, prompts=PROMPTS, **options):
    return fd.forward(model, fd.init(model, prompts, max_new_tokens=2, **options)).logits


def error_of(quantized, model):
    return float((logits_of(quantized) - logits_of(model)).norm() / logits_of(model).norm())


@pytest.mark.parametrize("compiler", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bloom", "opt"])
def test_it_is_close_to_the_original_and_closer_with_more_bits(name, compiler, request):
    if not compiler:
        request.getfixturevalue("no_compiler")
    tiny = in_float32(name) if name != "bloom" else build(name)
    before = logits_of(tiny.model)
    fine, coarse = (error_of(fd.quantize(tiny.model, bits), tiny.model) for bits in (8, 4))
    assert 0 < fine < 0.05 and 2 * fine < coarse < 0.5
    assert torch.equal(logits_of(tiny.model), before)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_row_gets_the_same_bits_in_any_batch_and_from_any_cache(bits):
    tiny = in_float32("llama")
    model, rows = with_fast_step(fd.quantize(tiny.model, bits)), [row.prompt for row in tiny.rows([70, 3, 9, 100])]
    state = greedy(model, fd.init(model, rows, max_new_tokens=6, eos_token_id=[], record=["logprobs"]))
    last = fd.forward(model, fd.rewind(state, 1)).logits
    for row, prompt in enumerate(rows):
        ids = torch.tensor([prompt + fd.completions(state)[row][:-1]])
        assert torch.equal(logits_of(model, ids, attention_mask=torch.ones_like(ids))[0], last[row])
    torch.testing.assert_close(fd.token_logprobs(model, state), state.record.raw_logprobs, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["bloom", "t5", "llava"])
def test_a_row_is_alone_where_the_models_own_code_runs(name):
    tiny = in_float32(name)
    model, rows = fd.quantize(tiny.model, 4), tiny.rows([9, 2, 30, 5])

    def second_logits(rows):
        state = fd.forward(model, fd.init(model, **tiny.batch(rows), max_new_tokens=3))
        return fd.forward(model, fd.append(state, [5] * len(rows))).logits

    assert_close(second_logits(rows), torch.cat([second_logits([row]) for row in rows]))
    # Rounded inputs would break that only now and then, in so small a model.
    assert {layer.matrix.rounds_inputs for layer in model.parts.module.modules() if hasattr(layer, "matrix")} == {0}


def test_caches_and_saved_states_tell_it_from_the_original(tmp_path):
    original = in_float32("llama").model
    models = [original, fd.quantize(original), fd.quantize(original, 4)]
    twins = [fd.optimize(original), fd.quantize(fd.optimize(original)), fd.refresh(models[2], original)]
    for model, twin in zip(models, twins, strict=True):
        state = fd.greedy_step(model, fd.init(model, PROMPTS, max_new_tokens=4))
        fd.save_state(model, state, path := tmp_path / "state")
        expected = fd.completions(greedy(model, state))
        assert (
            fd.completions(greedy(twin, state)) == fd.completions(greedy(twin, fd.load_state(twin, path))) == expected
        )
        for other in (each for each in models if each is not model):
            with pytest.raises(fd.DecodeError, match="other weights"):
                fd.forward(other, state)
            with pytest.raises(fd.DecodeError, match="weights"):
                fd.load_state(other, path)


def test_as_a_draft_it_gives_the_originals_tokens():
    model = fd.optimize(in_float32("llama").model)
    options = {"max_new_tokens": 12, "do_sample": True, "seed": 0}
    assert fd.generate(model, PROMPTS, assistant_model=fd.quantize(model, 4), **options).equal(
        fd.generate(model, PROMPTS, **options)
    )


def test_the_output_layer_keeps_8_bits():
    model = fd.quantize(fd.wrap(nn.Sequential(nn.Embedding(9, 64), nn.Linear(64, 64), nn.Linear(64, 9))), 4)
    assert [repr(layer).split()[-1] for layer in model.parts.module[1:]] == ["int4)", "int8)"]


def test_what_cannot_be_quantized_is_refused():
    model = in_float32("llama").model
    for bits in (3, 16, 8.0, True, "8", None):
        with pytest.raises(fd.DecodeError, match="8 or 4"):
            fd.quantize(model, bits)
    quantized = fd.quantize(model)
    assert fd.quantize(quantized) is fd.optimize(quantized) is quantized
    with pytest.raises(fd.DecodeError, match="8-bit weights already"):
        fd.quantize(quantized, 4)
    with pytest.raises(fd.DecodeError, match="no plain"):
        fd.quantize(fd.wrap(nn.Embedding(3, 3)))


@pytest.mark.parametrize("installed", [False, True])
def test_off_the_cpu_it_uses_torchao(installed, monkeypatch):
    """The CPU stands in for the device."""
    model = in_float32("opt").model
    elsewhere = amend(model, device=torch.device("meta"))
    if not installed:
        monkeypatch.setitem(sys.modules, "torchao", None)
        with pytest.raises(fd.DecodeError, match="needs torchao"):
            fd.quantize(elsewhere)
        return
    pytest.importorskip("torchao")
    settings = torch._inductor.config.get_config_copy()
    quantized = fd.quantize(elsewhere)
    assert torch._inductor.config.get_config_copy() == settings
    assert "torchao" in type(quantized.parts.module.lm_head.weight).__module__
    assert 0 < error_of(quantized, model) < 0.05


@pytest.mark.slow
@pytest.mark.real
@pytest.mark.parametrize(("bits", "bound"), [(8, 0.005), (4, 0.25)])
def test_a_real_model_stays_close(bits, bound):
    (module, tokenizer), text = real.load(real.SMOLLM), topics["objects"]
    ids = torch.tensor([tokenizer.encode(" ".join(text.split()))[:300]])
    ours, exact = (
        torch.cat(
            [each.logits for each in fd.forward_each(model, fd.init(model, ids[:, :1], max_new_tokens=400), ids[:, 1:])]
        ).log_softmax(1)
        for model in (fd.quantize(fd.wrap(module), bits), real.optimized(real.SMOLLM))
    )
    assert 0 < (exact.exp() * (exact - ours)).sum(1).mean() < bound
