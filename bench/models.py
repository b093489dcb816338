"""The models and prompts that the benchmarks share."""

import codecs
import contextlib
import functools
import io
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from jaxtyping import Int

import fdecode as fd

NAMES = {
    "GPT-2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "t5-small": "google-t5/t5-small",
    "whisper-tiny": "openai/whisper-tiny",
    "whisper-small": "openai/whisper-small",
}


@dataclass(frozen=True)
class Loaded:
    module: Any
    tokenizer: Any
    optimized: fd.Model

    def prompts(self, batch: int, length: int) -> Int[torch.Tensor, "batch length"]:
        """Different stretches of English prose."""
        ids = self.tokenizer(_prose() * 8, add_special_tokens=False, verbose=False)["input_ids"]
        return torch.tensor([ids[17 * row : 17 * row + length] for row in range(batch)])


@functools.cache
def load(name: str) -> Loaded:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loader = transformers.AutoModelForCausalLM
    if "t5" in name or "whisper" in name:
        loader = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForSpeechSeq2Seq
    module = loader.from_pretrained(NAMES[name], dtype=torch.float32)
    return Loaded(module, transformers.AutoTokenizer.from_pretrained(NAMES[name]), fd.optimize(fd.wrap(module)))


def _prose() -> str:
    with contextlib.redirect_stdout(io.StringIO()):
        import this  # the Zen of Python: prose that every installation has
    return " ".join(codecs.decode(this.s, "rot13").split()) + " "
