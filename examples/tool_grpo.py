"""Episodes with a calculator, and one GRPO update from them. Only what the model wrote is trained on."""

import copy
from functools import partial
from pathlib import Path

import torch
from jaxtyping import Float
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import fdecode as fd

MODEL, GROUP = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
PROBLEMS = [(48, 37), (61, 73)]
SHOT = [
    {"role": "user", "content": "What is 12 times 34?"},
    {"role": "assistant", "tool_calls": [{"function": {"name": "multiply", "arguments": {"a": 12, "b": 34}}}]},
    {"role": "tool", "content": "408"},
    {"role": "assistant", "content": "It is 408."},
]
Rewards = Float[torch.Tensor, "problems group"]


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def chat_with_tools(tokenizer: PreTrainedTokenizerBase) -> fd.Chat:
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = Path(__file__).with_name("tools.jinja").read_text()
    return fd.Chat(tokenizer, tools=[multiply])


def episodes(model: fd.Model, chat: fd.Chat, seed: int) -> fd.State:
    questions = [
        [*SHOT, {"role": "user", "content": f"What is {a} times {b}?"}] for a, b in PROBLEMS for _ in range(GROUP)
    ]
    state = fd.init(model, **chat.inputs(questions), max_new_tokens=48, seed=seed, record="support")
    must_call = chat.grammar(tool_choice="required", parallel_tool_calls=False)
    state = fd.run(partial(fd.sample_step, model, process=must_call), state)
    calls = [[call["function"] for call in reply.get("tool_calls", [])] for reply in chat.replies(state)]
    results = [[{"role": "tool", "content": multiply(**call["arguments"])} for call in own] for own in calls]
    return fd.run(partial(fd.sample_step, model), chat.insert(state, results, max_new_tokens=24))


def rewards(chat: fd.Chat, state: fd.State) -> Rewards:
    answers = [f"It is {a * b}." for a, b in PROBLEMS for _ in range(GROUP)]
    right = [answer == reply["content"] for reply, answer in zip(chat.replies(state), answers, strict=True)]
    return torch.tensor(right, device=state.device).float().view(-1, GROUP)


def update(model: fd.Model, optimizer: torch.optim.Optimizer, state: fd.State, reward: Rewards) -> None:
    advantage = ((reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-6)).view(-1, 1)
    ratio = (fd.token_logprobs(model, state) - state.record.processed_logprobs).exp()  # the grammar is replayed
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    optimizer.zero_grad()
    (-gain[state.generated_mask].mean()).backward()
    optimizer.step()


def main(module: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    model, chat = fd.optimize(fd.wrap(module), live=True), chat_with_tools(tokenizer)
    before = episodes(model, chat, seed=0)
    update(model, torch.optim.Adam(module.parameters(), lr=2e-5), before, rewards(chat, before))
    after = episodes(model, chat, seed=1)
    print(fd.texts(before, tokenizer, skip_special_tokens=False)[int(rewards(chat, before).argmax())])
    print(f"reward: {rewards(chat, before).mean():.2f} before, {rewards(chat, after).mean():.2f} after")


if __name__ == "__main__":
    main(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), AutoTokenizer.from_pretrained(MODEL))
