"""Ban phrases by backtracking: when one appears, rewind to where it began and choose another token there.

A list of banned ids cannot do this. A phrase has many spellings, and its first words are fine in other sentences.
"""

import re
from collections import defaultdict

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import fdecode as fd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, BANNED = "Begin a fairy tale.", ["once upon a time", "in a small village", "there lived"]


def without_phrases(
    model: fd.Model, tokenizer: PreTrainedTokenizerBase, state: fd.State, phrases: list[str]
) -> tuple[fd.State, list[str]]:
    """Greedy decoding of one row. Also returns the texts that it backed out of."""
    pattern = re.compile("|".join(map(re.escape, phrases)), re.IGNORECASE)
    banned, dead_ends = defaultdict(list), []  # for each completion so far, the tokens that must not follow it
    while not state.finished.all():
        process = fd.suppress_tokens(banned[tuple(fd.completions(state)[0])])
        state = fd.greedy_step(model, state, process=process)
        (tokens,) = fd.completions(state)
        if found := pattern.search(text := tokenizer.decode(tokens)):
            kept = next(n for n in reversed(range(len(tokens))) if len(tokenizer.decode(tokens[:n])) <= found.start())
            banned[tuple(tokens[:kept])].append(tokens[kept])
            state = fd.rewind(state, len(tokens) - kept)  # the cache of the kept tokens stays
            dead_ends.append(text)
    return state, dead_ends


def main(model: fd.Model, tokenizer: PreTrainedTokenizerBase) -> None:
    prompt = fd.Chat(tokenizer).inputs([{"role": "user", "content": PROMPT}])
    state, dead_ends = without_phrases(model, tokenizer, fd.init(model, **prompt, max_new_tokens=24), BANNED)
    print(*(f"not: {text}" for text in dead_ends), f"but: {fd.texts(state, tokenizer)[0]}", sep="\n")


if __name__ == "__main__":
    module = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    main(fd.optimize(fd.wrap(module)), AutoTokenizer.from_pretrained(MODEL))
