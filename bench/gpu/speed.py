"""The speeds that a GPU is held to, each without and with `compile=True`."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import torch
import transformers as hf

import fdecode as fd
from bench.gpu.shapes import prompts
from bench.harness import Row, race

_REPEATS = 3


class Sizes(NamedTuple):
    steps: int = 128  # at batch 1
    rollouts: tuple[int, int, int] = (64, 256, 256)  # the rows, and the tokens of a prompt and of an answer
    groups: tuple[int, int, int, int] = (16, 4096, 16, 32)  # the prompts, their tokens, their samples, and the steps
    copied: int = 2**30  # bytes


TINY = Sizes(2, (2, 4, 2), (1, 4, 2, 2), 2**20)


def _ways(module: Any) -> dict[str, fd.Model]:
    """By default, and fused if the device can be compiled for. Both read the module's own weights."""
    options = {"graphs": None, "fused": True} if module.device.type == "cuda" else {"graphs": None}
    return {name: fd.optimize(fd.wrap(module), live=True, compile=each) for name, each in options.items()}


def _checked(way: str, model: fd.Model) -> str:
    """Its name, if it has run that way. Ask after timing it, since any size's graph may have failed its trial."""
    assert not (explanation := fd.explain(model)).reasons, explanation
    return way


def _finished(step: Callable[[fd.State], fd.State], state: fd.State) -> int:
    return int(fd.run(step, state).new_length.sum())  # which waits for the device


def first_token(module: Any, sizes: Sizes) -> Iterator[Row]:
    """Run it first, so that no kernel has been compiled in this process. Memory is read after the rollouts too."""
    is_cuda = module.device.type == "cuda"
    if is_cuda:
        torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    before, started = torch.cuda.memory_reserved() if is_cuda else 0, time.perf_counter()
    model = fd.optimize(fd.wrap(module), live=True)
    fd.generate(model, prompts(1, 8, module.device), max_new_tokens=2, min_new_tokens=2).cpu()
    seconds, explanation = time.perf_counter() - started, fd.explain(model)
    print(f"\n{explanation}\n")
    assert explanation.fast
    yield _row("From a loaded module to the first graph's token", f"{seconds:.1f} s", "at most 30 s")
    state = fd.run(*_rollout(model, sizes))
    beside = torch.cuda.max_memory_reserved() - before - fd.explain(model, state).held_bytes if is_cuda else 0
    yield _row("Memory beside the weights and the cache", f"{beside / 1e9:.2f} GB" if is_cuda else "–", "at most 2 GB")


def single_row(module: Any, sizes: Sizes, wanted: str) -> Iterator[Row]:
    """A step's time is the difference between a long run and a short one. An untied embedding is not read."""
    source = torch.zeros(sizes.copied, dtype=torch.uint8, device=module.device)
    target, embedding = source.clone(), module.get_input_embeddings().weight
    weights = sum(each.nbytes for each in module.parameters()) - embedding.nbytes * (
        embedding is not module.lm_head.weight
    )
    copying = race({"copy": lambda: [target.copy_(source) for _ in range(20)][-1][0].item()}, _REPEATS)["copy"]
    least = weights / (2 * 20 * sizes.copied / copying.median)  # a copy reads and writes
    for way, model in _ways(module).items():
        start = partial(fd.init, model, prompts(1, 8, module.device), eos_token_id=[])
        runs = {
            n: partial(_finished, partial(fd.greedy_step, model), start(max_new_tokens=n)) for n in (2, 2 + sizes.steps)
        }
        short, long = (each.median for each in race({str(n): run for n, run in runs.items()}, _REPEATS).values())
        step = (long - short) / sizes.steps
        yield _row(
            f"Batch 1, {_checked(way, model)}: a step over reading the weights",
            f"{step / least:.2f}× ({step * 1e3:.2f} ms)",
            wanted,
        )


def _rollout(model: fd.Model, sizes: Sizes) -> tuple[Callable[[fd.State], fd.State], fd.State]:
    rows, length, new = sizes.rollouts
    state = fd.init(model, prompts(rows, length, model.device), max_new_tokens=new, eos_token_id=[], seed=0)
    return partial(fd.sample_step, model, process=fd.top_p(0.9)), state


def rollouts(module: Any, sizes: Sizes) -> Iterator[Row]:
    rows, length, new = sizes.rollouts
    ids, shared = prompts(rows, length, module.device), {id(each): each for each in module.parameters()}
    static, batching = (copy.deepcopy(module, dict(shared)) for _ in range(2))  # each changes its module's settings
    static.generation_config.eos_token_id = None
    options = {"do_sample": True, "top_k": 0, "top_p": 0.9, "max_new_tokens": new}

    def with_static_cache() -> int:
        given = {"attention_mask": torch.ones_like(ids), "cache_implementation": "static"}
        return static.generate(ids, **given, **options)[:, length:].cpu().numel()

    def with_batching() -> int:
        settings = hf.GenerationConfig(**options, eos_token_id=-1), hf.ContinuousBatchingConfig(max_memory_percent=0.4)
        results = batching.generate_batch(ids.tolist(), *settings, persistent_manager=True)
        return sum(len(each.generated_tokens) for each in results.values())

    models = _ways(module)
    ours = {way: partial(_finished, *_rollout(model, sizes)) for way, model in models.items()}
    theirs = {"its static cache": with_static_cache}
    theirs |= {"its continuous batching": with_batching} if module.device.type == "cuda" else {}
    timings = race(ours | theirs, _REPEATS - 1)
    assert {each.result for each in timings.values()} == {rows * new}, "they gave other numbers of tokens"
    best = min(theirs, key=lambda name: timings[name].median)
    for way in starmap(_checked, models.items()):
        found = f"{timings[way].speedup_over(timings[best]):.2f}× ({timings[way].rate(rows * new)} tokens/s)"
        yield _row(f"{rows} rows of {length}+{new}, {way}: over transformers with {best}", found, "at least 1.2×")


def shared_prompts(module: Any, sizes: Sizes) -> Iterator[Row]:
    count, length, samples, steps = sizes.groups
    models = _ways(module)
    first, rows = models["graphs"], count * samples
    start = partial(fd.init, first, max_new_tokens=1 + steps, eos_token_id=[], seed=0)
    groups = fd.forward(first, start(prompts(count, length, module.device)))
    groups = fd.select_rows(groups, torch.arange(count).repeat_interleave(samples))
    unrelated = start(prompts(rows, length, module.device, seed=1))
    states = {"groups": groups, "unrelated": fd.forward(first, unrelated)}
    states = {name: fd.append(each, torch.arange(rows) + 3) for name, each in states.items()}  # so that all rows differ
    for way, model in models.items():
        runs = {name: partial(_finished, partial(fd.sample_step, model), each) for name, each in states.items()}
        together, apart = race(runs, _REPEATS).values()
        found = f"{together.speedup_over(apart):.2f}× ({together.median / steps * 1e3:.2f} ms)"
        yield _row(
            f"{count} prompts of {length} × {samples} samples, {_checked(way, model)}: over unrelated rows",
            found,
            "at least 3×",
        )


def _row(case: str, found: str, wanted: str) -> Row:
    return {"case": case, "found": found, "wanted on an H100": wanted}
