"""Two jobs of research: multiple-choice questions in lm-evaluation-harness, and rollouts for GRPO."""

import random
from collections.abc import Iterator
from functools import partial

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import fdecode as fd
from bench.harness import Row, Timing, race
from bench.models import Loaded, load
from examples.lm_eval_model import FdecodeLM

LIBRARIES = ("lm-eval",)
MODEL, QUESTIONS, SHOTS = "SmolLM2-135M", 12, 5
PROMPTS, SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 8, 8, 256, 64


def rows(repeats: int) -> Iterator[Row]:
    loaded = load(MODEL)
    for shares_shots in (False, True):
        yield _questions(loaded, repeats, shares_shots=shares_shots)
    yield _rollouts(loaded, repeats)


def _row(case: str, ours: Timing, other: str, theirs: Timing) -> Row:
    times = {"ours": f"{ours.median:.1f} s", "beside": f"{other}, {theirs.median:.1f} s"}
    return {"case": case, **times, "speed": f"{ours.speedup_over(theirs):.1f}×"}


def _requests(loaded: Loaded, *, shares_shots: bool) -> list[Instance]:
    """Questions of 20 words and choices of 3 to 6, drawn from prose."""
    words, choose = loaded.tokenizer.decode(loaded.prompts(1, 200)[0]).split(), random.Random(0)

    def phrase(count: int) -> str:
        return "".join(f" {word}" for word in choose.choices(words, k=count))

    def shots() -> str:
        return "".join(f"Question:{phrase(20)}?\nAnswer:{phrase(choose.randint(3, 6))}\n\n" for _ in range(SHOTS))

    common = shots()
    contexts = [f"{common if shares_shots else shots()}Question:{phrase(20)}?\nAnswer:" for _ in range(QUESTIONS)]
    pairs = [(context, phrase(choose.randint(3, 6))) for context in contexts for _ in range(4)]
    return [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]


def _questions(loaded: Loaded, repeats: int, *, shares_shots: bool) -> Row:
    """`HFLM` runs at two batch sizes, and the faster counts."""
    requests = _requests(loaded, shares_shots=shares_shots)
    models = {
        f"`HFLM` in batches of {n}": HFLM(loaded.module, tokenizer=loaded.tokenizer, batch_size=n) for n in (1, 8)
    }
    models["ours"] = FdecodeLM(loaded.module, loaded.tokenizer)
    timings = race({name: partial(each.loglikelihood, requests, True) for name, each in models.items()}, repeats)
    ours = timings.pop("ours")
    name, best = min(timings.items(), key=lambda item: item[1].median)
    torch.testing.assert_close(torch.tensor(ours.result), torch.tensor(best.result), atol=2e-3, rtol=0)
    shots = "the same five examples" if shares_shots else "five examples of their own"
    return _row(f"{QUESTIONS} questions of four choices, with {shots}", ours, name, best)


def _rollouts(loaded: Loaded, repeats: int) -> Row:
    """Plain sampling on both sides, with no eos. Ours also records the log-probabilities."""
    model, prompts = fd.wrap(loaded.module), loaded.prompts(PROMPTS, PROMPT_TOKENS)

    def ours() -> int:
        fast = fd.refresh(loaded.optimized, model)
        state = fd.init(fast, prompts, max_new_tokens=NEW_TOKENS, eos_token_id=[], seed=0, record="logprobs")
        state = fd.select_rows(state, torch.arange(PROMPTS).repeat_interleave(SAMPLES))
        return int(fd.run(partial(fd.sample_step, fast), state).new_length.sum())

    def theirs() -> int:
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": SAMPLES, "eos_token_id": None}
        ids = loaded.module.generate(
            prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=NEW_TOKENS, **options
        )
        return ids[:, PROMPT_TOKENS:].numel()

    timings = race({"ours": ours, "generate": theirs}, repeats)
    if len({timing.result for timing in timings.values()}) > 1:
        raise SystemExit("The rollouts differ in their numbers of tokens")
    case = f"{PROMPTS} prompts of {PROMPT_TOKENS} tokens × {SAMPLES} samples of {NEW_TOKENS}, `refresh` included"
    return _row(case, timings["ours"], "`generate`", timings["generate"])
