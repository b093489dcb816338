"""A watermark (Kirchenbauer et al. 2023): favour a secret share of the vocabulary, chosen by the previous token."""

import itertools
import math
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fdecode as fd

MODEL = "distilbert/distilgpt2"
SHARE = 0.25


def green_list(secret: int, previous: int, vocab_size: int) -> Bool[Tensor, "vocab"]:
    generator = torch.Generator().manual_seed(secret * vocab_size + previous)
    return torch.rand(vocab_size, generator=generator) < SHARE


def watermark(secret: int, bias: float = 4.0) -> fd.Processor:
    """The processor reads the state and keeps nothing, so it is right under beams and drafts too."""

    def process(logits: Float[Tensor, "batch vocab"], state: fd.State) -> Float[Tensor, "batch vocab"]:
        green = [green_list(secret, token, state.vocab_size) for token in fd.last_tokens(state, 1)[:, 0].tolist()]
        return logits + bias * torch.stack(green).to(logits)

    return process


def z_score(secret: int, tokens: list[int], vocab_size: int) -> float:
    """How many standard deviations greener than chance the text is. This needs no model."""
    pairs = set(itertools.pairwise(tokens))
    hits = sum(bool(green_list(secret, previous, vocab_size)[token]) for previous, token in pairs)
    return (hits - SHARE * len(pairs)) / math.sqrt(len(pairs) * SHARE * (1 - SHARE))


def write(model: fd.Model, prompt: list[int], process: fd.Processor | None, max_new_tokens: int = 32) -> list[int]:
    state = fd.init(model, prompt, max_new_tokens=max_new_tokens, seed=0, eos_token_id=[])
    return fd.completions(fd.run(partial(fd.sample_step, model, process=fd.chain(process, fd.top_k(50))), state))[0]


if __name__ == "__main__":
    model, tokenizer = fd.wrap(AutoModelForCausalLM.from_pretrained(MODEL)), AutoTokenizer.from_pretrained(MODEL)
    for process in (None, watermark(secret=42)):
        tokens = write(model, tokenizer.encode("The city council met today"), process)
        print(f"z = {z_score(42, tokens, model.vocab_size):.1f}: {tokenizer.decode(tokens)!r}")
