"""What forks cost: a search tree, many samples of one prompt, and a long prefill."""

import random
import statistics
import time
from collections.abc import Iterator
from functools import partial

import torch
from jaxtyping import Int

import fdecode as fd
from bench.harness import Row
from bench.meters import peak_bytes, with_peak_memory
from bench.models import load
from fdecode.core.model.model import amend
from fdecode.core.model.weights import FixedWeights

Ids = Int[torch.Tensor, "1 length"]

MODEL, NODES, SPAN = "SmolLM2-135M", 200, 8


def rows(repeats: int) -> Iterator[Row]:
    loaded = load(MODEL)
    model, config = loaded.optimized, loaded.module.config
    token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    fd.generate(model, loaded.prompts(1, 8), max_new_tokens=2)  # so that no case pays for the first call

    prompt = loaded.prompts(1, 800)
    for way, each in (("`optimize`", model), ("`wrap`", fd.wrap(loaded.module))):
        _, resident = with_peak_memory(lambda each=each: sum(1 for _ in growing(each, prompt)))
        case = f"A tree of {NODES} nodes of {SPAN} tokens on 800, {way}"
        yield _row(case, resident, "its tokens", (800 + NODES * SPAN) * token)
    ratios = [_time_over_straight(model, prompt) for _ in range(repeats)]
    yield {
        "case": "Its time for a token, `optimize`",
        "ours": "",
        "beside": "a straight run",
        "ratio": f"{statistics.median(ratios):.2f}×",
    }

    options = {"do_sample": True, "num_return_sequences": 64, "min_new_tokens": 16, "max_new_tokens": 16, "seed": 0}
    samples = partial(fd.generate, model, loaded.prompts(1, 1000), temperature=3.0, **options)  # so that they differ
    distinct = {tuple(row[:end]) for row in samples()[:, 1000:].tolist() for end in range(1, 16)}  # the last never runs
    yield _row("64 samples of 16 tokens on 1,000", peak_bytes(samples), "its tokens", (1000 + len(distinct)) * token)

    long = loaded.prompts(1, 1000).repeat(1, 4)
    options = {"attention_mask": torch.ones_like(long), "max_new_tokens": 1}
    ours = peak_bytes(partial(fd.generate, fd.wrap(loaded.module), long, **options))
    theirs = peak_bytes(partial(loaded.module.generate, long, prefill_chunk_size=512, **options))
    yield _row("A prefill of 4,000 tokens", ours, "`generate` in chunks of 512", theirs)


def _row(case: str, ours: float | None, other: str, theirs: float) -> Row:
    if ours is None:
        return {"case": case, "ours": "–", "beside": other, "ratio": "–"}
    return {
        "case": case,
        "ours": f"{ours / 1e6:.0f} MB",
        "beside": f"{other}, {theirs / 1e6:.0f} MB",
        "ratio": f"{ours / theirs:.2f}×",
    }


def _start(model: fd.Model, prompt: Ids, budget: int) -> fd.State:
    return fd.forward(model, fd.init(model, prompt, max_new_tokens=budget, eos_token_id=[], seed=0))


def growing(model: fd.Model, prompt: Ids, span: int = SPAN) -> Iterator[fd.State]:
    """Add a node at a time, to a parent picked at random. The first turn is the prefill."""
    nodes, generator = [_start(model, prompt, span)], random.Random(0)
    for index in range(NODES):
        yield nodes[-1]
        parent = fd.next_turn(generator.choice(nodes), [[]], max_new_tokens=span)
        nodes.append(fd.run(partial(fd.sample_step, model), fd.reseed(parent, index)))
    yield nodes[-1]


def _time_over_straight(model: fd.Model, prompt: Ids) -> float:
    """The two take turns. The run has a pool of its own, and starts again before it is deeper than the tree."""
    alone = amend(model, weights=FixedWeights(model.weights.version()._replace(identity="another")))
    tree, first, seconds = growing(model, prompt), _start(alone, prompt, 8 * SPAN), [0.0, 0.0]
    next(tree)
    state = first
    for _ in range(NODES // 4):
        started, state = time.perf_counter(), first if state.finished.all() else state
        for _ in range(SPAN):
            state = fd.sample_step(alone, state)
        between = time.perf_counter()
        for _ in range(4):
            next(tree)
        seconds = [seconds[0] + between - started, seconds[1] + (time.perf_counter() - between) / 4]
    return seconds[1] / seconds[0]
