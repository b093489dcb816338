"""Best-first search over spans of text, for a story whose words start with one letter.

Every node keeps its state, so any of them can be expanded later. The tree still caches each token once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import fdecode as fd

MODEL = "distilbert/distilgpt2"


@dataclass
class Node:
    state: fd.State
    tokens: list[int]  # all that was written after the prompt
    value: float
    visits: int = 0

    def promise(self) -> float:
        """Its value, less a penalty that moves the search on from nodes that it has tried often."""
        return self.value - math.log1p(self.visits)


def children(model: fd.Model, node: Node, width: int, span: int, seed: int) -> list[fd.State]:
    # A node has stopped at the end of its span. A turn of no tokens reopens it, with its cache.
    state = fd.forward(model, fd.next_turn(node.state, [[]], max_new_tokens=span))
    forks = fd.select_rows(fd.reseed(state, seed), [0] * width)
    forks = fd.run(partial(fd.sample_step, model, process=fd.top_k(50)), forks)
    return [fd.select_rows(forks, [row]) for row in range(width)]


def search(
    model: fd.Model, prompt: list[int], reward: Callable[[list[int]], float], expansions: int, width: int, span: int
) -> list[Node]:
    """All the nodes of the tree, the root first."""
    nodes = [Node(fd.forward(model, fd.init(model, prompt, max_new_tokens=span, eos_token_id=[])), [], reward([]))]
    for expansion in range(expansions):
        node = max(nodes, key=Node.promise)
        node.visits += 1
        for state in children(model, node, width, span, seed=expansion):
            tokens = node.tokens + fd.completions(state)[0]
            nodes.append(Node(state, tokens, reward(tokens)))
    return nodes


def alliteration(tokenizer: PreTrainedTokenizerBase, letter: str, tokens: list[int]) -> float:
    """A point for each different word that starts with the letter, less a little for every token."""
    words = set(tokenizer.decode(tokens).lower().split())
    return sum(word.startswith(letter) for word in words) - 0.1 * len(tokens)


if __name__ == "__main__":
    model, tokenizer = fd.wrap(AutoModelForCausalLM.from_pretrained(MODEL)), AutoTokenizer.from_pretrained(MODEL)
    prompt, reward = tokenizer.encode("On the shore we saw"), partial(alliteration, tokenizer, "s")
    nodes = search(model, prompt, reward, expansions=25, width=8, span=4)
    print(f"The best of {len(nodes)} nodes:", tokenizer.decode(prompt + max(nodes, key=lambda node: node.value).tokens))
