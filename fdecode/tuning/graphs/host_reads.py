"""Find what would break a capture before one begins, since a broken capture can spoil CUDA's state for a process."""

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.torch_internals import OperatorWatcher, PyTree, TorchOperator, tree_leaves

_INDEXING = ("aten.index.", "aten.index_put", "aten._index_put")
# To most operators a single number on the host is only an argument of the kernel. These send it first.
_SENDING = ("aten._to_copy.", "aten.copy_.", "aten.where.", *_INDEXING)


class NotCapturable(Exception):
    pass


class NoHostReads(OperatorWatcher):
    """In this context an operator raises if it would move values between the device and the host."""

    def __torch_dispatch__(
        self, func: TorchOperator, types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:
        result = func(*args, **(kwargs := kwargs or {}))
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, Tensor)]
        if not all(each.is_cpu for each in tensors) and _involves_host(func, args, kwargs, tensors):
            raise NotCapturable(f"its code moves values between the GPU and the host, in `{func}`")
        return result


def _involves_host(operator: TorchOperator, args: PyTree, kwargs: PyTree, tensors: list[Shaped[Tensor, "..."]]) -> bool:
    name = str(operator)
    if name.startswith("aten.lift_fresh"):  # as in `torch.tensor(values, device=device)`
        return True
    if any(each.is_cpu and (each.ndim or name.startswith(_SENDING)) for each in tensors):
        return True
    if name.startswith(_INDEXING):
        return any(each is not None and each.dtype is torch.bool for each in args[1])
    is_sized_by_values = torch.Tag.dynamic_output_shape in operator.tags and kwargs.get("output_size") is None
    return is_sized_by_values or torch.Tag.data_dependent_output in operator.tags
