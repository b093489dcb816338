"""A loop of your own: take the best token when the model is sure, and sample when it is not."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import fdecode as fd

MODEL = "distilbert/distilgpt2"


def decode(
    model: fd.Model, tokenizer: PreTrainedTokenizerBase, prompts: list[str], max_new_tokens: int = 24, sure: float = 0.3
) -> list[list[int]]:
    state = fd.init(model, tokenizer(prompts).input_ids, max_new_tokens=max_new_tokens, seed=0)
    shortlist = fd.top_k(20)
    while not state.finished.all():
        state = fd.forward(model, state)
        is_sure = state.logits.softmax(-1).amax(-1) >= sure
        drawn = fd.sample(shortlist(state.logits, state), state)
        state = fd.append(state, torch.where(is_sure, fd.greedy(state.logits), drawn))
    return fd.completions(state)


if __name__ == "__main__":
    model, tokenizer = fd.wrap(AutoModelForCausalLM.from_pretrained(MODEL)), AutoTokenizer.from_pretrained(MODEL)
    print(tokenizer.batch_decode(decode(model, tokenizer, ["Once upon a", "The best way to learn a language is"])))
