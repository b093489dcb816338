"""Decode from the mean distribution of two models, which run side by side under `vmap`."""

import torch
from jaxtyping import Float, Int
from torch.func import stack_module_state, vmap
from transformers import AutoModelForCausalLM, AutoTokenizer

import fdecode as fd

NAME, STEPS = "distilbert/distilgpt2", 8

# Members must share an architecture. Here the second is the first with noise in its weights.
tokenizer, members = AutoTokenizer.from_pretrained(NAME), [AutoModelForCausalLM.from_pretrained(NAME) for _ in range(2)]
torch.manual_seed(0)
for parameter in members[1].parameters():
    parameter.data = parameter.data + 0.01 * torch.randn_like(parameter)
stacked, _ = stack_module_state(members)
start = fd.init(fd.wrap(members[0]), **tokenizer("The best thing about winter is"), max_new_tokens=STEPS, seed=0)


def advance(params: dict[str, Float[torch.Tensor, "..."]], state: fd.State) -> fd.State:
    return fd.forward(fd.wrap(members[0], params=params), state)


def take(state: fd.State, tokens: Int[torch.Tensor, "batch"]) -> fd.State:
    return fd.append(state, tokens)


states = vmap(advance, in_dims=(0, None))(stacked, start)  # every tensor gains an axis for the members
for _ in range(STEPS):
    tokens = fd.greedy(states.logits.softmax(-1).mean(0))
    states = vmap(advance)(stacked, vmap(take, in_dims=(0, None))(states, tokens))

new_ids = states.new_ids[0, 0]
print(tokenizer.decode(new_ids))
