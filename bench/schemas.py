"""How many JSON schemas build, and whether what a grammar ends is valid: `python -m bench.schemas FOLDER`."""

import json
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import jsonschema
import torch
import transformers

import fdecode as fd

SAMPLES, BUDGET = 8, 400


def closing_model(tokenizer: transformers.PreTrainedTokenizerBase) -> fd.Model:
    """It says anything, but leans to tokens that close a string, an array or an object, so that most samples end."""
    logits = torch.zeros(len(tokenizer))
    logits[[tokenizer.encode(text)[0] for text in ('"', '",', "]", "}", ",")]] = 10
    return fd.Model(lambda ids, *_: (logits.expand(*ids.shape, -1), ()), vocab_size=len(logits))


def main(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, counts = closing_model(tokenizer), Counter[str]()
    start = fd.init(model, [[1]] * SAMPLES, max_new_tokens=BUDGET, seed=0, eos_token_id=tokenizer.eos_token_id)
    for path in sorted(folder.glob("*.json")):
        schema, grammar = json.loads(path.read_bytes()), None
        counts["schemas"] += 1
        for lenient in (False, True):
            try:
                grammar = fd.json_schema(schema, tokenizer, lenient=lenient)
                counts["built, lenient" if lenient else "built"] += 1
            except fd.DecodeError as error:
                print(f"{path.name}, {lenient=}: {error}", file=sys.stderr)
        if grammar is None:
            continue
        try:
            done = fd.run(partial(fd.sample_step, model, process=grammar), start)
        except fd.DecodeError as error:
            print(f"{path.name}: {error}", file=sys.stderr)
            done = error.state
        counts.update(f"samples that end by {fd.Finish(reason).name}" for reason in done.finish_reason.tolist())
        validator = jsonschema.validators.validator_for(schema)(schema)
        ended = fd.texts(fd.select_rows(done, done.finish_reason == fd.Finish.EOS), tokenizer)
        counts["valid"] += sum(validator.is_valid(json.loads(text)) for text in ended)
    print(json.dumps(counts, indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
