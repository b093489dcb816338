"""The recipes in examples/, on real models."""

import asyncio
import copy
import re
from functools import partial
from pathlib import Path

import pytest
import torch

import fdecode as fd
from examples import (
    agents,
    async_rl,
    backtracking,
    best_of_n,
    chat,
    custom_loop,
    distillation,
    dola,
    draft_head,
    guidance,
    mcts,
    own_model,
    sequential_monte_carlo,
    tool_grpo,
    watermark,
    whisper,
)
from tests.support import real, spies, toys

pytestmark = pytest.mark.real
ROOT = Path(__file__).parents[2]


@pytest.fixture
def gpt():
    return real.optimized(real.DISTILGPT2), real.tokenizer(real.DISTILGPT2)


@pytest.fixture
def smol():
    return real.optimized(real.SMOLLM), real.tokenizer(real.SMOLLM)


def shown(name):
    """The output that the manual shows for a recipe."""
    return re.search(rf"\$ python examples/{name}.py\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text(), re.S)[1]


def greedy(model, prompts, count):
    return fd.completions(fd.run(partial(fd.greedy_step, model), fd.init(model, prompts, max_new_tokens=count)))


def test_they_use_only_public_names():
    for path in Path(chat.__file__).parent.glob("*.py"):
        source = path.read_text()
        assert set(re.findall(r"\bfd\.(\w+)", source)) <= {*fd.__all__, "hf"}
        assert "fdecode." not in source and "from fdecode" not in source
        assert len(source.splitlines()) < (200 if path.name == "server.py" else 80)


def test_custom_loop(gpt):
    prompts = ["Once upon a", "The best way to learn is"]
    always_sure = custom_loop.decode(*gpt, prompts, 5, sure=0)
    assert always_sure == greedy(gpt[0], gpt[1](prompts).input_ids, 5) != custom_loop.decode(*gpt, prompts, 5)


def test_best_of_n(gpt):
    model, tokenizer = gpt
    with spies.tokens_run(model.parts.module) as counts:
        state, scores = best_of_n.ranked_samples(model, tokenizer.encode("The old man"), 4, 4)
    assert counts == [3, 4, 4, 4]
    assert len(set(map(tuple, fd.completions(state)))) == 4
    torch.testing.assert_close(scores, fd.token_logprobs(model, state).mean(1), atol=1e-3, rtol=0)


def test_mcts(smol, capsys):
    with spies.tokens_run(smol[0].parts.module) as counts:
        mcts.main(*smol)
    assert capsys.readouterr().out == shown("mcts")
    assert counts[0] == len(smol[1].encode(mcts.PROMPT)) and max(counts[1:]) <= 4


def test_backtracking(smol, capsys):
    with spies.tokens_run(smol[0].parts.module) as counts:
        backtracking.main(*smol)
    assert capsys.readouterr().out == shown("backtracking") and set(counts[1:]) == {1}


def test_agents(smol, capsys, monkeypatch):
    monkeypatch.setattr(agents, "STATIONS", {city: (degrees, 0.01) for city, (degrees, _) in agents.STATIONS.items()})
    asyncio.run(agents.main(*smol))
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(shown("agents").splitlines())


def test_sequential_monte_carlo(gpt):
    model, tokenizer = gpt
    ban = sequential_monte_carlo.without("e", tokenizer)
    state = sequential_monte_carlo.particles(model, tokenizer.encode("Last night I"), ban, 4, 5)
    assert "e" not in "".join(tokenizer.batch_decode(fd.completions(state)))
    # Both openings are as likely, but after 1 the banned 2 takes nine tenths: given the ban, 1 opens one time in ten.
    chain = toys.markov(torch.tensor([[0.5, 0.5, 0], [0.05, 0.05, 0.9], [0.5, 0.5, 0]]).log())
    state = sequential_monte_carlo.particles(chain, [2], fd.suppress_tokens([2]), 2000, 3)
    share = (state.extras["log_weight"].softmax(0) * state.new_ids[:, 0]).sum()
    assert share == pytest.approx(1 / 11, abs=0.03)


def test_guidance(gpt):
    model, tokenizer = gpt
    prompts = tokenizer(["A dragon flew over Paris. The people", "The people"]).input_ids
    plain = greedy(model, prompts, 5)
    assert [guidance.guided(model, *prompts, scale, 5) for scale in (1, 0)] == plain
    assert guidance.guided(model, *prompts, 3, 5) not in plain


def test_dola(gpt):
    module, tokenizer = real.load(real.DISTILGPT2)
    prompts = tokenizer(["The capital of France is", "Water"]).input_ids
    together = dola.decode(module, prompts, 4)
    assert together[1:] == dola.decode(module, prompts[1:], 4)
    assert together != greedy(gpt[0], prompts, 4)


def test_chat(smol):
    answers = chat.chat(*smol, ["What is the capital of France?", "And of Italy?"], 8)
    assert "Paris" in next(answers)
    with spies.tokens_run(smol[0].parts.module) as counts:
        assert "Rome" in next(answers)
    assert counts[0] < 20  # the first turn alone has more


def test_a_tools_replies_are_out_of_the_loss_and_the_ratio_starts_at_one(smol, monkeypatch):
    model, tokenizer = smol
    monkeypatch.setattr(tool_grpo, "GROUP", 2)
    state = tool_grpo.episodes(model, tool_grpo.chat_with_tools(tokenizer), seed=0)
    inserted = tokenizer.decode(state.new_ids[0][state.inserted_mask[0]])
    assert inserted == "\n<|im_start|>tool\n1776<|im_end|>\n<|im_start|>assistant\n"
    scored = fd.token_logprobs(model, state).where(state.generated_mask, 0)
    torch.testing.assert_close(state.record.processed_logprobs, scored, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_an_update_from_them_raises_the_reward(capsys):
    module, tokenizer = real.load(real.SMOLLM)
    tool_grpo.main(copy.deepcopy(module), tokenizer)
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"([\d.]+) (?:before|after)", output))
    assert after > before and output.splitlines()[:-1] == shown("tool_grpo").splitlines()[:-1]


