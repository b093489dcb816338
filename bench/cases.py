"""The requests that every engine is timed on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int

MODELS = ("GPT-2", "SmolLM2-135M", "t5-small")
NEW_TOKENS = 48
TOP_K = 50  # transformers' default

Ids = Int[torch.Tensor, "batch length"]


@dataclass(frozen=True)
class Case:
    """`samples` is how many are drawn for each prompt. With none, decoding is greedy, or by beams."""

    name: str
    batch: int = 1
    length: int = 32
    beams: int = 1
    samples: int = 0

    @property
    def results(self) -> int:
        return self.batch * max(self.samples, 1)


CASES = (
    Case("greedy, batch 1"),
    Case("greedy, batch 8", batch=8),
    Case("sampled, batch 1", samples=1),
    Case("4 beams", beams=4),
    Case("4 beams, 512-token prompt", length=512, beams=4),
    Case("8 samples, 512-token prompt", length=512, samples=8),
)


def through_generate(generate: Callable[..., Any], case: Case, ids: Ids, new: int) -> list[list[int]]:
    options = {"num_beams": case.beams, "min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
    if case.samples:
        options |= {"do_sample": True, "top_k": TOP_K, "num_return_sequences": case.samples}
    return generate(ids, attention_mask=torch.ones_like(ids), **options)[:, -new:].tolist()
