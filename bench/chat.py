"""How many published chat templates `fd.Chat` is right about, and what a long episode costs."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import fdecode as fd
from bench.harness import Row, race, table
from bench.models import load
from examples.tool_grpo import SHOT, chat_with_tools
from tests.support.chats import outcome_of, published

LIBRARIES = ("trl",)
_TURNS, _INSERTIONS = 50, 20


def rows(repeats: int) -> Iterator[Row]:
    outcomes = Counter(outcome_of(path.read_text()) for path in published().values())
    with_tools = outcomes["right"] + outcomes["refused"]
    yield {
        "published templates": outcomes.total(),
        "that render calls and results": with_tools,
        "right": f"{outcomes['right']} ({outcomes['right'] / with_tools:.0%})",
        "refused": outcomes["refused"],
    }
    loaded = load("SmolLM2-135M")
    model, chat = fd.optimize(fd.wrap(loaded.module)), chat_with_tools(loaded.tokenizer)
    yield from (_episode(model, chat, count, repeats) for count in (1, 16))


def _episode(model: fd.Model, chat: fd.Chat, count: int, repeats: int) -> Row:
    step = partial(fd.sample_step, model, process=chat.grammar(tool_choice="required", parallel_tool_calls=False))
    state = fd.init(model, **chat.inputs([SHOT[:1]] * count), max_new_tokens=80, seed=0, record="logprobs")
    results, ended = [[{"role": "tool", "content": "408"}]] * count, {}
    with fd.extend.count_calls() as calls:
        for turn in range(1, _TURNS + 1):
            state = chat.insert(state, results, max_new_tokens=80) if turn > 1 else state
            state = fd.run(step, state)
            ended |= {turn: state} if turn in (1, _TURNS) else {}

    def insert(state: fd.State) -> None:
        for _ in range(_INSERTIONS):
            chat.insert(state, results, max_new_tokens=80)

    first, last = race({str(turn): partial(insert, state) for turn, state in ended.items()}, repeats).values()
    rows = [tuple(ids[mask].tolist()[:-1]) for ids, mask in zip(state.ids, state.mask, strict=True)]
    return {
        f"rows of {_TURNS} turns": count,
        "tokens in the rows": sum(map(len, rows)),
        "tokens run": calls.tokens,
        "`chat.insert` in the first turn": f"{first.median / _INSERTIONS * 1e3:.1f} ms",
        "in the last": f"{last.median / _INSERTIONS * 1e3:.1f} ms",
        "ratio": f"{first.speedup_over(last):.2f}×",
    }


def render(rows: list[Row]) -> str:
    return f"{table(rows[:1])}\n\n{table(rows[1:])}"
