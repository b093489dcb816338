"""Run a transformers model on packed tokens, through its attention interface."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import causal_mask_function
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from fdecode.core.cache.slots import Rows
from fdecode.core.forward.packed.attention import PackedCache
from fdecode.core.forward.packed.batch import Scoring
from fdecode.core.model.code import names_in_forward
from fdecode.hf.twin import Survey, shallow

_NAME = "fdecode_packed"


class CausalMask(NamedTuple):
    """What a layer is given in place of its mask. Some models name their window nowhere else."""

    window: int | None


class OtherMask:
    """It is refused only by a layer that is given it, since a model may build masks that no layer takes."""


def packed_twin(survey: Survey, cache: PackedCache) -> nn.Module:
    """The module, with the attention of `cache` in place of its own."""
    by_config: dict[int, dict[str, object]] = {}

    def changes(layer: Any) -> dict[str, object]:
        if id(config := layer.config) not in by_config:
            by_config[id(config)] = {
                "config": shallow(config, {"_attn_implementation_internal": _NAME}),
                _NAME: (cache, config._attn_implementation == "eager"),
            }
        return by_config[id(config)]

    return survey.twin(reads_attention_setting, changes)


def prepare_to_record(survey: Survey) -> None:
    """Have transformers add its idle hooks to the module. It would add them anew for every twin."""
    for layer in survey.layers:
        if isinstance(layer, PreTrainedModel) and layer._can_record_outputs and "capture_outputs" in _decorators(layer):
            maybe_install_capturing_hooks(layer)


def _decorators(layer: nn.Module) -> str:
    forward, names = type(layer).forward, []
    while forward is not None:
        names.append(forward.__code__.co_qualname)
        forward = getattr(forward, "__wrapped__", None)
    return " ".join(names)


def reads_attention_setting(layer: nn.Module) -> bool:
    return isinstance(layer, PreTrainedModel) or "ALL_ATTENTION_FUNCTIONS" in names_in_forward(type(layer))


def causal_mask(
    mask_function: Callable[..., Bool[Tensor, "..."]],
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: object,
) -> CausalMask | OtherMask:
    if mask_function is causal_mask_function:
        return CausalMask(None)
    if local_size is not None and not use_vmap:
        # A window and a chunk have the same size here, but differ in what the token just past it sees.
        query, keys = (torch.tensor(each, device="cpu") for each in (local_size, [0, 1, local_size, local_size + 1]))
        seen = mask_function(0, 0, query, keys)
        if seen.tolist() == [False, True, True, False]:
            return CausalMask(local_size)
    return OtherMask()


def scoring_of(
    queries: Rows,
    mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Float[Tensor, "_heads"] | None = None,
    is_causal: bool | None = None,
    position_ids: object = None,
    logits_to_keep: object = None,
    **others: object,
) -> Scoring:
    """What the arguments of an attention function say. Token types only trickle down to it through `**kwargs`."""
    biases = [name for name, each in others.items() if type(each) is Tensor and not name.endswith("token_type_ids")]
    if isinstance(mask, OtherMask):
        raise NotImplementedError("its mask is neither causal nor a sliding window")
    if not isinstance(mask, CausalMask) or biases:
        raise NotImplementedError("its attention takes a mask or a bias of its own making")
    return Scoring(queries.shape[3] ** -0.5 if scaling is None else scaling, mask.window, softcap, s_aux, dropout)


def _attention(
    layer: Any, query: Rows, key: Rows, value: Rows, attention_mask: object, **options: Any
) -> tuple[Float[Tensor, "1 tokens heads dim"], None]:
    (cache, is_eager), scoring = vars(layer)[_NAME], scoring_of(query, attention_mask, **options)
    scoring = scoring._replace(fused=False) if is_eager and torch.is_grad_enabled() else scoring
    return cache.attend(layer.layer_idx, query.transpose(1, 2), key, value, scoring), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, causal_mask)
