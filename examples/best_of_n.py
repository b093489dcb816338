"""Best of n: run the prompt once, sample n completions from its cache, and rank them."""

from functools import partial

from jaxtyping import Float
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fdecode as fd

MODEL = "distilbert/distilgpt2"


def ranked_samples(
    model: fd.Model, prompt: list[int], n: int = 8, max_new_tokens: int = 24
) -> tuple[fd.State, Float[Tensor, "n"]]:
    """The samples, best first, and the mean log-probability of each one's tokens."""
    state = fd.init(model, prompt, max_new_tokens=max_new_tokens, seed=0, record="logprobs")
    state = fd.select_rows(fd.forward(model, state), [0] * n)  # each copy gets its own random key
    state = fd.run(partial(fd.sample_step, model, process=fd.top_p(0.9)), state)
    scores, order = (state.record.raw_logprobs.sum(1) / state.new_length).sort(descending=True)
    return fd.select_rows(state, order), scores


if __name__ == "__main__":
    model, tokenizer = fd.wrap(AutoModelForCausalLM.from_pretrained(MODEL)), AutoTokenizer.from_pretrained(MODEL)
    state, scores = ranked_samples(model, tokenizer.encode("The old lighthouse keeper"))
    for score, tokens in zip(scores, fd.completions(state), strict=True):
        print(f"{score:.2f} {tokenizer.decode(tokens)!r}")
