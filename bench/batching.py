"""Continuous batching, beside our own fixed batches of the same size."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from jaxtyping import Float
from torch.utils import _pytree

import fdecode as fd
from bench.harness import Row, race, require_equal
from bench.models import load

MODEL, PROMPTS, BATCH, PROMPT_TOKENS, SHORTEST, LONGEST = "distilgpt2", 64, 8, 16, 8, 256


def rows(repeats: int) -> Iterator[Row]:
    """Real answers are mostly short, which a log scale imitates. Even lengths leave fixed batches less to waste."""
    share = torch.linspace(0, 1, PROMPTS)
    yield _compare(repeats, "even on a log scale", SHORTEST * (LONGEST / SHORTEST) ** share)
    yield _compare(repeats, "even", SHORTEST + (LONGEST - SHORTEST) * share)


def _compare(repeats: int, spread: str, lengths: Float[torch.Tensor, "prompts"]) -> Row:
    loaded, lengths = load(MODEL), lengths.round().long()
    budgets = lengths[torch.randperm(PROMPTS, generator=torch.Generator().manual_seed(0))]
    states = [
        fd.init(loaded.optimized, ids, max_new_tokens=budget, eos_token_id=[], seed=0)
        for ids, budget in zip(loaded.prompts(PROMPTS, PROMPT_TOKENS), budgets, strict=True)
    ]
    step = partial(fd.greedy_step, loaded.optimized)
    contenders = {"fixed": partial(_fixed, step, states), "continuous": partial(_continuous, step, states)}
    fixed, continuous = race(contenders, repeats).values()
    require_equal(MODEL, fixed=fixed.result, continuous=continuous.result)
    tokens = int(budgets.sum())
    few, many = (_peak_bytes(budgets.tolist() * times) for times in (1, 10))
    return {
        "spread of the lengths": spread,
        "fixed, tokens/s": fixed.rate(tokens),
        "continuous, tokens/s": continuous.rate(tokens),
        "speed-up": f"{continuous.speedup_over(fixed):.2f}×",
        "peak state for 10× the prompts": f"{many / few:.2f}×",
    }


def _fixed(step: Callable[[fd.State], fd.State], states: list[fd.State]) -> list[list[int]]:
    batches = (fd.concat_rows(states[start : start + BATCH]) for start in range(0, len(states), BATCH))
    return [tokens for batch in batches for tokens in fd.completions(fd.run(step, batch))]


def _continuous(step: Callable[[fd.State], fd.State], states: list[fd.State]) -> list[list[int]]:
    results = {index: fd.completions(row)[0] for index, row in fd.run_continuous(step, states, batch_size=BATCH)}
    return [results[index] for index in range(len(states))]


def _peak_bytes(budgets: list[int]) -> int:
    """The most that the running state holds. Only lengths decide that, so a model that just caches stands in."""

    def only_caches(ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor, cache: object) -> tuple:
        return torch.zeros(*ids.shape, 2), torch.zeros(*mask.shape, 64)

    model, peak = fd.Model(only_caches, vocab_size=2, cache_length_axis=1), 0

    def step(state: fd.State) -> fd.State:
        nonlocal peak
        state = fd.greedy_step(model, state)
        peak = max(peak, sum(leaf.untyped_storage().nbytes() for leaf in _pytree.tree_leaves(state)))
        return state

    states = (fd.init(model, [0] * PROMPT_TOKENS, max_new_tokens=budget, seed=0) for budget in budgets)
    for _ in fd.run_continuous(step, states, batch_size=BATCH):
        pass
    return peak
