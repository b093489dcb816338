"""What a snapshot costs: the time to make it, and at 8 and 4 bits, how far it is from the float32 model."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics
from unittest import mock

import torch
from jaxtyping import Float, Int

import fdecode as fd
from bench import llama_cpp
from bench.harness import Row, race
from bench.llama import MODELS, RIVALS
from bench.models import load

LENGTH, ROWS = 512, 8


def rows(repeats: int) -> Iterator[Row]:
    for name in MODELS:
        original = fd.wrap(load(name).module)
        base = llama_cpp.reference(name, _prose(), LENGTH, ROWS)
        exact = _logprobs(original, base.ids)
        _check_same_model(base, exact)
        for bits, kinds in RIVALS.items():
            make = partial(fd.optimize, original) if bits is None else partial(fd.quantize, original, bits)
            model, seconds = _first_token(make)
            refresh = race({"refresh": partial(fd.refresh, model, original)}, repeats)["refresh"].median
            logprobs = _logprobs(model, base.ids)
            ours = (
                (exact.exp() * (exact - logprobs)).sum(1).mean(),
                (exact.argmax(1) == logprobs.argmax(1)).float().mean(),
            )
            theirs = llama_cpp.divergence(llama_cpp.model_file(name, kinds[-1]), base)
            yield {
                "model": name,
                "snapshot": "`optimize`" if bits is None else f"{bits} bits",
                "first token, s": f"{seconds:.1f}",
                "`refresh`, s": f"{refresh:.2f}",
                "KL divergence, and the same top token": f"{abs(ours[0]):.4f}, {ours[1]:.1%}",
                "llama.cpp's": f"{kinds[-1]}: {theirs[0]:.4f}, {theirs[1]:.1%}",
            }


def _prose() -> str:
    """The unindented paragraphs of the Python language reference, which every installation has."""
    paragraphs = (each for name in sorted(topics) for each in topics[name].split("\n\n"))
    return "\n\n".join(
        dict.fromkeys(" ".join(each.split()) for each in paragraphs if each[:1].isalpha() and len(each) > 200)
    )


def _first_token(make: Callable[[], fd.Model]) -> tuple[fd.Model, float]:
    """From a loaded module, and an empty store of compiled files."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, FDECODE_CACHE=folder):
        started = time.perf_counter()
        fd.generate(model := make(), [[1, 2, 3]], max_new_tokens=1)
        return model, time.perf_counter() - started


def _logprobs(model: fd.Model, ids: Int[torch.Tensor, "rows length"]) -> Float[torch.Tensor, "tokens vocab"]:
    """Where `llama-perplexity` scores: after each token of a row's second half, but the last."""
    prompt, rest = ids[:, : LENGTH // 2 + 1], ids[:, LENGTH // 2 + 1 : -1]
    states = fd.forward_each(model, fd.init(model, prompt, max_new_tokens=LENGTH, eos_token_id=[]), rest)
    return torch.stack([state.logits for state in states], 1).flatten(0, 1).log_softmax(1)


def _check_same_model(base: llama_cpp.Reference, logprobs: Float[torch.Tensor, "tokens vocab"]) -> None:
    perplexity = float((-logprobs.gather(1, base.ids[:, LENGTH // 2 + 1 :].reshape(-1, 1)).mean()).exp())
    if abs(perplexity / base.perplexity - 1) > 0.005:
        raise SystemExit(f"llama.cpp's float32 has a perplexity of {base.perplexity}, and ours {perplexity}")
