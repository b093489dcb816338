"""A hybrid and a mixture of experts beside llama.cpp, each loaded as the command line does."""

from collections.abc import Iterator
from functools import partial

import torch

import fdecode as fd
from bench import llama
from bench.checkpoints import DEPTHS, folder_of
from bench.gpu.shapes import prompts
from bench.harness import Row
from bench.meters import with_peak_memory
from fdecode.api.snapshots import Method, into_snapshot
from fdecode.hf.load import load
from fdecode.tuning.layers.experts import Stack

CPU = torch.device("cpu")


def rows(repeats: int) -> Iterator[Row]:
    for name in DEPTHS:
        for bits, kinds in llama.RIVALS.items():
            folder_of(name)
            model, peak = with_peak_memory(partial(snapshot_of, name, bits))
            facts = {"peak": peak, "size": model.weight_bytes, "spread": _spread(model)}
            for row in llama.beside_llama_cpp(name, model, bits, kinds[-1:], partial(prompts, device=CPU), repeats):
                yield row | facts
            del model


def snapshot_of(name: str, bits: int | None) -> fd.Model:
    """Unless it is quantized, it is in bfloat16, as llama.cpp's is."""
    return into_snapshot(load(str(folder_of(name)), CPU, "float32" if bits else "bfloat16")[0], Method(None, bits=bits))


def _spread(model: fd.Model) -> float | None:
    """The perplexity of the choices of experts in the worst layer, of a prompt's tokens or of those that it decodes."""
    module, found = model.parts.module, []

    def note(stack: Stack, given: tuple[torch.Tensor, ...], _: object) -> None:
        shares = given[1].flatten().bincount() / given[1].numel()
        found.append(float(torch.special.entr(shares).sum().exp()))

    decoded = fd.generate(model, prompts(8, 32, CPU), min_new_tokens=48, max_new_tokens=48, pad_token_id=0)[:, 32:]
    hooks = [layer.register_forward_hook(note) for layer in module.modules() if isinstance(layer, Stack)]
    for ids in (prompts(1, 512, CPU), decoded) if hooks else ():
        module(ids, logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    return min(found, default=None)


def render(records: list[Row]) -> str:
    lines = [llama.render(records), ""]
    for each in (each for each in records if each["bits"] == 4 and "share" in each):
        size, peak, spread = each["size"] / 1e9, each["peak"], each["spread"]
        lines += (
            [f"{each['model']} has {size:.2f} GB at 4 bits, and loading it takes {peak / 1e9:.2f} GB."] if peak else []
        )
        lines += [f"Its choices of experts have a perplexity of at least {spread:.0f}."] if spread else []
    return "\n".join(lines)
