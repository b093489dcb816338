"""`generate` as transformers' `custom_generate` function."""

from __future__ import annotations

from typing import Any

from jaxtyping import Int
from torch import Tensor

from fdecode.api.generate import generate
from fdecode.api.options import APPLIED_BY_TRANSFORMERS


def custom_generate(
    model: Any,
    input_ids: Int[Tensor, "rows length"],
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    seed: Any = None,
    **inputs: Any,  # `attention_mask` must stay unnamed, or transformers takes it away before it prepares the rest
) -> Any:
    """Pass this as `custom_generate=` to a transformers model's `generate`, or to a `pipeline`, to decode with fdecode.

    transformers has already built its own processors and criteria, so those are the ones that run. It passes no
    `streamer`, `tokenizer` or `assistant_model` to this hook, and images cannot come through it.
    """
    from fdecode.hf import hook

    options = dict.fromkeys(APPLIED_BY_TRANSFORMERS) | hook.split_criteria(stopping_criteria, input_ids.shape[1])
    beams = generation_config.num_beams or 1
    if beams == 1:  # the rows have been repeated already
        options["num_return_sequences"] = 1
    if generation_config.penalty_alpha:  # contrastive search reads `top_k` itself
        options["top_k"] = generation_config.top_k
    inputs = hook.model_inputs(model, input_ids, inputs, beams)
    output = generate(model, None, generation_config, **options, **inputs, logits_processor=logits_processor, seed=seed)
    return hook.as_transformers_output(model, output)
