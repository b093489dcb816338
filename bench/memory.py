"""The most that tensors take during a request, counted exactly, with the cache's spare room left out."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch

from bench.cases import CASES, MODELS, NEW_TOKENS
from bench.engines import torch_engines
from bench.harness import Row
from bench.models import load
from fdecode.core.cache import keyvalues

TIMED = False


def rows(repeats: int) -> Iterator[Row]:
    for name in MODELS:
        engines = torch_engines(name)
        for case in CASES:
            ids = load(name).prompts(case.batch, case.length)
            with mock.patch.object(keyvalues, "_spare_columns", lambda held: 1):
                theirs, *ours = (
                    _peak_bytes(partial(engines[label], case, ids, NEW_TOKENS))
                    for label in ("generate", "optimized", "compiled")
                )
            shares = dict(zip(("optimized", "compiled"), (f"{each / theirs:.2f}×" for each in ours), strict=True))
            yield {"case": f"{name}, {case.name}", "generate, MB": f"{theirs / 1e6:.1f}"} | shares


def _peak_bytes(run: Callable[[], object]) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
