"""`generate` as a drop-in."""

from unittest import mock

import pytest
import torch
import transformers as hf

import fdecode as fd
from tests.support.families import EOS, TRANSFORMERS, WIDTH, assert_close, build, family
from tests.support.spies import calls_to, hooked_on, token_counts, tokens_run
from tests.support.toys import counter


def theirs(module, **arguments):
    return hf.GenerationMixin.generate(module, **arguments)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_one_row_gets_transformers_tokens(name):
    tiny = family(name)
    arguments = tiny.batch(tiny.rows([4])) | {"max_new_tokens": 6, "min_new_tokens": 2, "suppress_tokens": [5, 47]}
    assert torch.equal(fd.generate(tiny.module, **arguments), theirs(tiny.module, **arguments))


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_the_outputs_are_transformers(name):
    tiny = build(name)
    tiny.module.set_attn_implementation("eager")
    arguments = tiny.batch(tiny.rows([4])) | {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True}
    arguments |= {f"output_{kind}": True for kind in ("scores", "logits", "attentions", "hidden_states")}
    ours, expected = fd.generate(tiny.module, **arguments), theirs(tiny.module, **arguments)
    assert ours.keys() - {"state"} == expected.keys() - {"cache", "past_key_values"}
    for key in expected.keys() - {"cache", "past_key_values"}:
        torch.testing.assert_close(getattr(ours, key), expected[key], check_dtype=False, atol=1e-5, rtol=1e-5)


def test_the_prompt_is_returned_as_given_and_short_rows_are_padded():
    ids = fd.generate(counter(), [[3, 0, 0], [1, 2, 1]], eos_token_id=4, pad_token_id=0)
    assert ids.tolist() == [[3, 0, 0, 4, 0, 0], [1, 2, 1, 2, 3, 4]]


def test_with_embeddings_the_output_holds_only_the_ids_that_were_given():
    module, embeds = family("gpt2").module, torch.randn(3, 4, WIDTH)
    new = fd.generate(module, inputs_embeds=embeds, max_new_tokens=2, min_new_tokens=2)
    filled = fd.generate(module, torch.full((3, 4), 7), inputs_embeds=embeds, max_new_tokens=2, min_new_tokens=2)
    assert filled.tolist() == [[7] * 4 + row for row in new.tolist()]


def test_a_decoder_prompt_gets_its_start_token():
    arguments = {"input_ids": torch.tensor([[3, 4]]), "decoder_input_ids": torch.tensor([[5, 6]]), "max_new_tokens": 3}
    assert torch.equal(fd.generate(family("t5").module, **arguments), theirs(family("t5").module, **arguments))


def test_several_samples_come_from_one_run_of_the_prompt():
    tiny = family("llama")
    arguments = {"do_sample": True, "num_return_sequences": 3, "temperature": 3.0, "max_new_tokens": 6, "seed": 0}
    with calls_to(tiny.module) as calls:
        ids = fd.generate(tiny.module, [[3, 4], [5, 6]], **arguments)
    assert token_counts(calls)[0] == 4 and max(token_counts(calls)) <= 6
    assert ids[:, :2].tolist() == [[3, 4]] * 3 + [[5, 6]] * 3
    assert len(ids.unique(dim=0)) == 6
    assert torch.equal(ids, fd.generate(tiny.module, [[3, 4], [5, 6]], **arguments))
    with hooked_on(tiny.module), calls_to(tiny.module) as padded:
        fd.generate(tiny.module, [[3, 4], [5, 6]], **arguments)
    assert [call["input_ids"].shape for call in padded[:2]] == [(2, 2), (6, 1)]


