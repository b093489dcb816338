"""One CUDA graph, and the fixed buffers that it reads and writes."""

import gc
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
import torch
from jaxtyping import Float, Int32, Int64, Shaped
from torch import Tensor

from fdecode.core.base.cuda import CAPTURING, Streams, cuda_of
from fdecode.core.base.transfers import send
from fdecode.core.forward.packed.batch import Batch
from fdecode.core.forward.packed.recurrence import PackedRecurrence
from fdecode.core.forward.packed.runner import Output
from fdecode.core.kernels.spans import SPAN, SpanPlan
from fdecode.tuning.graphs.states import FixedStates

Inputs: TypeAlias = Mapping[str, Shaped[Tensor, "_tokens ..."]]

MOST_TOKENS = 512  # with more, a GPU takes longer over its kernels than Python does to launch them
_LEAST_SPANS = 16  # that a graph has room for, for each token


class Tables(NamedTuple):
    """What attention and recurrent layers read in a graph."""

    addresses: dict[int, Int64[Tensor, "4"]]  # by layer
    plan: Int32[Tensor, "_"]
    states: FixedStates


class Extras(NamedTuple):
    """What a graph gives beside the logits, as in a `Batch`."""

    routes: bool = False
    layers: tuple[int, ...] = ()


NO_EXTRAS = Extras()


@runtime_checkable
class Forward(Protocol):
    """The model's code, on our attention kernel. It must read no value on the host."""

    def __call__(self, inputs: Inputs, tables: Tables, *, fused: bool, extras: Extras = NO_EXTRAS) -> Output: ...


def padded_size(tokens: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    power = 1 << (tokens - 1).bit_length()
    return power * 3 // 4 if tokens <= power * 3 // 4 else power


def room_for(plan: SpanPlan, size: int) -> int:
    """The spans of a graph that can follow the plan: each has a partial result, and 256 of the plan's numbers."""
    needed = max(plan.partials, -(-len(plan.numbers) // SPAN), size * _LEAST_SPANS)
    return 1 << (needed - 1).bit_length()


class Workspace:
    """What a model's graphs share, since only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        cuda = cuda_of(device)
        assert cuda is not None
        self.device, self.cuda, self.streams = device, cuda, Streams()
        self.graphs = weakref.WeakSet[object]()
        self.logits: dict[torch.dtype, Float[Tensor, "tokens vocab"]] = {}

    def output_like(self, logits: Float[Tensor, "tokens vocab"]) -> Float[Tensor, "tokens vocab"]:
        if logits.dtype not in self.logits:
            self.logits[logits.dtype] = logits.new_empty(MOST_TOKENS, logits.shape[1])
        return self.logits[logits.dtype][: len(logits)]

    @contextmanager
    def capture(self, graph: object) -> Iterator[None]:
        """Other threads may go on using the GPU meanwhile.

        Nothing but captures runs on its stream. So cuBLAS takes that stream's workspace from the graphs' own pool,
        where it stays theirs even if torch clears all workspaces, as `torch.compile` does for graphs of its own.
        """
        if not (others := list(self.graphs)):  # torch refuses a pool whose graphs have all gone
            self.stream, self.pool = self.cuda.Stream(self.device, priority=-1), self.cuda.graph_pool_handle()
        # After a capture that broke, torch would leave the thread on its stream.
        with CAPTURING, self.cuda.device(self.device), self.cuda.stream(self.stream):
            collects = gc.isenabled()
            gc.disable()  # freeing some other graph would break the capture
            try:
                with self.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                    yield
            finally:
                if collects:
                    gc.enable()
        self.graphs = weakref.WeakSet([*others, graph])


class Graph:
    """It runs `size` tokens. All that it reads of a batch lies in one buffer, so that a step sends one array."""

    def __init__(
        self, workspace: Workspace, size: int, room: int, layers: Sequence[int], others: Inputs, states: FixedStates
    ) -> None:
        self.workspace, self.size, self.graph = workspace, size, workspace.cuda.CUDAGraph()
        sizes = [8 * len(layers), 2 * size, 2 * size, room * SPAN]
        self.numbers = torch.zeros(sum(sizes), dtype=torch.int32, device=workspace.device)
        *wide, plan = (each.detach() for each in self.numbers.split(sizes))
        addresses, ids, positions = (each.view(torch.int64) for each in wide)
        by_layer = {layer: addresses[4 * at : 4 * at + 4].detach() for at, layer in enumerate(layers)}
        self.tables = Tables(by_layer, plan, states)  # all zeros, which makes every token padding
        self.others = {name: each.new_zeros(size, *each.shape[1:]) for name, each in others.items()}
        self.inputs = {"input_ids": ids, "position_ids": positions} | self.others

    def capture(self, forward: Forward, *, fused: bool, extras: Extras) -> None:
        """A first run lets kernels be compiled and libraries set themselves up."""
        first = forward(self.inputs, self.tables, fused=fused, extras=extras)
        self.logits, self.routing = self.workspace.output_like(first.logits), first.routing
        self.hidden_states = tuple(map(torch.empty_like, first.hidden_states))
        with self.workspace.capture(self.graph):
            output = forward(self.inputs, self.tables, fused=fused, extras=extras)
            self.logits.copy_(output.logits)
            for into, hidden in zip(self.hidden_states, output.hidden_states, strict=True):
                into.copy_(hidden)
            if self.routing is not None and output.routing is not None:
                self.routing.copy_(output.routing)

    def replay(
        self, batch: Batch, plan: SpanPlan, addresses: Int64[np.ndarray, "_"], step: PackedRecurrence | None
    ) -> Float[Tensor, "tokens vocab"]:
        """The logits of all the batch's tokens, which the next replay of any graph overwrites."""
        count, (workspace, device) = len(batch.ids), (self.workspace, self.workspace.device)
        tokens = np.zeros((2, self.size), np.int64)
        tokens[0, :count], tokens[1, :count] = batch.ids, batch.positions
        numbers = np.concatenate([addresses.view(np.int32), tokens.ravel().view(np.int32), plan.numbers])
        states = self.tables.states
        workspace.streams.join(device, [self.numbers, self.logits, *self.others.values(), *states.buffers.values()])
        self.numbers[: len(numbers)].copy_(send(numbers, device))
        for name, given in batch.inputs.items():
            self.inputs[name][:count].copy_(given)
        if step is not None:
            states.load(step)
        self.graph.replay()
        if step is not None:
            states.unload(step)
        return self.logits[:count]
