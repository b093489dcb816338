"""Multi-turn rollouts with a calculator, and one GRPO update from them. Only what the model wrote is trained on."""

import re
from functools import partial
from itertools import groupby

import torch
from jaxtyping import Float
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import fdecode as fd

MODEL, GROUP = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
SHOT = "Q: What is 12 times 34, plus 5?\nA: 12 * 34 = 408 and 408 + 5 = 413 so it is 413.\n"
PROBLEMS = [(48, 37, 9), (61, 73, 25)]
CALL = re.compile(r"(\d{1,9}) ([*+]) (\d{1,9}) =$")
Rewards = Float[torch.Tensor, "problems group"]


def calculator(text: str) -> str:
    """The reply to a text that ends in a call, or else nothing."""
    if not (call := CALL.search(text)):
        return ""
    left, right = int(call[1]), int(call[3])
    return f" {left * right if call[2] == '*' else left + right}"


def rollouts(model: fd.Model, tokenizer: PreTrainedTokenizerBase, seed: int) -> fd.State:
    prompts = tokenizer([f"{SHOT}Q: What is {a} times {b}, plus {c}?\nA:" for a, b, c in PROBLEMS]).input_ids
    stop, track = fd.stop_strings(["=", "\n"], tokenizer), {"entropy": fd.entropy}
    state = fd.init(model, prompts, max_new_tokens=32, seed=seed, stop=stop, record="logprobs", track=track)
    state = fd.select_rows(state, torch.arange(len(prompts)).repeat_interleave(GROUP))
    while not state.finished.all():
        state = fd.run(partial(fd.sample_step, model), state)
        replies = [calculator(tokenizer.decode(tokens)) for tokens in fd.completions(state)]
        state = fd.insert(state, tokenizer(replies, add_special_tokens=False).input_ids)  # reopens rows with a reply
    return state


def rewards(state: fd.State, tokenizer: PreTrainedTokenizerBase) -> Rewards:
    answers = [a * b + c for a, b, c in PROBLEMS for _ in range(GROUP)]
    right = [text.endswith(f"is {answer}.") for text, answer in zip(fd.texts(state, tokenizer), answers, strict=True)]
    return torch.tensor(right, device=state.device).float().view(-1, GROUP)


def update(model: fd.Model, optimizer: torch.optim.Optimizer, state: fd.State, reward: Rewards) -> None:
    advantage = ((reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-6)).view(-1, 1)
    ratio = (fd.token_logprobs(model, state) - state.record.raw_logprobs).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    optimizer.zero_grad()
    (-gain[state.generated_mask].mean()).backward()
    optimizer.step()


def main(module: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    model = fd.optimize(fd.wrap(module), live=True)
    before = rollouts(model, tokenizer, seed=0)
    update(model, torch.optim.Adam(module.parameters(), lr=2e-5), before, rewards(before, tokenizer))
    after = rollouts(model, tokenizer, seed=1)

    best = int(rewards(before, tokenizer).argmax())
    marked = zip(before.generated_mask[best].tolist(), fd.completions(before)[best], strict=False)
    for is_own, run in groupby(marked, key=lambda pair: pair[0]):
        print("model:" if is_own else "tool: ", tokenizer.decode([token for _, token in run]).strip())
    for name, state in (("before", before), ("after", after)):
        entropy = state.tracks["entropy"][state.generated_mask].mean()
        print(f"{name}: reward {rewards(state, tokenizer).mean():.2f}, entropy {entropy:.2f}")


if __name__ == "__main__":
    main(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), AutoTokenizer.from_pretrained(MODEL))
