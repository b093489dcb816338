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
    messages, state = [], None
    for question in questions:
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template([messages], add_generation_prompt=True, return_dict=True)["input_ids"]
        if state is None:
            state = fd.init(model, ids, max_new_tokens=max_new_tokens)
        else:  # a template may rewrite old turns, so give it all: the cache is kept for what still matches
            state = fd.next_turn(state, ids, max_new_tokens=max_new_tokens, whole=True)
        state = fd.run(partial(fd.greedy_step, model), state)
        (answer,) = fd.texts(state, tokenizer)
        messages.append({"role": "assistant", "content": answer})
        yield answer


if __name__ == "__main__":
    model = fd.optimize(fd.wrap(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")))
    print("Ask a question on each line.", file=sys.stderr)
    for answer in chat(model, AutoTokenizer.from_pretrained(MODEL), map(str.strip, sys.stdin)):
        print(answer, flush=True)
