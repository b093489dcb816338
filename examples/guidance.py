"""Classifier-free guidance (Sanchez et al. 2023): push the text towards a prompt, and away from a neutral one."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import fdecode as fd

MODEL = "distilbert/distilgpt2"


def guided(
    model: fd.Model, prompt: list[int], neutral: list[int], scale: float = 1.5, max_new_tokens: int = 24
) -> list[int]:
    """The two prompts are two rows of one batch, so a step is one model call. Both rows take the same token."""
    state = fd.init(model, [prompt, neutral], max_new_tokens=max_new_tokens)
    while not state.finished.all():
        state = fd.forward(model, state)
        wanted, unwanted = state.logits.log_softmax(-1)
        scores = unwanted + scale * (wanted - unwanted)
        state = fd.append(state, fd.greedy(scores.expand(2, -1)))
    return fd.completions(state)[0]


if __name__ == "__main__":
    model, tokenizer = fd.wrap(AutoModelForCausalLM.from_pretrained(MODEL)), AutoTokenizer.from_pretrained(MODEL)
    prompts = tokenizer(["A dragon flew over Paris. The people", "The people"]).input_ids
    print(tokenizer.decode(guided(model, *prompts)))
