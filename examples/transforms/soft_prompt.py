"""Tune a soft prompt until distilgpt2 says a given phrase."""

from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fdecode as fd

NAME, PHRASE = "distilbert/distilgpt2", " Purple otters love jazz"

module = AutoModelForCausalLM.from_pretrained(NAME).requires_grad_(False)
tokenizer, model = AutoTokenizer.from_pretrained(NAME), fd.wrap(module)
phrase = tokenizer(PHRASE, return_tensors="pt").input_ids
begin = partial(fd.init, model, max_new_tokens=phrase.shape[1], seed=0)

soft = module.get_input_embeddings()(tokenizer("Here is what I always say:", return_tensors="pt").input_ids)
optimizer = torch.optim.Adam([soft.requires_grad_()], lr=0.03)
for _ in range(200):
    logprobs = fd.token_logprobs(model, fd.append(begin(inputs_embeds=soft), phrase))
    if logprobs.exp().min() > 0.5:  # every token is now the model's first choice
        break
    optimizer.zero_grad()
    (-logprobs.sum()).backward()
    optimizer.step()

said = tokenizer.decode(fd.completions(fd.run(partial(fd.greedy_step, model), begin(inputs_embeds=soft)))[0])
print(said)
