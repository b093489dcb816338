"""Count what a model is asked to do, which guards speed without a clock."""

import contextlib
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@contextlib.contextmanager
def calls_to(module):
    """The keyword arguments of each call (with the positional ones under their indices)."""
    calls = []
    handle = module.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append({**dict(enumerate(args)), **kwargs}), with_kwargs=True
    )
    try:
        yield calls
    finally:
        handle.remove()


def query_lengths(calls):
    """How many positions each call ran."""
    names = ("decoder_input_ids", "input_ids", "inputs_embeds", 0)
    return [next(call[name] for name in names if call.get(name) is not None).shape[1] for call in calls]


class Memory(TorchDispatchMode):
    """Watches torch's operators, so it needs to know nothing of how a cache is kept."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()
        self.attention_reads = 0  # the elements given to batched matmuls and to fused attention

    @property
    def live_bytes(self):
        """Of the tensors that were made while it watched, and still exist."""
        return sum(storage.nbytes() for storage in self.storages)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        made = {leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)}
        self.storages |= made - {tensor.untyped_storage() for tensor in given}
        if "bmm" in func.name() or "attention" in func.name():
            self.attention_reads += sum(tensor.numel() for tensor in given)
        return result
