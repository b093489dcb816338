"""CUDA's graphs, streams and events for the stand-in. With them it counts as CUDA, and runs Triton's interpreter.

A graph is the operators that its capture saw, and a replay runs them on the same memory. As on a GPU:

- A capture runs nothing. It raises at a read on the host, and at a copy from it.
- A graph keeps no memory alive but its own. Where a GPU would read what is left there, this raises.
- A replay spoils the memory of the other graphs in its pool, and a copy to the host is garbage until it is waited for.
"""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from jaxtyping import Shaped
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from bench.gpu import interpreter, stand_in

log: list[str] = []  # "capture", "replay", "wait for an event" and the like, as they happen


class _Place(NamedTuple):
    """Where a tensor was. It does not keep that memory alive."""

    storage: weakref.ref[torch.UntypedStorage]
    layout: tuple[int, torch.Size, tuple[int, ...]]
    dtype: torch.dtype

    def tensor(self) -> Shaped[Tensor, "..."]:
        if (storage := self.storage()) is None:
            raise RuntimeError("A graph reads memory that has been freed.")
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.layout)


def _placed(tensor: Shaped[Tensor, "..."]) -> SimpleNamespace:
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return SimpleNamespace(place=_Place(weakref.ref(tensor.untyped_storage()), layout, tensor.dtype))


def _spoil(tensor: Shaped[Tensor, "..."]) -> None:
    tensor.untyped_storage().fill_(255)  # NaN, or -1


class CUDAGraph:
    def __init__(self) -> None:
        self.calls: list[tuple[Any, Any, list[Shaped[Tensor, "..."]]]] = []
        self.own: dict[int, Shaped[Tensor, "..."]] = {}  # by the address of their memory
        self.pool: weakref.WeakSet[CUDAGraph] = weakref.WeakSet()

    def record(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """It runs the operator, to learn the shapes of its results, but writes no memory from before the capture."""
        given = {each.untyped_storage().data_ptr() for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
        written = kwargs.get("out", args[0]) if operator._schema.is_mutable else None
        is_outside = isinstance(written, Tensor) and written.untyped_storage().data_ptr() not in self.own
        result = written if is_outside else operator(*args, **kwargs)
        results = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        new = [each for each in results if each.untyped_storage().data_ptr() not in given]
        self.own |= {each.untyped_storage().data_ptr(): each for each in new}
        if new or written is not None:  # anything else is a view
            self.calls.append((operator, tree_map_only(Tensor, _placed, (args, kwargs)), results if new else []))
        return result

    def replay(self) -> None:
        log.append("replay")
        for tensor in (each for graph in self.pool for each in graph.own.values()):
            _spoil(tensor)
        with torch._C._DisableTorchDispatch(), torch.autocast("cpu", enabled=False):
            for operator, given, results in self.calls:
                args, kwargs = tree_map_only(SimpleNamespace, lambda each: each.place.tensor(), given)
                for into, values in zip(results, tree_leaves(operator(*args, **kwargs)), strict=False):
                    into.copy_(values)


class Stream:
    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.copies: list[tuple[Shaped[Tensor, "..."], Shaped[Tensor, "..."]]] = []  # to the host, and their values

    def wait_stream(self, other: "Stream") -> None:
        log.append("wait for a stream")

    def record_event(self) -> SimpleNamespace:
        copies, self.copies = self.copies, []

        def synchronize() -> None:
            log.append("wait for an event")
            stand_in.note_wait("an event")
            for into, values in copies:
                into.copy_(values)

        return SimpleNamespace(synchronize=synchronize)


_default, _local = Stream(), threading.local()


def current_stream(device: object = None) -> Stream:
    return getattr(_local, "stream", _default)


@contextlib.contextmanager
def stream(chosen: Stream) -> Iterator[None]:
    before, _local.stream = current_stream(), chosen
    try:
        yield
    finally:
        _local.stream = before


@contextlib.contextmanager
def graph(captured: CUDAGraph, pool: weakref.WeakSet[CUDAGraph], on: Stream, capture_error_mode: str) -> Iterator[None]:
    log.append("capture")
    captured.pool, stand_in.thread.capturing = pool, captured
    pool.add(captured)
    try:
        with stream(on):
            yield
    finally:
        stand_in.thread.capturing = None
        for tensor in captured.own.values():
            _spoil(tensor)


def copy_later(values: Shaped[Tensor, "..."]) -> Shaped[Tensor, "..."]:
    _spoil(into := torch.empty_like(values))
    current_stream().copies.append((into, values.clone()))
    return into


@contextlib.contextmanager
def as_cuda() -> Iterator[torch.device]:
    """In this context, the stand-in has all of that. The interpreter takes about a tenth of a second for a step."""
    interpreter.mend()
    device, backend = stand_in.device(), getattr(torch, stand_in.NAME)
    own = {"CUDAGraph": CUDAGraph, "Stream": Stream, "graph_pool_handle": weakref.WeakSet, "copy_later": copy_later}
    own |= {"current_stream": current_stream, "stream": stream, "graph": graph, "device": contextlib.nullcontext}
    own |= {"empty_cache": lambda: log.append("empty the cache")}
    vars(backend).update(own)
    try:
        yield device
    finally:
        for name in own:
            delattr(backend, name)


@contextlib.contextmanager
def counting() -> Iterator[Counter[str]]:
    """The entries that the block adds to the log, once it has ended."""
    counts, start = Counter[str](), len(log)
    yield counts
    counts.update(log[start:])
