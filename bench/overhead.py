"""What a greedy step costs beside its model."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from jaxtyping import Float

import fdecode as fd
from bench.harness import Row

VOCAB, STEPS, LENGTHS = 64, 200, (1_000, 10_000)


def rows(repeats: int) -> Iterator[Row]:
    logits = torch.randn(1, 1, VOCAB, generator=torch.Generator().manual_seed(0))
    model = fd.Model(lambda ids, positions, mask, cache: (logits, ()), vocab_size=VOCAB)
    step = partial(fd.greedy_step, model)
    states = [fd.run(step, fd.init(model, [[0]], max_new_tokens=length + STEPS)) for length in LENGTHS]
    starts = [step(fd.rewind(state, STEPS + 1)) for state in states]
    rounds = [
        [*(_microseconds(partial(fd.run, step, start)) for start in starts), _microseconds(partial(_bare_loop, logits))]
        for _ in range(10 * repeats)
    ]
    short, long, bare = (f"{statistics.median(times):.0f}" for times in zip(*rounds, strict=True))
    ratio = statistics.median(late / early for early, late, _ in rounds)
    yield {"at 1,000 tokens, µs": short, "at 10,000, µs": long, "ratio": f"{ratio:.2f}", "a bare loop, µs": bare}


def _bare_loop(logits: Float[torch.Tensor, "1 1 vocab"]) -> None:
    """The least that a greedy loop does in torch: choose, grow the ids, mask and positions, and look for an eos."""
    ids = torch.zeros(1, LENGTHS[0], dtype=torch.long)
    mask, positions = torch.ones_like(ids), ids[:, :1]
    for _ in range(STEPS):
        token = logits[:, -1].argmax(-1, keepdim=True)
        ids, mask, positions = torch.cat([ids, token], 1), torch.cat([mask, mask[:, :1]], 1), positions + 1
        if (token == VOCAB).all():
            return


def _microseconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return (time.perf_counter() - started) / STEPS * 1e6
