"""Every private torch API that fdecode uses, so that a new torch release has one file to break.

Each group says what happens if torch takes it away.
"""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn
from torch._C import _functorch  # pyright: ignore[reportAttributeAccessIssue]
from torch.utils import _python_dispatch, _pytree

PyTree: TypeAlias = Any
"""Tensors in any nesting of tuples, lists, dicts and registered classes."""

TorchOperator: TypeAlias = torch._ops.OpOverload

# Pytrees. There is no fallback: `torch.func` and `torch.compile` read this registry and no other.
tree_flatten, tree_unflatten, tree_leaves = _pytree.tree_flatten, _pytree.tree_unflatten, _pytree.tree_leaves
tree_map, tree_map_only = _pytree.tree_map, _pytree.tree_map_only
register_pytree_node, AttributeKey = _pytree.register_pytree_node, _pytree.GetAttrKey

# `torch.func` transforms. There is no fallback, since nothing public tells whether one is active.
innermost_transform, transform_stack = _functorch.peek_interpreter_stack, _functorch.get_interpreter_stack
is_transformed, is_vmapped = _functorch.is_functorch_wrapped_tensor, _functorch.is_batchedtensor
unwrap = _functorch.get_unwrapped

# Attributes that `torch.nn` itself depends on. There is no fallback.
update_count = operator.attrgetter("_version")  # of a tensor's in-place updates
registries = operator.attrgetter("_parameters", "_buffers", "_modules")  # a module's own three dicts
COMPILED = "_compiled_call_impl"  # the attribute that `module.compile()` sets
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
hooks_in = operator.itemgetter(*HOOKS)
own_forward_hooks = operator.itemgetter("_forward_pre_hooks", "_forward_hooks")  # these two take a module's `vars`

# Contexts with no Python in them, which an interrupt cannot leave half entered. There is no fallback. The second spares
# each operator autograd's bookkeeping, as inference mode does, but its tensors can still be used in training.
inference_mode, below_autograd = torch._C._InferenceMode, torch._C._AutoDispatchBelowADInplaceOrView

# Tensor subclasses. These are what torch's guide to extending it prescribes, and have no fallback.
without_torch_function, make_wrapper_subclass = torch._C.DisableTorchFunctionSubclass, Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl

# Operators, which are looked up when called. Without oneDNN's, `optimize` keeps plain linear layers. Without the
# unfused attention, transformers models fail under `torch.func` alone.
onednn = SimpleNamespace(
    pack=lambda weight, rows: torch.ops.mkldnn._reorder_linear_weight(weight, rows),
    linear=lambda: torch.ops.mkldnn._linear_pointwise.default,
    memory=lambda packed: (torch.ops.mkldnn.data_ptr(packed), torch.ops.mkldnn._nbytes(packed)),
)

# Without these, `quantize` needs a compiler.
packed_integers = SimpleNamespace(
    int8_matmul=lambda *arguments: torch.ops.aten._weight_int8pack_mm(*arguments),
    int4_matmul=lambda *arguments: torch.ops.aten._weight_int4pack_mm_for_cpu(*arguments),
    pack_int4=lambda codes: torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1),
)


class OperatorWatcher(_python_dispatch.TorchDispatchMode):
    """Sees the operators that this thread runs. torch's own way in also sets flags that every thread reads.

    If this breaks, recording raises, and the model runs its own code.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it

    def __enter__(self) -> "OperatorWatcher":
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        torch._C._pop_torch_dispatch_stack(None)


dispatch_modes = torch._C._len_torch_dispatch_stack  # how many watch this thread. There is no fallback
to_copy, to_scalar = torch.ops.aten._to_copy, torch.ops.aten._local_scalar_dense  # what `.to` and `.item` run
softmax = torch.ops.aten._softmax


# What `nn.functional.grouped_mm` calls. If that changes, experts run on torch's kernel, and may get no CUDA graphs.
grouped_matmul = getattr(torch, "_grouped_mm", None)


def is_in_place(operator: TorchOperator) -> bool:
    return operator._schema.is_mutable


def unfused_attention(*arguments: object, **options: object) -> Float[Tensor, "..."]:
    return torch.ops.aten._scaled_dot_product_attention_math(*arguments, **options)[0]


def cpu_flash_attention(*arguments: object, **options: object) -> tuple[Float[Tensor, "..."], Float[Tensor, "..."]]:
    """SDPA's own kernel, which also gives the log of each softmax's denominator. There is no fallback."""
    return torch._scaled_dot_product_flash_attention_for_cpu(*arguments, **options)  # pyright: ignore


def dynamo_settings(**settings: object) -> AbstractContextManager[object]:
    """If this breaks, fusing fails, and CUDA graphs hold the plain operators."""
    import torch._dynamo

    return torch._dynamo.config.patch(settings)


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def persistent_buffers(layer: nn.Module) -> dict[str, Shaped[Tensor, "..."]]:
    """A layer's own buffers that a checkpoint holds. There is no fallback."""
    return {
        name: each for name, each in layer.named_buffers(recurse=False) if name not in layer._non_persistent_buffers_set
    }


def global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def global_forward_hooks() -> tuple[Any, Any]:
    return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


def uncompiled(module: object) -> object:
    """The module inside `torch.compile`'s wrapper. Falls back to the wrapper, which then counts as plain."""
    return getattr(module, "_orig_mod", module)


def inside_fsdp(module: object) -> object:
    """The module inside `FullyShardedDataParallel`. Falls back as `uncompiled` does."""
    return getattr(module, "_modules", {}).get("_fsdp_wrapped_module", module)


def is_sharded(module: object) -> bool:
    """Whether FSDP or DeepSpeed's ZeRO-3 manages it. Falls back to False, and `synced_gpus=True` must then be given."""
    if not isinstance(module, nn.Module):
        return False
    is_fsdp = any(vars(layer).get("_is_fsdp_managed_module") for layer in module.modules())
    return is_fsdp or any(hasattr(parameter, "ds_id") for parameter in module.parameters())


def is_sharding_hook(hook: object) -> bool:
    """Whether `fully_shard` has put it there. Falls back to False, and a sharded model's calls are then padded."""
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp._fully_shard.")


def stay_gathered(layer: Any) -> Callable[[], None]:
    """Have a unit of `fully_shard` keep its whole weights after a call. Returns the way back. There is no fallback."""
    state = layer._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    old = {group: group.post_forward_mesh_info for group in groups}
    for group in old:
        group.post_forward_mesh_info = None

    def undo() -> None:
        if not (state._is_root and state._auto_reshard_after_forward):  # torch has the root stay gathered anyway
            for group, mesh in old.items():
                group.post_forward_mesh_info = mesh

    return undo


def through_ddp(ddp: Any, twin: nn.Module, /, **named: PyTree) -> PyTree:
    """Call a twin of the module that `DistributedDataParallel` wraps, as that would. There is no fallback."""
    arguments, named = ddp._pre_forward(**named)
    return ddp._post_forward(twin(*arguments, **named))


_DYNAMIC_AXES = "_dynamo_weak_dynamic_indices" if torch.__version__ < "2.13" else "_dynamo_propagated_dynamic_indices"


def mark_dynamic_axes(tensor: Shaped[Tensor, "..."], axes: set[int]) -> None:
    """`maybe_mark_dynamic`, which cannot be called inside a graph. If dynamo ignores this, it builds more graphs."""
    setattr(tensor, _DYNAMIC_AXES, axes)
