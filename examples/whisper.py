"""Transcribe up to 30 seconds of speech, word by word: python examples/whisper.py tests/data/weather.wav"""

import sys
import wave
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from jaxtyping import Float
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import fdecode as fd

MODEL = "openai/whisper-tiny"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def read_wav(path: str | Path) -> Float[np.ndarray, "samples"]:
    with wave.open(str(path)) as audio:
        width, rate = audio.getsampwidth(), audio.getframerate()
        if (audio.getnchannels(), rate) != (1, 16_000) or width > 2 or audio.getnframes() > 30 * rate:
            raise SystemExit(f"{path} must be mono, 16 kHz, 8 or 16 bits, and at most 30 seconds long.")
        frames = audio.readframes(audio.getnframes())
    return np.frombuffer(frames, np.uint8) / 128 - 1 if width == 1 else np.frombuffer(frames, "<i2") / 32768


def transcribe(model: fd.Model, processor: WhisperProcessor, samples: Float[np.ndarray, "samples"]) -> Iterator[str]:
    """Yield the text in pieces. The encoder runs once, in `init`."""
    features = processor(samples, sampling_rate=16_000, return_tensors="pt").input_features
    prompt = processor.tokenizer.convert_tokens_to_ids(PROMPT)
    state = fd.init(model, input_features=features, decoder_input_ids=[prompt], max_new_tokens=200)
    for _, (piece,) in fd.stream(partial(fd.greedy_step, model), state, processor.tokenizer):
        yield piece


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    model = fd.wrap(WhisperForConditionalGeneration.from_pretrained(MODEL))
    for piece in transcribe(model, WhisperProcessor.from_pretrained(MODEL), read_wav(sys.argv[1])):
        print(piece, end="", flush=True)
    print()
