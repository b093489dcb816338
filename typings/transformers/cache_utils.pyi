# The part of transformers' cache that fdecode builds on. Its own annotations leave these attributes undeclared.

from typing import Any

import torch
from torch import Tensor

class DynamicLayer:
    keys: Tensor | None
    values: Tensor | None
    is_initialized: bool
    is_sliding: bool
    is_compileable: bool
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]: ...
    def get_seq_length(self) -> int: ...
    def get_mask_sizes(self, query_length: int) -> tuple[int, int]: ...
    def get_max_length(self) -> int: ...

class LinearAttentionLayer:
    number_of_states: int
    conv_states: dict[int, Tensor]
    recurrent_states: dict[int, Tensor]
    recurrent_states_history: dict[int, list[Tensor]]
    conv_kernel_size: dict[int, int]
    is_conv_states_initialized: dict[int, bool]
    is_recurrent_states_initialized: dict[int, bool]
    has_previous_state: dict[int, bool]
    cumulative_length_linear: Tensor
    dtype: torch.dtype
    device: torch.device
    def __init__(self, number_of_states: int = 1) -> None: ...
    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None: ...
    def activate_past_recording(self, recurrent_states_to_keep: int = 0) -> None: ...

class DynamicSlidingWindowLayer(DynamicLayer): ...
class LinearAttentionAndFullAttentionLayer(LinearAttentionLayer, DynamicLayer): ...
class LinearAttentionAndSlidingWindowAttentionLayer(LinearAttentionLayer, DynamicSlidingWindowLayer): ...
class DummyLayer: ...

class Cache:
    layers: list[Any]
    layer_class_to_replicate: type | None

class DynamicCache(Cache):
    def __init__(self, *, config: Any = None) -> None: ...

class EncoderDecoderCache(Cache):
    def __init__(self, own: Cache, cross: Cache, /) -> None: ...
