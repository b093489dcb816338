"""On-policy distillation: the student samples, and learns what the teacher would have said at each of its tokens."""

from functools import partial

import torch
from jaxtyping import Float
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import fdecode as fd

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
TOPICS = ["the moon", "bees", "rain", "bread", "chess", "lava", "sleep", "trains", "salt", "whales", "maps", "glass"]
HELD_OUT = ["tea", "bridges", "owls", "snow"]


def divergence(student: fd.TokenSlice, teacher: fd.TokenSlice) -> Float[torch.Tensor, "n"]:
    """The KL divergence of the student from the teacher, over the whole vocabulary."""
    own, wanted = student.logits.log_softmax(-1), teacher.logits.log_softmax(-1)
    return (own.exp() * (own - wanted)).sum(-1)


def loss_on(
    topics: list[str], student: fd.Model, teacher: fd.Model, tokenizer: PreTrainedTokenizerBase, seed: int
) -> Float[torch.Tensor, ""]:
    chats = [[{"role": "user", "content": f"Tell me one fact about {topic}."}] for topic in topics for _ in range(4)]
    state = fd.init(student, **fd.Chat(tokenizer).inputs(chats), max_new_tokens=16, seed=seed)
    state = fd.run(partial(fd.sample_step, student), state)
    return fd.map_tokens(divergence, state, student, teacher)[state.generated_mask].mean()


def main(
    module: PreTrainedModel, teacher: fd.Model, tokenizer: PreTrainedTokenizerBase, steps: int = 12
) -> list[float]:
    student, optimizer = fd.optimize(fd.wrap(module), live=True), torch.optim.Adam(module.parameters(), lr=3e-5)
    held_out = []
    for step in range(steps + 1):
        if step % 4 == 0:
            with torch.no_grad():
                held_out.append(loss_on(HELD_OUT, student, teacher, tokenizer, seed=0).item())
            print(f"step {step}: KL {held_out[-1]:.2f} on other topics")
        if step < steps:
            loss_on(TOPICS[step % 3 :: 3], student, teacher, tokenizer, seed=step).backward()
            optimizer.step()
            optimizer.zero_grad()
    return held_out


if __name__ == "__main__":
    load = partial(AutoModelForCausalLM.from_pretrained, dtype="float32")
    # A snapshot builds no graph, so the teacher needs no freezing.
    main(load(STUDENT), fd.optimize(fd.wrap(load(TEACHER))), AutoTokenizer.from_pretrained(STUDENT))
