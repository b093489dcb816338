"""This tree beside an earlier commit, on our side of the cases of `versus`, `llama`, `sharing` and `engine`."""

import asyncio
import atexit
import importlib
import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import count, islice, product
from pathlib import Path
from types import ModuleType
from unittest import mock

import fdecode
from bench import cases, engine, llama, sharing
from bench.harness import Row, Timing, table
from bench.models import load

COMMIT = os.environ.get("AGAINST", "46f1171")
ONLY = os.environ.get("ONLY", "")  # a part of the names of the groups to run
_WAYS = {
    "wrapped": lambda fd, model: model,
    "no compiler": lambda fd, model: fd.optimize(model, compile=False),
    "optimized": lambda fd, model: fd.optimize(model),
    "8 bits": lambda fd, model: fd.quantize(model, 8),
    "4 bits": lambda fd, model: fd.quantize(model, 4),
}

Work = Callable[[ModuleType, fdecode.Model], Iterator[object]]
"""It yields after each step, and at last its tokens."""


def rows(repeats: int) -> Iterator[Row]:
    packages = {"now": fdecode, "then": _package_at(COMMIT)}
    for suite, name, way, works in _groups():
        if ONLY not in (group := f"{suite}, {name}, {way}"):
            continue
        models = {side: _WAYS[way](fd, fd.wrap(load(name).module)) for side, fd in packages.items()}
        for case, work in works.items():
            now, then = _step_by_step([partial(work, fd, models[side]) for side, fd in packages.items()], repeats)
            row = {"suite": suite, "model": name, "way": way, "case": case, "same": now.result == then.result}
            print(f"{group}, {case}: {now.speedup_over(then):.2f}×", file=sys.stderr, flush=True)
            yield row | {"speed": now.speedup_over(then), "now": now.seconds, "then": then.seconds}


def render(records: list[Row]) -> str:
    lines = []
    for suite, way in dict.fromkeys((each["suite"], each["way"]) for each in records):
        own = [each for each in records if (each["suite"], each["way"]) == (suite, way)]
        speeds = [each["speed"] for each in own]
        spread = f" ({min(speeds):.2f} to {max(speeds):.2f})" if len(own) > 1 else ""
        same = f"{sum(each['same'] for each in own)} of {len(own)}"
        mean = f"{statistics.geometric_mean(speeds):.2f}×{spread}"
        lines.append({"cases of": f"`{suite}`", "model": way, f"speed over {COMMIT}": mean, "same tokens": same})
    return table(lines)


def _step_by_step(sides: Sequence[Callable[[], Iterator[object]]], repeats: int) -> list[Timing]:
    """They take turns at each step, since whole runs differ by more than is to be measured. A few steps warm up."""
    for side in sides:
        list(islice(side(), 3))
    seconds, results = [[0.0] * repeats for _ in sides], [None for _ in sides]
    for round_ in range(repeats):
        running, turns = {index: side() for index, side in enumerate(sides)}, count(round_)
        while running:
            for index in sorted(running, reverse=bool(next(turns) % 2)):
                started = time.perf_counter()
                try:
                    results[index] = next(running[index])
                except StopIteration:
                    del running[index]
                seconds[index][round_] += time.perf_counter() - started
    return list(map(Timing, seconds, results))


def _groups() -> Iterator[tuple[str, str, str, dict[str, Work]]]:
    versus = [(case, cases.NEW_TOKENS) for case in cases.CASES]
    for suite, names, ways, requests in (
        ("versus", cases.MODELS, ("wrapped", "no compiler", "optimized"), versus),
        ("llama", llama.MODELS, ("optimized", "8 bits", "4 bits"), [(case, steps + 1) for case, steps in llama.CASES]),
    ):
        for name, way in product(names, ways):
            yield suite, name, way, {case.name: partial(_generated, name, case, new) for case, new in requests}
    yield "sharing", sharing.MODEL, "optimized", {"a tree": _tree}
    yield "engine", engine.MODEL, "optimized", {"run": partial(_served, False), "iterate": partial(_served, True)}


def _generated(name: str, case: cases.Case, new: int, fd: ModuleType, model: fdecode.Model) -> Iterator[object]:
    """The steps that `fd.generate` composes for the case."""
    state = fd.init(model, _prompts(name, case), max_new_tokens=new, eos_token_id=[], seed=0)
    step = partial(fd.greedy_step, model)
    if case.beams > 1:
        state, step = fd.beam_init(state, case.beams), partial(fd.beam_step, model)
    elif case.samples:
        state = fd.select_rows(state, [0] * case.samples)
        step = partial(fd.sample_step, model, process=fd.top_k(cases.TOP_K))
    for state in fd.iterate(step, state):  # noqa: B007, B020
        yield
    yield fd.completions(state.state)


@cache
def _prompts(name: str, case: cases.Case) -> cases.Ids:
    return load(name).prompts(case.batch, case.length)


def _tree(fd: ModuleType, model: fdecode.Model) -> Iterator[object]:
    nodes = sharing.growing(model, load(sharing.MODEL).prompts(1, 800))
    for _ in range(sharing.NODES + 1):
        with mock.patch.object(sharing, "fd", fd):
            node = next(nodes)
        yield fd.completions(node)


def _served(streams: bool, fd: ModuleType, model: fdecode.Model) -> Iterator[object]:
    with mock.patch.object(engine, "fd", fd):
        answers = asyncio.run(engine.served(model, 32, streams=streams))
    yield [answer.tokens for answer in answers]


def _package_at(commit: str) -> ModuleType:
    """That commit's package under another name, so that both take turns in one process, on one module."""
    name, folder = "fdecode_then", Path(tempfile.mkdtemp())
    archive = subprocess.run(["git", "archive", commit, "fdecode"], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in (each for each in files if each.isfile()):
            (path := folder / member.name.replace("fdecode", name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files.extractfile(member).read().replace(b"fdecode", name.encode()))
    atexit.register(shutil.rmtree, folder)
    sys.path.insert(0, str(folder))
    return importlib.import_module(name)