def test_sampling_has_transformers_default_top_k():
    arguments = {"do_sample": True, "max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    output = fd.generate(torch.nn.Embedding(99, 99), [[0]], **arguments)
    assert output.scores[0].isfinite().sum() == 50
    assert output.logits is None


def test_arguments_override_a_given_config_which_overrides_the_models():
    module = build("gpt2").module
    module.generation_config.update(max_new_tokens=3, suppress_tokens=[EOS])
    module.generation_config.forced_decoder_ids = [[1, 2]]  # not a field that the generic `generate` reads
    config = hf.GenerationConfig(max_new_tokens=4)
    outputs = [
        fd.generate(module, [3]),
        fd.generate(module, [3], config),
        fd.generate(module, [3], config, max_new_tokens=5),
    ]
    assert [ids.shape[1] for ids in outputs] == [4, 5, 6]


def test_an_eos_of_none_is_no_eos_as_in_transformers():
    tiny = build("gpt2")
    (row,) = tiny.rows([3])
    tiny.module.generation_config.eos_token_id = tiny.greedy(row, 1)
    for options, length in (({}, 4), ({"eos_token_id": None}, 8)):
        arguments = tiny.batch([row]) | options | {"max_new_tokens": 5}
        assert fd.generate(tiny.module, **arguments).shape == theirs(tiny.module, **arguments).shape == (1, length)


def test_lengths_default_as_in_transformers():
    assert fd.generate(counter(), [[1, 2]]).shape == (1, 22)
    assert fd.generate(counter(max_positions=9), [[1, 2]]).shape == (1, 9)
    assert fd.generate(counter(), [[1, 2]], max_length=5).shape == (1, 5)


def test_half_precision_scores_are_processed_in_float32():
    module = build("llama").module.bfloat16()
    arguments = {"do_sample": True, "temperature": 0.7, "top_k": 0, "output_scores": True, "output_logits": True}
    output = fd.generate(module, [[3]], max_new_tokens=1, return_dict_in_generate=True, **arguments)
    assert output.scores[0].dtype == torch.float32
    assert_close(output.scores[0], output.logits[0] / 0.7)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"temprature": 0.5}, "`temprature`.*`temperature`"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"cache_implementation": "quantized"}, "cache_implementation"),
        ({"num_return_sequences": 2}, "do_sample"),
        ({"max_length": 2}, "max_length"),
        ({"input_ids": [[1]]}, "twice"),
        ({"language": "en"}, "language"),
    ],
)
def test_what_cannot_be_honoured_is_refused(arguments, named):
    with pytest.raises(fd.DecodeError, match=named):
        fd.generate(counter(), [[1, 2]], **arguments)


def test_the_output_is_a_model_output():
    module = family("gpt2").module
    output = fd.generate(module, [[3, 4]], max_new_tokens=2, return_dict_in_generate=True, output_scores=True)
    assert isinstance(output, hf.generation.GenerateDecoderOnlyOutput)
    assert output[0] is output.sequences is output["sequences"]
    assert output.to_tuple()[1] is output.scores
    assert output.state.new_length == 2


def test_processors_and_criteria_may_be_given_by_position():
    module, ids = family("gpt2").module, torch.tensor([[3, 4]])
    processors = hf.LogitsProcessorList([hf.SuppressTokensLogitsProcessor(range(40))])
    given = (ids, hf.GenerationConfig(max_new_tokens=3), processors, hf.StoppingCriteriaList([hf.MaxLengthCriteria(8)]))
    assert torch.equal(fd.generate(module, *given), module.generate(*given))
    with pytest.raises(fd.DecodeError, match="`logits_processor` was given twice"):
        fd.generate(module, *given, logits_processor=processors)


def test_max_length_on_a_padded_batch_warns_of_the_difference():
    with pytest.warns(UserWarning, match="counts each row's own tokens"):
        assert fd.generate(counter(), [[1], [1, 2, 3]], max_length=5, pad_token_id=0).shape == (2, 7)


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_prefill_runs_in_chunks_of_the_given_size(name):
    module, ids = family(name).module, torch.randint(3, 40, (2, 30))
    with tokens_run(module) as counts:
        fd.wrap(module)  # its trial is no prefill
        counts.clear()
        chunked = fd.generate(module, ids, max_new_tokens=3, prefill_chunk_size=8)
    assert max(counts) == 8
    assert torch.equal(chunked, fd.generate(module, ids, max_new_tokens=3))


def test_ranks_are_kept_in_step_under_zero3(monkeypatch, tmp_path):
    def rounds():
        with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as spy:
            fd.generate(family("gpt2").module, [[3]], max_new_tokens=3, eos_token_id=-1)
        return spy.call_count

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert rounds() == 0
        config = hf.integrations.deepspeed.HfDeepSpeedConfig.__new__(hf.integrations.deepspeed.HfDeepSpeedConfig)
        config.is_zero3 = lambda: True
        monkeypatch.setattr("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", lambda: config)
        assert rounds() >= 3
    finally:
        torch.distributed.destroy_process_group()
