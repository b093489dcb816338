"""Pretrained models, loaded once."""

import functools
import wave
from pathlib import Path

import numpy as np
import torch
import transformers as hf

import fdecode as fd

DATA = Path(__file__).parent.parent / "data"
DISTILGPT2 = "distilbert/distilgpt2"
GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"


@functools.cache
def load(name):
    """The module in float32, and its tokenizer (for speech, its processor). Tests must not change them."""
    if "whisper" in name:
        return hf.WhisperForConditionalGeneration.from_pretrained(name), hf.WhisperProcessor.from_pretrained(name)
    loader = hf.AutoModelForSeq2SeqLM if "t5" in name else hf.AutoModelForCausalLM
    return loader.from_pretrained(name, dtype=torch.float32), tokenizer(name)


@functools.cache
def optimized(name):
    return fd.optimize(fd.wrap(load(name)[0]))


@functools.cache
def tokenizer(name):
    loaded = hf.AutoTokenizer.from_pretrained(name)
    loaded.pad_token = loaded.pad_token or loaded.eos_token
    return loaded


def recording(name):
    """The samples of a file in tests/data (16 kHz, 8 bits; see the README there)."""
    with wave.open(str(DATA / f"{name}.wav")) as audio:
        return np.frombuffer(audio.readframes(audio.getnframes()), dtype=np.uint8) / 128 - 1


def speech_features(processor, name):
    return processor(recording(name), sampling_rate=16_000, return_tensors="pt").input_features


if __name__ == "__main__":  # download what `make test` needs
    for name in (DISTILGPT2, SMOLLM, T5, WHISPER):
        load(name)
