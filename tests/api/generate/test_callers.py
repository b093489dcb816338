"""What calls `generate` in transformers gives its usual results through ours."""

import copy
from functools import partial

import pytest
import torch
import transformers as hf

import fdecode as fd
from tests.support import real
from tests.support.families import build


def routed(module, route):
    """A copy that shares its weights."""
    module = copy.copy(module)
    module.generation_config = copy.deepcopy(module.generation_config)
    if route == "generate":
        module.generate = partial(fd.generate, module)
    elif route == "hook":
        module.generate = partial(type(module).generate, module, custom_generate=fd.custom_generate)
    return module


@pytest.mark.real
@pytest.mark.parametrize("options", [{}, {"return_dict_in_generate": True, "output_scores": True}, {"num_beams": 2}])
@pytest.mark.rotates(1)
def test_the_text_pipeline(options):
    def texts(route):
        pipe = hf.pipeline("text-generation", model=routed(module, route), tokenizer=tokenizer)
        results = pipe(["Once upon a time", "If"], batch_size=2, max_new_tokens=4, do_sample=False, **options)
        return [(result["generated_text"], sorted(result)) for (result,) in results]

    module, tokenizer = real.load(real.DISTILGPT2)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.padding_side = "left"
    assert texts("generate") == texts("hook") == texts(None)


@pytest.mark.real
@pytest.mark.slow
def test_the_speech_pipeline():
    def text(route):
        parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
        pipe = hf.pipeline("automatic-speech-recognition", model=routed(module, route), **parts)
        return pipe(real.recording("weather"), generate_kwargs={"max_new_tokens": 6, "num_beams": 2})["text"]

    module, processor = real.load(real.WHISPER)
    assert text("generate") == text("hook") == text(None) != ""


@pytest.mark.real
@pytest.mark.slow
def test_whisper_takes_earlier_text_and_samples_at_a_temperature():
    module, processor = real.load(real.WHISPER)
    arguments = {"input_features": real.speech_features(processor, "weather"), "max_new_tokens": 5, "language": "en"}
    prompt = {"prompt_ids": processor.get_prompt_ids("THE WEATHER IS LOUD.", return_tensors="pt")}
    plain, prompted = fd.generate(module, **arguments), fd.generate(module, **arguments, **prompt)
    assert prompted[0, -5:].tolist() == module.generate(**arguments, **prompt)[0, -5:].tolist()
    assert prompted[0, -5:].tolist() != plain[0, -5:].tolist()
    assert not torch.equal(fd.generate(module, **arguments, temperature=3.0, seed=0), plain)


@pytest.mark.parametrize("num_beams", [1, 2])
def test_the_trainer_for_encoder_decoders(num_beams, tmp_path):
    def predictions(route):
        settings = {"predict_with_generate": True, "generation_max_length": 7, "generation_num_beams": num_beams}
        settings = hf.Seq2SeqTrainingArguments(tmp_path, **settings, use_cpu=True, report_to=[], disable_tqdm=True)
        return hf.Seq2SeqTrainer(routed(module, route), settings).predict(rows).predictions.tolist()

    module = build("t5").module
    rows = [{"input_ids": [3 + row, 4, 5], "attention_mask": [1, 1, row % 2], "labels": [6, 7]} for row in range(3)]
    assert predictions("generate") == predictions("hook") == predictions(None)
