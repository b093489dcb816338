"""DoLa (Chuang et al. 2023): prefer the tokens that the last layer likes more than an early layer does."""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import fdecode as fd

MODEL = "distilbert/distilgpt2"


def dola(head: torch.nn.Module, layers: list[int], plausible: float = 0.1) -> fd.Processor:
    """A processor. `head` maps a hidden state to logits, and `layers` are the early ones to choose from."""
    shortlist = fd.min_p(plausible)

    @torch.no_grad()
    def process(logits: Float[Tensor, "batch vocab"], state: fd.State) -> Float[Tensor, "batch vocab"]:
        rows, last = torch.arange(state.batch_size), state.record.positions.argmax(1)
        early = torch.stack([head(state.record.hidden_states[layer][rows, last]) for layer in layers]).log_softmax(-1)
        final = logits.log_softmax(-1)
        middle = torch.logaddexp(early, final) - torch.tensor(2).log()
        divergence = (early.exp() * (early - middle) + final.exp() * (final - middle)).sum(-1)  # Jensen-Shannon
        return shortlist(final, state) - early[divergence.argmax(0), rows]

    return process


def decode(module: PreTrainedModel, prompts: list[list[int]], max_new_tokens: int = 24) -> list[list[int]]:
    model = fd.wrap(module)
    head = torch.nn.Sequential(module.transformer.ln_f, module.lm_head)
    process = fd.chain(fd.repetition_penalty(1.2), dola(head, layers=[2, 4]))
    state = fd.init(model, prompts, max_new_tokens=max_new_tokens, record="hidden_states")
    return fd.completions(fd.run(partial(fd.greedy_step, model, process=process), state))


if __name__ == "__main__":
    module, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    print(tokenizer.batch_decode(decode(module, tokenizer(["The capital of France is"]).input_ids)))
