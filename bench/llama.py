"""Whole requests beside llama.cpp, at each precision."""

import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

import fdecode as fd
from bench import llama_cpp
from bench.cases import Case, Ids, through_generate
from bench.harness import Row, Timing, table
from bench.meters import read_bandwidth, weight_bytes_per_step
from bench.models import load

MODELS = ("SmolLM2-135M", "SmolLM2-360M")
# With how many steps after the prefill, which gives a token too.
CASES = (
    (Case("batch 1, 32+96"), 96),
    (Case("batch 8, 32+48", batch=8), 48),
    (Case("prefill of 512", length=512), 0),
    (Case("16 samples, 512+32", length=512, samples=16), 32),
)
RIVALS = {None: ("F32", "BF16"), 8: ("Q8_0",), 4: ("Q4_0",)}


def rows(repeats: int) -> Iterator[Row]:
    for name in MODELS:
        for bits, kinds in RIVALS.items():
            model = load(name).optimized if bits is None else fd.quantize(fd.wrap(load(name).module), bits)
            yield from beside_llama_cpp(name, model, bits, kinds, load(name).prompts, repeats)


def beside_llama_cpp(
    name: str,
    model: fd.Model,
    bits: int | None,
    kinds: tuple[str, ...],
    prompts: Callable[[int, int], Ids],
    repeats: int,
) -> Iterator[Row]:
    assert fd.explain(model).fast, fd.explain(model)
    for case, steps in CASES:
        ids = prompts(case.batch, case.length)
        ours = partial(_seconds, partial(through_generate, partial(fd.generate, model), case, ids, steps + 1))
        rival, theirs = _fastest(name, kinds, case, steps)
        ours()
        rounds = [(ours(), theirs()) if turn % 2 else (theirs(), ours())[::-1] for turn in range(repeats)]
        row = {"model": name, "bits": bits, "case": case.name, "rival": rival}
        row |= dict(zip(("ours", "theirs"), map(list, zip(*rounds, strict=True)), strict=True))
        row |= {"share": _share(model, ids, steps)} if case.results == 1 and steps else {}
        print(row, file=sys.stderr, flush=True)
        yield row


def _seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def _fastest(name: str, kinds: tuple[str, ...], case: Case, steps: int) -> tuple[str, Callable[[], float]]:
    """llama.cpp's best format and settings for the case. It tries the formats first, and then the settings."""

    def runner(kind: str, settings: tuple[str, ...]) -> Callable[[], float]:
        sizes = case.length, steps, case.results, bool(case.samples)
        return partial(llama_cpp.seconds, llama_cpp.model_file(name, kind), *sizes, settings)

    @functools.cache
    def trial(kind: str, settings: tuple[str, ...]) -> float:
        try:
            return runner(kind, settings)()
        except llama_cpp.Failed:  # with recurrent layers, it shares a prompt only in a unified cache
            return math.inf

    kind = min(kinds, key=lambda kind: trial(kind, llama_cpp.SETTINGS[0]))
    candidates = llama_cpp.SETTINGS if case.results > 1 else llama_cpp.SETTINGS[::2]
    return kind, runner(kind, min(candidates, key=partial(trial, kind)))


def _share(model: fd.Model, ids: torch.Tensor, steps: int) -> tuple[float, float]:
    """The time that reading the stored weights once would take, over that of a step; and the bandwidth."""
    state = fd.forward(model, fd.init(model, ids, max_new_tokens=steps + 1, eos_token_id=[]))
    decode, size = partial(fd.run, partial(fd.greedy_step, model), state), weight_bytes_per_step(model.parts.module)
    rounds = [(read_bandwidth(), _seconds(decode) / steps) for _ in range(3)]
    return statistics.median(size / speed / step for speed, step in rounds), statistics.median(
        each[0] for each in rounds
    )


def render(records: list[Row]) -> str:
    lines = []
    for name, bits in dict.fromkeys((each["model"], each["bits"]) for each in records):
        own = [each for each in records if (each["model"], each["bits"]) == (name, bits)]
        ratios = [Timing(each["ours"], None).speedup_over(Timing(each["theirs"], None)) for each in own]
        rivals = " or ".join(sorted({each["rival"] for each in own}))
        line = {"model": name, "ours, and theirs": f"{f'{bits} bits' if bits else '`optimize`'}, {rivals}"}
        for each, ratio in zip(own, ratios, strict=True):
            line[each["case"]] = f"{ratio:.2f}× ({statistics.median(each['ours']):.2f} s)"
        share, bandwidth = own[0]["share"]
        line["geometric mean"] = f"**{statistics.geometric_mean(ratios):.2f}×**"
        lines.append(line | {"batch 1, of the bandwidth": f"{share:.0%} of {bandwidth / 1e9:.0f} GB/s"})
    return table(lines)
