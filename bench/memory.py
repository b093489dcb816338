"""The most that tensors take during a request, counted exactly."""

from collections.abc import Iterator
from functools import partial

from bench.cases import CASES, MODELS, NEW_TOKENS
from bench.engines import torch_engines
from bench.harness import Row
from bench.meters import peak_bytes
from bench.models import load

TIMED = False


def rows(repeats: int) -> Iterator[Row]:
    for name in MODELS:
        engines = torch_engines(name)
        for case in CASES:
            ids = load(name).prompts(case.batch, case.length)
            theirs, ours = (
                peak_bytes(partial(engines[label], case, ids, NEW_TOKENS)) for label in ("generate", "no compiler")
            )
            yield {
                "case": f"{name}, {case.name}",
                "generate, MB": f"{theirs / 1e6:.1f}",
                "ours": f"{ours / theirs:.2f}×",
            }
