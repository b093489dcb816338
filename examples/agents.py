"""Concurrent agent episodes. While one waits for its tool, the others go on decoding, in one batch."""

import asyncio
import re
from functools import partial

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import fdecode as fd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHOTS = """Q: What is 12 times 34?
A: 12 * 34 = 408; so it is 408.
Q: How warm is it in Rome?
A: weather(Rome) = 21; so it is 21 degrees.
Q: What is 7 plus 86?
A: 7 + 86 = 93; so it is 93.
Q: How warm is it in Delhi?
A: weather(Delhi) = 33; so it is 33 degrees.
"""
QUESTIONS = ["How warm is it in Oslo?", "What is 48 times 37?", "How warm is it in Lima?", "What is 615 plus 278?"]
AS_TEXT = {"add_special_tokens": False, "split_special_tokens": True}  # a reply cannot spell a control token
STATIONS = {"Oslo": (4, 3.0), "Lima": (19, 1.5)}  # made-up degrees, and the seconds that each takes to answer


async def call_tool(text: str) -> str | None:
    """The reply to a text that ends in a call."""
    if call := re.search(r"(\d{1,9}) ([*+]) (\d{1,9}) =$", text):
        left, right = int(call[1]), int(call[3])
        return f" {left * right if call[2] == '*' else left + right};"
    if (call := re.search(r"weather\((\w+)\) =$", text)) and call[1] in STATIONS:
        degrees, seconds = STATIONS[call[1]]
        await asyncio.sleep(seconds)
        return f" {degrees};"
    return None


async def episode(engine: fd.Engine, model: fd.Model, tokenizer: PreTrainedTokenizerBase, question: str) -> fd.State:
    prompt, stop = tokenizer.encode(f"{SHOTS}Q: {question}\nA:"), fd.stop_strings(["=", "\n"], tokenizer)
    state = fd.init(model, prompt, max_new_tokens=32, stop=stop)
    while not state.finished.all():
        state = await engine.run(partial(fd.greedy_step, model), state)
        if reply := await call_tool(tokenizer.decode(fd.completions(state)[0])):
            state = fd.insert(state, [tokenizer.encode(reply, **AS_TEXT)])  # reopens the row
    return state


async def main(model: fd.Model, tokenizer: PreTrainedTokenizerBase) -> None:
    async with fd.Engine(model) as engine:
        for done in asyncio.as_completed([episode(engine, model, tokenizer, each) for each in QUESTIONS]):
            print(fd.texts(await done, tokenizer)[0].strip())
    print(f"{engine.stats.tokens_run} tokens run, {engine.stats.tokens_reused} reused")


if __name__ == "__main__":
    module = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    asyncio.run(main(fd.optimize(fd.wrap(module)), AutoTokenizer.from_pretrained(MODEL)))
