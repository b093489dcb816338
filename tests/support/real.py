"""Pretrained models, loaded once."""

import functools
import subprocess
import tempfile
import wave

import numpy as np
import torch
import transformers as hf
from scipy.signal import resample_poly

DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
def tokenizer(name):
    loaded = hf.AutoTokenizer.from_pretrained(name)
    loaded.pad_token = loaded.pad_token or loaded.eos_token
    return loaded


def speak(text):
    """The text as 16 kHz audio, from espeak-ng."""
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", file.name, text], check=True)
        with wave.open(file.name) as audio:
            samples = np.frombuffer(audio.readframes(audio.getnframes()), dtype=np.int16) / 2**15
            return resample_poly(samples, 16_000, audio.getframerate()).astype(np.float32)
