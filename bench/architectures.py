"""How fast a hybrid and a mixture of experts use their weights, beside a dense model of the same width."""

from collections.abc import Iterator
from functools import partial

import torch

import fdecode as fd
from bench.checkpoints import with_random_weights
from bench.gpu.shapes import SHAPES, prompts
from bench.harness import Row, race

PROMPT, STEPS = 512, 64
_COMMON = {"vocab_size": 512, "hidden_size": 1024, "num_hidden_layers": 8, "tie_word_embeddings": False}
_ATTENTION = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
KINDS = {
    "dense": {"model_type": "qwen3", "intermediate_size": 3072, **_ATTENTION},  # as Qwen3 0.6B
    "Qwen3.5": SHAPES["Qwen3.5 0.8B"],
    "Qwen3-MoE": SHAPES["Qwen3 30B-A3B"] | _ATTENTION | {"moe_intermediate_size": 384},
}


def rows(repeats: int) -> Iterator[Row]:
    modules = {name: with_random_weights(shape | _COMMON, torch.float32) for name, shape in KINDS.items()}
    found: dict[str, Row] = {name: {"model": name} for name in KINDS}
    for suffix, make in (("", fd.optimize), (", 4 bits", partial(fd.quantize, bits=4))):
        models = {name: make(fd.wrap(module)) for name, module in modules.items()}
        for case, runner in (("decode step", _decoding), ("prefill", _prefill)):
            timings = race({name: runner(model) for name, model in models.items()}, repeats)
            for name, row in found.items():
                share = _used(modules[name]) / _used(modules["dense"]) * timings[name].speedup_over(timings["dense"])
                row[case + suffix] = f"{share:.2f}"
    yield from list(found.values())[1:]


def _used(module: torch.nn.Module) -> float:
    """The weights that a token is multiplied by."""
    chosen = getattr(module.config, "num_experts_per_tok", 0) / getattr(module.config, "num_experts", 1)
    matrices = ((name, each) for name, each in module.named_parameters() if each.ndim > 1 and "embed" not in name)
    return sum(each.numel() * (chosen if "experts" in name else 1) for name, each in matrices)


def _start(model: fd.Model, length: int) -> fd.State:
    return fd.init(model, prompts(1, length, model.device), max_new_tokens=STEPS + 1, eos_token_id=[], seed=0)


def _decoding(model: fd.Model) -> partial[fd.State]:
    return partial(fd.run, partial(fd.sample_step, model), fd.forward(model, _start(model, 32)))


def _prefill(model: fd.Model) -> partial[fd.State]:
    return partial(fd.forward, model, _start(model, PROMPT))
