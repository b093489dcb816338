"""A hybrid of recurrent layers and attention: a search tree, and RL rollouts with their training pass."""

import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

import torch
from transformers import PreTrainedModel

import fdecode as fd
from bench.gpu.shapes import build, prompts
from bench.harness import Row, race
from bench.meters import with_peak_memory
from bench.sharing import NODES, growing

MODEL, CPU = "Qwen3.5 0.8B", torch.device("cpu")
PROMPT, SPAN, GROUPS, SAMPLES, NEW = 400, 4, 8, 8, 32
_PLAIN_ROWS = 2  # in one plain pass, which then takes about the memory that a group does in ours


def rows(repeats: int) -> Iterator[Row]:
    module = build(MODEL, CPU, torch.float32, is_tiny=False)
    model = fd.wrap(module)
    yield from tree(model)
    yield from training(model, module, repeats)


def tree(model: fd.Model) -> Iterator[Row]:
    with fd.extend.count_calls() as counts:
        _, resident = with_peak_memory(lambda: sum(1 for _ in growing(model, prompts(1, PROMPT, CPU), SPAN)))
    tokens, size = PROMPT + NODES * SPAN, fd.explain(model).checkpoint_bytes
    case = f"A tree of {NODES} nodes of {SPAN} tokens on {PROMPT}"
    if resident is not None:
        beside = f"a state for each node, {NODES * size / 1e9:.2f} GB"
        yield _row(case, f"{resident / 1e9:.2f} GB", beside, resident / (NODES * size))
    yield _row("The tokens that it runs", f"{counts.tokens:,}", f"its tokens, {tokens:,}", counts.tokens / tokens)


def training(model: fd.Model, module: PreTrainedModel, repeats: int) -> Iterator[Row]:
    """The two training passes score the same rollouts, and take turns for each group."""
    ids, seconds, states = prompts(GROUPS, PROMPT, CPU), Counter[str](), []
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": NEW, "max_new_tokens": NEW}

    def sample() -> None:
        start = fd.init(model, ids.repeat_interleave(SAMPLES, 0), max_new_tokens=NEW, eos_token_id=[], seed=0)
        states[:] = [fd.without_cache(fd.run(partial(fd.sample_step, model), start))]

    generate = partial(
        module.generate, ids, attention_mask=torch.ones_like(ids), num_return_sequences=SAMPLES, **options
    )
    sampling = race({"ours": sample, "plain": generate}, repeats, warm_up=False)
    for group in range(GROUPS * repeats):
        state = fd.select_rows(states[0], [group % GROUPS * SAMPLES + row for row in range(SAMPLES)])
        passes, losses = {"ours": partial(_our_pass, model, state), "plain": partial(_plain_pass, module, state)}, []
        for name in list(passes)[:: -1 if group % 2 else 1]:
            started = time.perf_counter()
            losses.append(passes[name]())
            seconds[name] += (time.perf_counter() - started) / repeats
        torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    rollouts = {name: each.median for name, each in sampling.items()}
    cases = (
        (f"{GROUPS} × {SAMPLES} rollouts of {NEW} tokens on {PROMPT}", "`generate`", rollouts),
        ("Their training pass, forward and backward", "a plain pass", seconds),
        ("Both", "those", Counter(rollouts) + seconds),
    )
    for case, other, own in cases:
        row = _row(case, f"{own['ours']:.0f} s", f"{other}, {own['plain']:.0f} s", own["plain"] / own["ours"])
        yield row | {"ratio": f"{row['ratio']} as fast"}


def _our_pass(model: fd.Model, state: fd.State) -> float:
    (loss := fd.token_logprobs(model, state).sum()).backward()
    return loss.item()


def _plain_pass(module: PreTrainedModel, state: fd.State) -> float:
    total = 0.0
    for ids in state.ids.split(_PLAIN_ROWS):
        logits = module(ids[:, :-1], logits_to_keep=NEW, use_cache=False).logits
        (loss := logits.log_softmax(-1).gather(2, ids[:, -NEW:, None]).sum()).backward()
        total += loss.item()
    return total


def _row(case: str, ours: str, beside: str, ratio: float) -> Row:
    return {"case": case, "ours": ours, "beside": beside, "ratio": f"{ratio:.2f}×"}
