"""A tiny chat model in a folder, and ways to run the commands on it."""

import json

import torch
import transformers as hf

import fdecode as fd
from fdecode.cli.main import main
from fdecode.cli.terminal import printable
from tests.support.tokenizers import tokenizer_of

TOKENIZER = tokenizer_of("byte fallback")
LETTERS = range(TOKENIZER.convert_tokens_to_ids("▁"), len(TOKENIZER))
IDS = TOKENIZER.apply_chat_template([[{"role": "user", "content": "hi"}]], add_generation_prompt=True)["input_ids"]


def tiny_llama():
    """Its weights are whole 64ths, the same on every machine. It rarely says a byte or a special token."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=len(TOKENIZER), max_position_embeddings=200, eos_token_id=1, **sizes)
    module, generator = hf.LlamaForCausalLM(config).eval(), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for _, parameter in sorted(module.named_parameters()):
            parameter.copy_(torch.randint(-64, 65, parameter.shape, generator=generator) / 64)
        module.lm_head.weight[: LETTERS.start] = 0
    return module


def save_model(folder, *, tokenizer=(), **stored):
    """`tokenizer` and `stored` go into the tokenizer's config and the generation config."""
    tiny_llama().save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    for name, changes in (
        ("tokenizer_config.json", {"model_max_length": 200, **dict(tokenizer)}),
        ("generation_config.json", stored),
    ):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


def status_of(*arguments):
    try:
        return main([str(each) for each in arguments])
    except SystemExit as exit_:
        return exit_.code


def read(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda result: result["index"])


def by_the_library(model, **options):
    output = fd.generate(model, IDS, return_dict_in_generate=True, **{"max_new_tokens": 6} | options)
    return printable(fd.texts(output.state, TOKENIZER)[0])
