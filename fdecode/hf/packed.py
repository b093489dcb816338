"""Run a transformers model on packed tokens, through its attention interface and its recurrent layers' cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import causal_mask_function
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from fdecode.core.cache.slots import Rows
from fdecode.core.forward.packed.batch import Scoring
from fdecode.core.forward.packed.cache import PackedCache
from fdecode.hf.cache.bridge import LayerKind
from fdecode.hf.mixers import is_mixer, mixed
from fdecode.hf.structure import cache_keyword_of, reads_attention_setting
from fdecode.hf.twin import Survey, intercepted, shallow

_NAME = "fdecode_packed"


@dataclass(frozen=True)
class CausalMask:
    """What a layer is given in place of its mask. Some models name their window nowhere else."""

    window: int | None
    ndim, shape = 4, (1, 1, 0, 0)  # a model may hand its mask to an inner model, which looks at these

    __iter__ = None  # or Python would iterate over it without end

    def __getitem__(self, index: object) -> "CausalMask":
        """Layers that cache nothing may run only the last tokens, and cut their mask to those."""
        return self


class OtherMask:
    """It is refused only by a layer that is given it, since a model may build masks that no layer takes."""


def packed_twin(survey: Survey, kinds: Sequence[LayerKind], cache: PackedCache) -> nn.Module:
    """The module, with the attention and the recurrent states of `cache` in place of its own."""
    by_config: dict[int, dict[str, object]] = {}

    def changes(layer: Any) -> dict[str, object]:
        if not reads_attention_setting(layer):
            return intercepted(layer, partial(mixed, cache)) if recurs(layer, kinds) else {}
        if id(config := layer.config) not in by_config:
            by_config[id(config)] = {
                "config": with_settings(config, {"_attn_implementation_internal": _NAME}),
                _NAME: (cache, config._attn_implementation == "eager"),
            }
        return by_config[id(config)] | given_cache(layer, cache) if cache.packing.expands else by_config[id(config)]

    return survey.twin(is_replaced, changes)


def is_replaced(layer: nn.Module) -> bool:
    return reads_attention_setting(layer) or is_mixer(layer)


def recurs(mixer: nn.Module, kinds: Sequence[LayerKind]) -> bool:
    index = vars(mixer)["layer_idx"]
    return index < len(kinds) and kinds[index].recurrent_states > 0


def with_settings(config: PreTrainedConfig, settings: Mapping[str, object]) -> PreTrainedConfig:
    """A shallow copy. A vision-language model makes its masks from the config of its text model, so that is one too."""
    parts = {name: part for name in config.sub_configs if isinstance(part := vars(config).get(name), PreTrainedConfig)}
    own: dict[str, object] = {name: with_settings(part, settings) for name, part in parts.items()}
    if vars(config).get("use_bidirectional_attention") == "vision":  # an image's tokens never run in a packed call
        own["use_bidirectional_attention"] = None
    return shallow(config, own | dict(settings))


def given_cache(layer: nn.Module, cache: object) -> dict[str, object]:
    """The changes that hand a layer this cache. A whole model gets none, since it would ask for its rows' length."""
    if isinstance(layer, PreTrainedModel) or (keyword := cache_keyword_of(type(layer))) is None:
        return {}
    return intercepted(layer, lambda _, call, /, *arguments, **named: call(*arguments, **named | {keyword: cache}))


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


def causal_mask(
    mask_function: Callable[..., Bool[Tensor, "..."]],
    local_size: int | None = None,
    use_vmap: bool = False,
    attention_mask: object = None,
    **_: object,
) -> CausalMask | OtherMask:
    if isinstance(attention_mask, CausalMask):
        return attention_mask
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
    if not (skipped := len(cache.batch.ids) - query.shape[2]):
        return cache.attend(layer.layer_idx, query.transpose(1, 2), key, value, scoring), None
    queries = torch.constant_pad_nd(query, (0, 0, skipped, 0)).transpose(1, 2)  # it runs only the last tokens
    return cache.attend(layer.layer_idx, queries, key, value, scoring)[:, skipped:], None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, causal_mask)
