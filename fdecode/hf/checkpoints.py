"""Refuse a checkpoint that does not fit its model. transformers makes up what is missing, and drops what is over."""

import re
from collections.abc import Collection
from typing import TypedDict

from transformers import PreTrainedModel

from fdecode.core.public import DecodeError

# Masks and tables that older code stored and today's computes, and the scales of a quantized KV cache.
_RECOMPUTED = re.compile(
    r"(attn|attention)\.(masked_)?bias$|mask$|inv_freq|(cos|sin)_cached|embed_positions|position_ids|_extra_state"
    r"|\.(q|k|v|kv|prob)_scale$"
)
LENIENT = {"output_loading_info": True, "ignore_mismatched_sizes": True}  # for `from_pretrained`, to get a report


class LoadReport(TypedDict):
    missing_keys: Collection[str]
    unexpected_keys: Collection[str]
    mismatched_keys: Collection[tuple[str, object, object]]  # each with its two shapes


def check_complete(module: PreTrainedModel, report: LoadReport) -> None:
    unexpected = report["unexpected_keys"]
    if misshapen := [key for key, _, _ in report["mismatched_keys"]]:
        raise DecodeError(f"Its config gives another shape to {some_of(misshapen)} than it has. Mend the config.")
    if missing := report["missing_keys"]:
        instead = f" It has {some_of(unexpected)} instead." if unexpected else ""
        is_compiled = any("_orig_mod." in key for key in unexpected)
        remedy = "Save `module._orig_mod`, not the compiled module" if is_compiled else "Save the whole model again"
        raise DecodeError(f"Its checkpoint lacks {some_of(missing)}, which would be random.{instead} {remedy}.")
    if dropped := _needed(module, unexpected):
        raise DecodeError(f"Its config has no place for {some_of(dropped)}, which would be left out. Mend the config.")


def some_of(keys: Collection[str]) -> str:
    return f"`{min(keys)}`" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")


def _needed(module: PreTrainedModel, unexpected: Collection[str]) -> list[str]:
    """Further layers, and further parts of its own. Text does not need the rest: an image tower, a value head."""
    own = module.state_dict().keys()
    layers = {layer for key in own if (layer := _layer_of(key))}
    # Layers that predict further tokens follow the last one in some checkpoints, and serve only to draft.
    has_draft_layers = getattr(module.config.get_text_config(decoder=True), "num_nextn_predict_layers", None)
    stacks = set() if has_draft_layers else {stack for stack, _ in layers}

    def is_needed(key: str) -> bool:
        layer = _layer_of(key)
        is_beside_a_weight = key.rpartition(".")[0] + ".weight" in own
        is_in_a_layer = layer is not None and (layer in layers or layer[0] in stacks)
        return (is_beside_a_weight or is_in_a_layer) and not _RECOMPUTED.search(key)

    # A checkpoint of the model without its head has no prefix.
    return [key for key in unexpected if is_needed(key) or is_needed(f"{module.base_model_prefix}.{key}")]


def _layer_of(key: str) -> tuple[str, int] | None:
    """The path of its stack of layers, and its place in that."""
    found = re.match(r"(.*?)\.([0-9]+)\.", key)
    return (found[1], int(found[2])) if found else None
