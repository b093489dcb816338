"""`generate` as transformers' `custom_generate` function."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from fdecode.api.generate.generate import generate
from fdecode.api.generate.options import APPLIED_BY_TRANSFORMERS, GenerationConfig
from fdecode.api.generate.streaming import AfterPrompts, ending
from fdecode.core.base.torch_internals import PyTree
from fdecode.extend import TensorLike


def custom_generate(
    model: nn.Module,
    input_ids: Int[Tensor, "rows length"],
    logits_processor: Sequence[Callable[..., Float[Tensor, "rows vocab"]]],
    stopping_criteria: Sequence[Callable[..., Bool[Tensor, "rows"]]],
    generation_config: GenerationConfig,
    seed: TensorLike | None = None,
    **inputs: object,  # `attention_mask` must stay unnamed, or transformers takes it away before it prepares the rest
) -> Int[Tensor, "_ _"] | Mapping[str, PyTree]:
    """Pass this as `custom_generate=` to a transformers model's `generate`, or to a `pipeline`, to decode with fdecode.

    transformers has already built its own processors and criteria, so those are the ones that run. It passes no
    `tokenizer` or `assistant_model` to this hook, and images cannot come through it.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> gpt2 = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12)).eval()
    >>> gpt2.generate(torch.tensor([[1, 2]]), max_new_tokens=3, custom_generate=fd.custom_generate).shape
    torch.Size([1, 5])
    """
    from fdecode.hf.generate import hook

    withheld, beams = hook.withheld("streamer", "synced_gpus"), int(generation_config.num_beams or 1)
    with ending(withheld["streamer"]):
        options = dict.fromkeys(APPLIED_BY_TRANSFORMERS) | {"synced_gpus": withheld["synced_gpus"]}
        options["token_healing"] = None  # transformers has done that too
        options["streamer"] = withheld["streamer"] and AfterPrompts(withheld["streamer"])
        options |= {"eos_token_id": [], "pad_token_id": generation_config.pad_token_id}  # only the criteria end a row
        if beams == 1:  # the rows have been repeated already
            options["num_return_sequences"] = 1
        if generation_config.penalty_alpha:  # contrastive search reads `top_k` itself
            options["top_k"] = generation_config.top_k
        module, inputs = hook.with_adapters(model, inputs, len(input_ids))
        given = hook.model_inputs(model, input_ids, inputs, beams) | options
        output = generate(module, None, generation_config, logits_processor, stopping_criteria, **given, seed=seed)
    return hook.as_transformers_output(model, output, cast(PyTree, inputs.get("encoder_outputs")))
