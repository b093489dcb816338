"""Monte Carlo tree search over reasoning steps, one line each. Every node keeps its state, and no token runs twice."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import fdecode as fd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = """Q: Ann has 2 bags of 5 pears and eats 3. How many are left?\n2 * 5 = 10\n10 - 3 = 7\nAnswer: 7
Q: Bo has 3 jars of 3 nuts and finds 6. How many has he?\n3 * 3 = 9\n9 + 6 = 15\nAnswer: 15
Q: Cy has 5 boxes of 4 eggs and breaks 6. How many are left?\n"""
DEPTH, STEP_TOKENS = 4, 16


@dataclass
class Node:
    state: fd.State  # one row, whose completion is this step
    steps: list[str]
    children: list["Node"] = field(default_factory=list)
    visits: int = 0
    wins: float = 0.0

    @property
    def is_last(self) -> bool:
        return len(self.steps) == DEPTH or any(step.startswith("Answer") for step in self.steps)

    def bound(self, parent: "Node") -> float:
        """UCT: the mean reward, and a bonus for having been tried little."""
        return self.wins / self.visits + math.sqrt(math.log(parent.visits) / self.visits) if self.visits else math.inf

    def picture(self, indent: str = "") -> Iterator[str]:
        for child in self.children:
            branch, below = ("└─ ", "   ") if child is self.children[-1] else ("├─ ", "│  ")
            yield f"{indent}{branch}{child.steps[-1]}  ({child.wins:g}/{child.visits})"
            yield from child.picture(indent + below)


def expand(model: fd.Model, tokenizer: PreTrainedTokenizerBase, node: Node, width: int) -> list[Node]:
    """Sample next steps from the node's cache, and keep the different ones."""
    state = fd.forward(model, fd.next_turn(node.state, [[]], max_new_tokens=STEP_TOKENS))
    forks = fd.run(partial(fd.sample_step, model, process=fd.top_k(8)), fd.select_rows(state, [0] * width))
    rows = {text: row for row, text in enumerate(fd.texts(forks, tokenizer))}
    return [Node(fd.select_rows(forks, [row]), [*node.steps, text]) for text, row in rows.items()]


def search(
    model: fd.Model, tokenizer: PreTrainedTokenizerBase, reward: Callable[[list[str]], float], rounds: int, width: int
) -> Node:
    stop = fd.stop_strings("\n", tokenizer)
    root = Node(fd.init(model, tokenizer.encode(PROMPT), max_new_tokens=0, seed=0, stop=stop), [])
    for _ in range(rounds):
        # Select and expand down to an answer. The path stays in the tree, so a later round need not sample it again.
        path = [root]
        while not (node := path[-1]).is_last:
            node.children = node.children or expand(model, tokenizer, node, width)
            path.append(max(node.children, key=lambda child, node=node: child.bound(node)))
        won = reward(node.steps)
        for node in path:
            node.visits, node.wins = node.visits + 1, node.wins + won
    return root


def main(model: fd.Model, tokenizer: PreTrainedTokenizerBase) -> None:
    root = search(model, tokenizer, lambda steps: steps[-1] == "Answer: 14", rounds=12, width=4)
    print(PROMPT.splitlines()[-1], *root.picture(), sep="\n")


if __name__ == "__main__":
    module = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    main(fd.optimize(fd.wrap(module)), AutoTokenizer.from_pretrained(MODEL))
