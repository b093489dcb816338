"""What it costs a decode step to notice that its model has changed."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from unittest import mock

import fdecode as fd
from bench.harness import Row
from bench.models import load
from fdecode.core.model.watcher import Watcher

MODELS, PROMPT, STEPS = ("distilgpt2", "SmolLM2-135M", "t5-small"), 32, 40


def rows(repeats: int) -> Iterator[Row]:
    for name in MODELS:
        loaded = load(name)
        for kind, model in {"wrap": fd.wrap(loaded.module), "optimize": loaded.optimized}.items():
            start = fd.init(model, loaded.prompts(1, PROMPT), max_new_tokens=STEPS + 1, eos_token_id=[])
            times = [each for _ in range(repeats) for each in _steps(model, fd.greedy_step(model, start))]
            step = statistics.median(guarded for guarded, _, _ in times)
            settings, whole = (statistics.median(each[0] / each[at] for each in times) - 1 for at in (1, 2))
            checksum = statistics.median(_seconds(fd.extend.weights_checksum, model) for _ in range(repeats))
            yield {
                "model": f"{name}, `{kind}`",
                "step, ms": f"{step * 1e3:.1f}",
                "buffers, settings and code": f"{settings:+.1%}",
                "with the weights too": f"{whole:+.1%}",
                "a checksum, in steps": f"{checksum / step:.1f}",
            }


def _steps(model: fd.Model, state: fd.State) -> Iterator[list[float]]:
    """The seconds of each step with every guard, with none on the settings, and with none at all."""
    version = model.weights.version()
    for step in range(STEPS):
        seconds = [0.0] * 3
        for level in ((step + turn) % 3 for turn in range(3)):
            with ExitStack() as without:
                without.enter_context(_always(Watcher, "_is_current", True) if level else nullcontext())
                without.enter_context(_always(type(model.weights), "version", version) if level > 1 else nullcontext())
                seconds[level] = _seconds(fd.greedy_step, model, state)
        state = fd.greedy_step(model, state)
        yield seconds


def _always(owner: type, method: str, result: object) -> AbstractContextManager[object]:
    return mock.patch.object(owner, method, lambda _: result)


def _seconds(run: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - started
