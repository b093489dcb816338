"""The training pass: steps of GRPO, a long shared prompt, and how far its probabilities are from the sampler's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import checkpoint

import fdecode as fd
from bench import grpo
from bench.harness import Row, race, table
from bench.meters import with_peak_memory
from bench.models import NAMES, load

LIBRARIES = ("trl",)
MODEL = "SmolLM2-135M"
PROMPT, SAMPLES, NEW = 4096, 16, 256


def _module() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(NAMES[MODEL], dtype=torch.float32)


def rows(repeats: int) -> Iterator[Row]:
    sizes = grpo.Sizes()
    yield from _ratios()
    yield _long_prompt(repeats)
    yield from grpo.rows(_module(), load(MODEL).prompts(sizes.prompts, sizes.length), sizes, repeats)


def render(found: list[Row]) -> str:
    return "\n\n".join(table([row for row in found if ("case" in row) == is_timed]) for is_timed in (True, False))


def _long_prompt(repeats: int) -> Row:
    """The plain row has transformers' own causal attention, and as few logits as ours, in as small slices."""
    module, ids = (
        _module().train(),
        torch.randint(3, 40000, (1, 2 * PROMPT), generator=torch.Generator().manual_seed(0)),
    )
    module.gradient_checkpointing_enable()
    state = fd.init(model := fd.wrap(module), ids[:, :PROMPT], max_new_tokens=NEW, eos_token_id=[])
    state = fd.append(fd.select_rows(state, [0] * SAMPLES), ids[0, PROMPT:].view(SAMPLES, NEW))

    def total(hidden: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return module.lm_head(hidden).log_softmax(-1).gather(1, tokens[:, None]).sum()

    def plain() -> torch.Tensor:
        hidden = module.model(ids, use_cache=False).last_hidden_state[0, PROMPT - 1 : -1]
        slices = zip(hidden.split(128), ids[0, PROMPT:].split(128), strict=True)
        return sum(checkpoint(total, *each, use_reentrant=False) for each in slices)

    losses, peaks = {"ours": lambda: fd.token_logprobs(model, state).sum(), "plain": plain}, {"ours": [], "plain": []}

    def run(name: str) -> None:
        peaks[name].append(with_peak_memory(lambda: losses[name]().backward())[1] or torch.nan)
        module.zero_grad()

    timings = race({name: partial(run, name) for name in losses}, repeats, warm_up=False)
    ours, theirs = (f"{timings[name].median:.1f} s, {max(peaks[name]) / 1e9:.2f} GB" for name in losses)
    return {
        "case": f"The pass of {SAMPLES} samples of {NEW} on a prompt of {PROMPT:,}, with gradient checkpointing",
        "ours": ours,
        "beside": f"one plain row of {2 * PROMPT:,}, {theirs}",
        "time": f"{timings['plain'].speedup_over(timings['ours']):.2f}×",
        "memory": f"{max(peaks['ours']) / max(peaks['plain']):.2f}×",
    }


@torch.no_grad()
def _ratios() -> Iterator[Row]:
    """Of 8 prompts of 64 tokens × 4 samples of 64, under a top-p of 0.9."""
    single, half = fd.wrap(_module()), fd.wrap(_module().bfloat16())
    ways = {
        "float32, `wrap`": (single, False),
        "float32, live": (fd.optimize(single, live=True), False),
        "bfloat16, `wrap`": (half, False),
        "bfloat16, live": (fd.optimize(half, live=True), False),
        "live with `dtype=torch.bfloat16`; the pass under autocast": (
            fd.optimize(single, live=True, dtype=torch.bfloat16),
            True,
        ),
    }
    for name, (model, casts) in ways.items():
        prompts = load(MODEL).prompts(8, 64).repeat_interleave(4, 0)
        state = fd.init(model, prompts, max_new_tokens=64, seed=0, eos_token_id=[], record="support")
        state = fd.run(partial(fd.sample_step, model, process=fd.top_p(0.9)), state)
        with torch.autocast("cpu", enabled=casts):
            scored = [fd.token_logprobs(model, state, replay=each) for each in (True, False)]
        replayed, plain = ((each - state.record.processed_logprobs).exp() for each in scored)
        gap, words = (replayed - 1).abs(), fd.extend.completion_of(state)["support"]
        yield {
            "sampler": name,
            "mean ratio without replay": f"{plain.mean():.3f}",
            "with it, mean gap from 1": f"{gap.mean():.1e}",
            "greatest": f"{gap.max():.1e}",
            "the support's bytes a token": f"{words.nbytes / state.new_ids.numel():.0f}",
        }