def test_watermark(gpt):
    model, tokenizer = gpt
    tokens = watermark.write(model, tokenizer.encode("The city council met today"), watermark.watermark(42), 20)
    assert watermark.z_score(42, tokens, model.vocab_size) > 4 > watermark.z_score(43, tokens, model.vocab_size)


def test_whisper():
    module, processor = real.load(real.WHISPER)
    pieces = whisper.transcribe(fd.wrap(module), processor, whisper.read_wav(real.DATA / "weather.wav"))
    assert "walk to the park" in "".join(pieces)


def test_own_model(gpt):
    model = own_model.from_gpt2(real.load(real.DISTILGPT2)[0])
    prompts = gpt[1](["The meaning of life is", "Hello"]).input_ids
    assert greedy(model, prompts, 5) == greedy(gpt[0], prompts, 5)


@pytest.mark.slow
def test_distillation_lowers_the_divergence_on_other_topics():
    (student, tokenizer), teacher = real.load(real.SMOLLM), real.load(distillation.TEACHER)[0]
    before, after = distillation.main(copy.deepcopy(student), fd.optimize(fd.wrap(teacher)), tokenizer, steps=4)
    assert after < 0.9 * before


@pytest.mark.slow
def test_a_trained_head_guesses_some_tokens_on_other_topics(tmp_path, monkeypatch):
    module, tokenizer = real.load(real.SMOLLM)
    monkeypatch.setattr(draft_head, "TOPICS", "bees, rain, bread, chess, lava, sleep, trains, salt, maps, art")
    with torch.random.fork_rng():
        draft_head.train(module, tokenizer, rounds=1).save_pretrained(tmp_path)
    assert draft_head.acceptance(real.optimized(real.SMOLLM), tokenizer, fd.draft_head(tmp_path)) > 0.15


@pytest.mark.slow
def test_asynchronous_rl_raises_the_reward():
    module, tokenizer = real.load(real.SMOLLM)
    rewards = asyncio.run(async_rl.main(copy.deepcopy(module), tokenizer))
    assert sum(rewards[-6:]) > 2 * sum(rewards[:6])
