"""The same tokens as transformers, on pretrained models."""

import copy

import pytest
import torch

import fdecode as fd
from tests.support import real

pytestmark = pytest.mark.real

PROMPTS = {
    real.DISTILGPT2: ["The meaning of life is", "In 1969, after years of work, the engineers finally"],
    real.SMOLLM: ["<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n", "Once upon a time"],
    real.T5: ["translate English to German: The house is small.", "translate English to French: Good morning"],
}


@pytest.mark.parametrize("name", PROMPTS)
@pytest.mark.rotates(1)
def test_greedy_tokens_are_transformers(name):
    module, tokenizer = real.load(name)
    alone = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS[name]]
    theirs = [module.generate(**inputs, max_new_tokens=16) for inputs in alone]
    assert torch.equal(fd.generate(module, **alone[0], max_new_tokens=16), theirs[0])
    starts = [1 if name == real.T5 else inputs.input_ids.shape[1] for inputs in alone]
    batch = tokenizer(PROMPTS[name], padding=True, return_tensors="pt")
    output = fd.generate(fd.optimize(fd.wrap(module)), **batch, max_new_tokens=16, return_dict_in_generate=True)
    assert fd.completions(output.state) == [ids[0, start:].tolist() for ids, start in zip(theirs, starts, strict=True)]


@pytest.mark.parametrize("options", [{}, {"language": "english", "task": "transcribe"}])
@pytest.mark.rotates(1)
def test_whispers_transcript_is_transformers(options):
    module, processor = real.load(real.WHISPER)
    features = real.speech_features(processor, "weather")
    ours, theirs = fd.generate(module, features, **options), module.generate(features, **options)
    text = processor.batch_decode(ours, skip_special_tokens=True)
    assert text == processor.batch_decode(theirs, skip_special_tokens=True)
    assert processor.decode(ours[0, :4]) == "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    assert "walk to the park" in text[0]


@pytest.mark.parametrize(
    ("frames", "options", "named"),
    [(6000, {}, "input_features"), (3000, {"language": "elvish"}, "elvish"), (3000, {"task": "sing"}, "`task`")],
)
def test_long_audio_and_unknown_languages_are_refused(frames, options, named):
    with pytest.raises(fd.DecodeError, match=named):
        fd.generate(real.load(real.WHISPER)[0], torch.zeros(1, 80, frames), **options)


GERMAN = [[1, 50261], [2, 50358]]  # and "translate"


@pytest.mark.parametrize(
    ("stored", "passed"),
    [
        ({}, {"language": "de", "task": "translate"}),
        ({"language": "de", "task": "translate"}, None),
        ({"forced_decoder_ids": GERMAN}, None),
        ({}, {"forced_decoder_ids": GERMAN}),
    ],
)
def test_whispers_prompt_follows_a_config_that_is_stored_or_passed(stored, passed, monkeypatch):
    module, processor = real.load(real.WHISPER)

    def config(settings):
        vars(own := copy.deepcopy(module.generation_config)).update(settings)
        return own

    monkeypatch.setattr(module, "generation_config", config(stored))
    ids = fd.generate(module, torch.zeros(1, 80, 3000), passed and config(passed), max_new_tokens=1)
    assert processor.decode(ids[0, :4]) == "<|startoftranscript|><|de|><|translate|><|notimestamps|>"


def test_stored_forced_ids_can_be_cleared_and_settings_for_long_audio_are_passed_over(monkeypatch):
    module, features = real.load(real.WHISPER)[0], torch.zeros(1, 80, 3000)
    expected = fd.generate(module, features, max_new_tokens=1)
    for name, value in {"forced_decoder_ids": GERMAN, "condition_on_prev_tokens": True}.items():
        monkeypatch.setattr(module.generation_config, name, value, raising=False)
    assert torch.equal(fd.generate(module, features, forced_decoder_ids=None, max_new_tokens=1), expected)


def test_stored_timestamps_are_refused(monkeypatch):
    module = real.load(real.WHISPER)[0]
    monkeypatch.setattr(module.generation_config, "return_timestamps", True, raising=False)
    with pytest.raises(fd.DecodeError, match="return_timestamps"):
        fd.generate(module, torch.zeros(1, 80, 3000))
