"""The engine on many requests with one system prompt, beside the same work by hand, and beside other engines."""

import asyncio
import copy
import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import transformers

import fdecode as fd
from bench import llama_cpp
from bench.harness import Row, Timing, race, require_equal
from bench.models import load

MODEL, REQUESTS, SYSTEM = "SmolLM2-135M", 64, 512
GENERATE_BATCH = {"page_size": 32, "max_batch_tokens": 64, "max_requests_per_batch": 8, "num_blocks": 1024}


class Answer(NamedTuple):
    tokens: list[int]
    times: list[float]  # when each token came, in seconds since all the requests were sent; or none


def rows(repeats: int) -> Iterator[Row]:
    model, tokens = load(MODEL).optimized, sum(workload()[2])
    contenders = {
        "by hand, one batch of 64": partial(by_hand, model),
        "`engine.run`": lambda: asyncio.run(served(model, 32, streams=False)),
        "`engine.iterate`": lambda: asyncio.run(served(model, 32, streams=True)),
        "`engine.iterate`, `max_rows=64`": lambda: asyncio.run(served(model, 64, streams=True)),
    }
    theirs, own_times = _fastest_llama_cpp(), []
    timings = race(contenders | {"llama.cpp": lambda: own_times.append(theirs())}, repeats)
    timings["`llama-batched-bench -pps`"] = Timing(own_times[1:], timings.pop("llama.cpp").result)
    hand = next(iter(timings.values()))
    for name, timing in timings.items():
        yield _row(name, timing.rate(tokens), timing.speedup_over(hand), timing.result, hand.result)
    for name, run in {
        "`engine.iterate`, without `optimize`": lambda: asyncio.run(
            served(fd.wrap(load(MODEL).module), 32, streams=True)
        ),
        "transformers' `generate_batch`": generate_batch,
    }.items():
        started, answers = time.perf_counter(), run()
        seconds = time.perf_counter() - started
        yield _row(f"{name} (one round)", f"{tokens / seconds:.1f}", hand.median / seconds, answers, hand.result)


def _row(name: str, rate: str, ratio: float, answers: list[Answer] | None, expected: list[Answer]) -> Row:
    if answers is not None:
        require_equal(name, theirs=[each.tokens for each in answers], by_hand=[each.tokens for each in expected])
    firsts = [each.times[0] for each in answers or () if each.times]
    gaps = [1000 * (later - earlier) for each in answers or () for earlier, later in itertools.pairwise(each.times)]
    return {
        "": name,
        "tokens/s": rate,
        "of the speed by hand": f"{ratio:.0%}",
        "first token, s": _median_and_tail(firsts, 1),
        "between tokens, ms": _median_and_tail(gaps, 0),
    }


def _median_and_tail(values: list[float], digits: int) -> str:
    if not values:
        return "–"
    return f"{statistics.median(values):.{digits}f}, {statistics.quantiles(values, n=20)[-1]:.{digits}f}"


@functools.cache
def workload() -> tuple[list[int], list[list[int]], list[int]]:
    """The system prompt, each request's own 8 to 64 tokens, and its budget of 16 to 96."""
    generator = torch.Generator().manual_seed(0)
    lengths, budgets = (
        torch.linspace(low, high, REQUESTS).round().long()[torch.randperm(REQUESTS, generator=generator)].tolist()
        for low, high in ((8, 64), (16, 96))
    )
    texts = zip(load(MODEL).prompts(REQUESTS, 64).tolist(), lengths, strict=True)
    questions = [[1000 + index, *text[1:length]] for index, (text, length) in enumerate(texts)]  # no two begin alike
    return load(MODEL).prompts(1, SYSTEM)[0].tolist(), questions, budgets


def by_hand(model: fd.Model) -> list[Answer]:
    """Forks of one cached prompt, all in one batch, from which rows are dropped as they end."""
    (system, questions, budgets), started = workload(), time.perf_counter()
    root = fd.forward(model, fd.init(model, system, max_new_tokens=1, eos_token_id=[]))
    state = fd.next_turn(fd.select_rows(root, [0] * REQUESTS), questions, max_new_tokens=budgets)
    places, results, times = torch.arange(REQUESTS), {}, []
    while len(places):
        state = fd.greedy_step(model, state)
        times.append(time.perf_counter() - started)
        if (ended := state.finished).any():
            results |= zip(places[ended].tolist(), fd.completions(fd.select_rows(state, ended)), strict=True)
            places, state = places[~ended], fd.select_rows(state, ~ended)
    return [Answer(results[place], times[:budget]) for place, budget in enumerate(budgets)]


async def served(model: fd.Model, max_rows: int, *, streams: bool) -> list[Answer]:
    """Separate requests to a new engine, which must find for itself what they share."""
    (system, questions, budgets), step, started = workload(), partial(fd.greedy_step, model), time.perf_counter()

    async def ask(question: list[int], budget: int) -> Answer:
        state, times = fd.init(model, system + question, max_new_tokens=budget, eos_token_id=[]), []
        if not streams:
            return Answer(fd.completions(await engine.run(step, state))[0], [])
        async for state in engine.iterate(step, state):  # noqa: B020, B007
            times.append(time.perf_counter() - started)
        return Answer(fd.completions(state)[0], times)

    async with fd.Engine(model, max_rows=max_rows) as engine:
        return await asyncio.gather(*map(ask, questions, budgets))


def generate_batch() -> list[Answer]:
    """Through the manager behind it, which lets each request have a budget. The system prompt is cached first."""
    (system, questions, budgets), module = workload(), copy.deepcopy(load(MODEL).module)
    configs = transformers.GenerationConfig(do_sample=False), transformers.ContinuousBatchingConfig(**GENERATE_BATCH)
    with module.continuous_batching_context_manager(configs[0], continuous_batching_config=configs[1]) as manager:
        started, add = time.perf_counter(), partial(manager.add_request, eos_token_id=-1, record_timestamps=True)
        add([*system, 0], max_new_tokens=1)
        manager.get_result()
        names = [add(system + own, max_new_tokens=budget) for own, budget in zip(questions, budgets, strict=True)]
        results = {(result := manager.get_result()).request_id: result for _ in names}
    return [Answer(results[name].generated_tokens, [at - started for at in results[name].timestamps]) for name in names]


def _fastest_llama_cpp() -> partial[float]:
    """It has no mixed lengths, nor prompt tokens of a row's own. So each row gets the mean budget, and no question."""
    steps = round(statistics.mean(workload()[2])) - 1

    def runner(kind: str, settings: tuple[str, ...], steps: int) -> partial[float]:
        return partial(llama_cpp.seconds, llama_cpp.model_file(MODEL, kind), SYSTEM, steps, REQUESTS, True, settings)

    kind = min(("F32", "BF16"), key=lambda kind: runner(kind, llama_cpp.SETTINGS[0], 8)())
    return runner(kind, min(llama_cpp.SETTINGS, key=lambda settings: runner(kind, settings, 8)()), steps)
