"""Asynchronous RL: the engine keeps sampling while gradients are computed, and stops only for each update."""

import asyncio
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import fdecode as fd

MODEL, GROUP = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
PROMPTS = {"My favourite thing is": 8, "The answer is": 12, "Yesterday I counted": 16}  # with the tokens that follow


async def actor(engine: fd.Engine, model: fd.Model, prompt: list[int], budget: int, groups: asyncio.Queue) -> None:
    step = partial(fd.sample_step, model, process=fd.top_p(0.95))
    while True:
        state = fd.init(model, [prompt] * GROUP, max_new_tokens=budget, record="support")
        await groups.put(fd.without_cache(await engine.run(step, state)))


def backward(model: fd.Model, tokenizer: PreTrainedTokenizerBase, state: fd.State) -> float:
    """The reward is the share of digits. The ratio corrects for tokens that older weights have sampled."""
    texts = fd.texts(state, tokenizer)
    reward = torch.tensor([[sum(map(str.isdigit, text)) / max(1, len(text))] for text in texts], device=state.device)
    advantage = (reward - reward.mean()) / (reward.std() + 1e-6)
    ratio = (fd.token_logprobs(model, state) - state.record.processed_logprobs).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    (-gain[state.generated_mask].mean()).backward()
    return reward.mean().item()


async def main(module: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, updates: int = 24) -> list[float]:
    model, optimizer = fd.optimize(fd.wrap(module), live=True), torch.optim.Adam(module.parameters(), lr=5e-5)
    groups, rewards = asyncio.Queue(maxsize=1), []
    async with fd.Engine(model) as engine, asyncio.TaskGroup() as tasks:
        actors = [
            tasks.create_task(actor(engine, model, tokenizer.encode(text), budget, groups))
            for text, budget in PROMPTS.items()
        ]
        for _ in range(updates):
            rewards.append(await asyncio.to_thread(backward, model, tokenizer, await groups.get()))
            async with engine.paused(keep_cache=True):  # rollouts under way go on from their caches
                optimizer.step()
            optimizer.zero_grad()
        for each in actors:
            each.cancel()
    print(f"mean reward: {sum(rewards[:6]) / 6:.2f} in the first 6 groups, {sum(rewards[-6:]) / 6:.2f} in the last 6")
    return rewards


if __name__ == "__main__":
    torch.manual_seed(0)
    asyncio.run(
        main(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), AutoTokenizer.from_pretrained(MODEL))
    )
