"""A GRPO-style update: sample a group, and move towards the rows that beat the group's mean reward."""

from functools import partial

import torch
from jaxtyping import Float
from transformers import AutoModelForCausalLM, AutoTokenizer

import fdecode as fd

NAME, GROUP = "distilbert/distilgpt2", 24

module, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
model, optimizer = fd.wrap(module), torch.optim.Adam(module.transformer.h.parameters(), lr=2e-4)


def rollouts(seed: int) -> fd.State:
    state = fd.init(model, **tokenizer("My favourite number is"), max_new_tokens=4, seed=seed, record="logprobs")
    return fd.run(partial(fd.sample_step, model), fd.select_rows(fd.forward(model, state), [0] * GROUP))


def reward(state: fd.State) -> Float[torch.Tensor, "batch"]:
    """The number of digits."""
    return torch.tensor([float(sum(map(str.isdigit, text))) for text in fd.texts(state, tokenizer)])


ratios, before = [], reward(rollouts(seed=99)).mean()
for update in range(2):
    state = rollouts(seed=update)
    rewards = reward(state)
    advantage = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
    ratio = (fd.token_logprobs(model, state) - state.record.raw_logprobs).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    optimizer.zero_grad()
    (-gain[state.new_mask].mean()).backward()
    optimizer.step()
    ratios.append(ratio.detach())

after = reward(rollouts(seed=99)).mean()
print(f"mean reward {before:.2f} -> {after:.2f}")
