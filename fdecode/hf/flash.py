"""Keep cross-attention right under transformers' flash attention.

That takes queries which are as many as the keys for self-attention, and drops those under the encoder's padding. Older
versions do so for any call of several tokens. Such calls are made with SDPA.
"""

from jaxtyping import Shaped
from torch import Tensor, nn
from transformers import PreTrainedConfig, modeling_flash_attention_utils

from fdecode.core.base.pytrees import tensors_in
from fdecode.core.base.tracing import is_traced
from fdecode.core.base.transfers import fetch
from fdecode.core.model.model import ModelInputs
from fdecode.core.model.params import with_params
from fdecode.hf.structure import parameter_names
from fdecode.hf.twin import shallow

_KNOWS_CROSS_ATTENTION = "is_causal" in parameter_names(modeling_flash_attention_utils._upad_input)


def would_misread(config: PreTrainedConfig, tokens: Shaped[Tensor, "batch query ..."], inputs: ModelInputs) -> bool:
    mask, query = inputs.get("encoder_attention_mask"), tokens.shape[1]
    if mask is None or query == 1 or "flash" not in (config._attn_implementation or ""):
        return False
    source = tensors_in([inputs.get("encoder_outputs"), inputs.get("encoder_hidden_states"), mask])[0].shape[1]
    return (query == source or not _KNOWS_CROSS_ATTENTION) and (is_traced() or not fetch(mask).all())


def with_sdpa(module: nn.Module) -> nn.Module:
    """A copy that shares the module's tensors and hooks."""
    copy = with_params(module, {})
    for attributes in map(vars, copy.modules()):
        if isinstance(config := attributes.get("config"), PreTrainedConfig):
            attributes["config"] = shallow(config, {"_attn_implementation_internal": "sdpa"})
    return copy
