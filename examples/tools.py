"""Rows that call a tool: each leaves the batch while its call runs, and joins again with its cache."""

import re
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import fdecode as fd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHOTS = """Q: What is 12 times 34?
A: 12 * 34 = 408, so it is 408.
Q: Multiply 7 by 86.
A: 7 * 86 = 602, so it is 602.
"""
CALL = re.compile(r"(\d+) \* (\d+) =$")


def multiply(left: str, right: str) -> str:
    return f" {int(left) * int(right)},"


def answer(
    model: fd.Model, tokenizer: PreTrainedTokenizerBase, questions: list[str], max_new_tokens: int = 40
) -> list[str]:
    prompts = tokenizer([f"{SHOTS}Q: {question}\nA:" for question in questions]).input_ids
    state = fd.init(model, prompts, max_new_tokens=max_new_tokens, stop=fd.stop_strings("\n", tokenizer))
    state = fd.with_extras(state, question=range(len(questions)))
    answers, paused = {}, {}
    with ThreadPoolExecutor() as pool:
        while state.batch_size or paused:
            state, staying = fd.greedy_step(model, state), []
            for row, text in enumerate(tokenizer.decode(tokens) for tokens in fd.completions(state)):
                if state.finished[row]:
                    answers[int(state.extras["question"][row])] = text.strip()
                elif call := CALL.search(text):
                    paused[pool.submit(multiply, *call.groups())] = fd.select_rows(state, [row])
                else:
                    staying.append(row)
            # Wait for a tool only if there is nothing else to do.
            ready, _ = wait(paused, timeout=0 if staying else None, return_when=FIRST_COMPLETED)
            back = [fd.append(paused.pop(call), [tokenizer.encode(call.result())]) for call in ready]
            state = fd.concat_rows([fd.select_rows(state, staying), *back])
    return [answers[index] for index in range(len(questions))]


if __name__ == "__main__":
    model = fd.optimize(fd.wrap(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")))
    questions = ["What is 4821 times 377?", "Multiply 9 by 58.", "What is 61 times 73?"]
    print(*answer(model, AutoTokenizer.from_pretrained(MODEL), questions), sep="\n")
