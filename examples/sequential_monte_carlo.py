"""Sequential Monte Carlo: sample text without the letter "e", weighted as the model would have written it.

A ban alone favours openings that lead to dead ends. Here each particle is weighted by the probability that the ban
took from it, and the poor ones are replaced by copies of the good.
"""

import torch
from jaxtyping import Bool
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import fdecode as fd

MODEL = "distilbert/distilgpt2"


def particles(
    model: fd.Model, prompt: list[int], ban: fd.Processor, count: int = 16, max_new_tokens: int = 24
) -> fd.State:
    """The last state, with each particle's `log_weight` in its extras."""
    state = fd.forward(model, fd.init(model, prompt, max_new_tokens=max_new_tokens, seed=0))
    state = fd.with_extras(fd.select_rows(state, [0] * count), log_weight=torch.zeros(count))
    while not state.finished.all():
        state = fd.forward(model, state)
        logits = ban(state.logits, state)
        kept = (logits.logsumexp(-1) - state.logits.logsumexp(-1)).masked_fill(state.finished, 0)
        state = fd.with_extras(state, log_weight=state.extras["log_weight"] + kept)
        if is_degenerate(state):
            state = resampled(state)
        state = fd.append(state, fd.sample(ban(state.logits, state), state))
    return state


def is_degenerate(state: fd.State) -> Bool[Tensor, ""]:
    """Whether the effective sample size is under half of the particles."""
    return 1 / state.extras["log_weight"].softmax(0).square().sum() < state.batch_size / 2


def resampled(state: fd.State) -> fd.State:
    """Each row draws its parent. The rows bring their caches, and copies draw apart from then on."""
    count, log_weight = state.batch_size, state.extras["log_weight"]
    parents = torch.searchsorted(log_weight.softmax(0).cumsum(0), fd.noise(state, 1, stream=1)[:, 0])
    mean = log_weight.logsumexp(0) - torch.tensor(count).log()
    return fd.with_extras(fd.select_rows(state, parents.clamp(max=count - 1)), log_weight=mean.expand(count))


def without(letter: str, tokenizer: PreTrainedTokenizerBase) -> fd.Processor:
    return fd.suppress_tokens([token for text, token in tokenizer.get_vocab().items() if letter in text.lower()])


if __name__ == "__main__":
    model, tokenizer = fd.wrap(AutoModelForCausalLM.from_pretrained(MODEL)), AutoTokenizer.from_pretrained(MODEL)
    state = particles(model, tokenizer.encode("Last night I"), without("e", tokenizer))
    print(tokenizer.decode(fd.completions(state)[state.extras["log_weight"].argmax()]))
