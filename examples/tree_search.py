"""Depth-first search with `rewind`: write words that all start with one letter, and back out of dead ends."""

from collections.abc import Callable

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import fdecode as fd

MODEL = "distilbert/distilgpt2"


def search(model: fd.Model, state: fd.State, allowed: Callable[[list[int]], bool], width: int) -> list[int] | None:
    """The first full completion that `allowed` accepts, among each step's `width` likeliest tokens; or None."""
    untried = []  # the tokens still to try at each depth. One state, and so one cache, serves the whole tree
    while not state.finished.all():
        state = fd.forward(model, state)
        (path,) = fd.completions(state)
        untried.append([token for token in state.logits[0].topk(width).indices.tolist() if allowed([*path, token])])
        while not untried[-1]:
            untried.pop()
            if not untried:
                return None
            state = fd.rewind(state, 1)
        state = fd.append(state, [untried[-1].pop(0)])
    return fd.completions(state)[0]


def alliterate(
    model: fd.Model, tokenizer: PreTrainedTokenizerBase, prompt: str, letter: str, words: int = 5, width: int = 100
) -> str | None:
    def allowed(tokens: list[int]) -> bool:
        return tokenizer.decode(tokens[-1:]).startswith(f" {letter}") and tokens[-1] not in tokens[:-1]

    tokens = search(model, fd.init(model, tokenizer.encode(prompt), max_new_tokens=words), allowed, width)
    return None if tokens is None else tokenizer.decode(tokens)


if __name__ == "__main__":
    model, tokenizer = fd.wrap(AutoModelForCausalLM.from_pretrained(MODEL)), AutoTokenizer.from_pretrained(MODEL)
    print(alliterate(model, tokenizer, "On the shore we saw", "s"))
