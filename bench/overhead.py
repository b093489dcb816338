"""What a greedy step costs beside its model."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import fdecode as fd
from bench.harness import Row

VOCAB, STEPS, LENGTHS = 64, 200, (1_000, 10_000)


def rows(repeats: int) -> Iterator[Row]:
    logits = torch.randn(1, 1, VOCAB, generator=torch.Generator().manual_seed(0))
    model = fd.Model(lambda ids, positions, mask, cache: (logits, ()), vocab_size=VOCAB)
    step = partial(fd.greedy_step, model)
    states = [fd.run(step, fd.init(model, [[0]], max_new_tokens=length + STEPS)) for length in LENGTHS]
    starts = [step(fd.rewind(state, STEPS + 1)) for state in states]
    rounds = [[_microseconds(step, start) for start in starts] for _ in range(10 * repeats)]
    short, long = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratio = statistics.median(late / early for early, late in rounds)
    yield {"µs a step at 1,000 tokens": f"{short:.0f}", "at 10,000": f"{long:.0f}", "ratio": f"{ratio:.2f}"}


def _microseconds(step: Any, state: fd.State) -> float:
    started = time.perf_counter()
    fd.run(step, state)
    return (time.perf_counter() - started) / STEPS * 1e6
