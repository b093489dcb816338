"""A chat that keeps its cache: each turn runs only the tokens that are new."""

import sys
from collections.abc import Iterable, Iterator
from functools import partial

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import fdecode as fd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chat(
    model: fd.Model, tokenizer: PreTrainedTokenizerBase, questions: Iterable[str], max_new_tokens: int = 128
) -> Iterator[str]:
    """Yield the answer to each question."""
    template, state = fd.Chat(tokenizer), None
    for question in questions:
        messages = [{"role": "user", "content": question}]
        if state is None:
            state = fd.init(model, **template.inputs(messages), max_new_tokens=max_new_tokens)
        else:
            state = template.insert(state, [messages], max_new_tokens=max_new_tokens)
        state = fd.run(partial(fd.greedy_step, model), state)
        yield template.replies(state)[0]["content"]


if __name__ == "__main__":
    model = fd.optimize(fd.wrap(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")))
    print("Ask a question on each line.", file=sys.stderr)
    for answer in chat(model, AutoTokenizer.from_pretrained(MODEL), map(str.strip, sys.stdin)):
        print(answer, flush=True)
