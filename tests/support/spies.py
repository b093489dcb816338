"""Count what a model is asked to do, which guards speed without a clock."""

import contextlib
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fdecode as fd
from fdecode.core.model.deferred import Deferred
from fdecode.tuning.step.program import Program


@contextlib.contextmanager
def calls_to(module):
    """The keyword arguments of each call (with the positional ones under their indices), packed calls included."""
    calls, call = [], torch.nn.Module.__call__

    def noting(layer, *args, **kwargs):
        if layer._parameters is module._parameters:  # a packed call goes to a shallow copy of it
            calls.append({**dict(enumerate(args)), **kwargs})
        return call(layer, *args, **kwargs)

    with mock.patch.object(torch.nn.Module, "__call__", noting):
        yield calls


def hooked_on(module):
    """A context in which its calls are padded, since someone can see them."""
    return module.register_forward_pre_hook(lambda *_: None)


@contextlib.contextmanager
def tokens_run(module):
    """How many tokens each call embeds, or gives a fast step, padding included. A hook would change the calls."""
    embedding, counts = module.get_input_embeddings(), []
    original = type(embedding)

    class Counting(original):
        def forward(self, ids, *others):
            counts.append(ids.numel())
            return super().forward(ids, *others)

    def run_on(program, batch, *others, run=Program._run_on, **named):
        counts.append(len(batch.ids))
        return run(program, batch, *others, **named)

    embedding.__class__ = Counting
    try:
        with mock.patch.object(Program, "_run_on", run_on):
            yield counts
    finally:
        embedding.__class__ = original


@contextlib.contextmanager
def layers_called():
    """The class of every module that is called."""
    called, call = [], torch.nn.Module.__call__

    def noting(layer, *args, **kwargs):
        called.append(type(layer))
        return call(layer, *args, **kwargs)

    with mock.patch.object(torch.nn.Module, "__call__", noting):
        yield called


def token_counts(calls):
    """How many tokens each call ran, in all its rows and with its padding."""
    names = ("decoder_input_ids", "input_ids", "inputs_embeds", 0)
    return [next(call[name] for name in names if call.get(name) is not None).shape[:2].numel() for call in calls]


class Memory(TorchDispatchMode):
    """Watches torch's operators, so it needs to know nothing of how a cache is kept."""

    def __init__(self, *, peaks=False):
        super().__init__()
        self.peaks = peaks
        self.storages = weakref.WeakSet()
        self.peak_bytes = self.made_bytes = 0  # the most that were live at once, and all that were ever made
        self.attention_reads = 0  # the elements given to batched matmuls and to fused attention

    @property
    def live_bytes(self):
        """Of the tensors that were made while it watched, and still exist."""
        return sum(storage.nbytes() for storage in self.storages)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given, made = _dense_in((args, kwargs)), {leaf.untyped_storage() for leaf in _dense_in(result)}
        if made := made - {tensor.untyped_storage() for tensor in given}:
            self.storages |= made
            self.made_bytes += sum(storage.nbytes() for storage in made)
            self.peak_bytes = max(self.peak_bytes, self.live_bytes) if self.peaks else 0
        if any(name in func.name() for name in ("bmm", "matmul", "attention")):
            self.attention_reads += sum(tensor.numel() for tensor in given)
        if "sampled_addmm" in func.name():  # it reads a key, and later a value, for each entry
            self.attention_reads += 2 * args[0]._nnz() * args[1].shape[1]
        return result


def _dense_in(tree):
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and not isinstance(leaf, Deferred))
    return [each for each in tensors if each.layout is torch.strided]


def cache_bytes(make_states):
    """What is freed when the states let go of their caches."""
    with Memory() as memory:
        states = make_states()
    before, states = memory.live_bytes, [fd.without_cache(state) for state in states]
    return before - memory.live_bytes


def bytes_in(state):
    """Of the storages that a state holds, if its cache is a tree of tensors."""
    storages = {leaf.untyped_storage() for leaf in tree_leaves(state.cache.kv) if isinstance(leaf, torch.Tensor)}
    return sum(storage.nbytes() for storage in storages)
