"""Run a program on a GPU by replaying CUDA graphs, which launch all its kernels in one call."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeAlias

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.core.base.torch_internals import PyTree

Runner: TypeAlias = Callable[[Iterable[Shaped[Tensor, "..."]]], Shaped[Tensor, "..."]]

_KEPT = 8  # graphs: each holds a step's temporary tensors


class _Graph(NamedTuple):
    replay: Callable[[], object]
    inputs: list[Shaped[Tensor, "..."]]
    output: Shaped[Tensor, "..."]


class Replay:
    """A graph is bound to addresses. The first `copied` inputs are copied to its own; the rest must be where they were.

    Those are the cache's buffers. They stay in place from step to step, so there is a graph for each place. It does not
    keep them alive: it is replayed only when tensors of the same shapes lie at the same addresses.
    """

    def __init__(self, program: Runner, copied: int) -> None:
        self.program, self.copied, self.lock = program, copied, threading.Lock()
        self.graphs: OrderedDict[Hashable, _Graph | None] = OrderedDict()

    def __call__(self, tensors: Iterable[Shaped[Tensor, "..."]]) -> Shaped[Tensor, "..."]:
        tensors = list(tensors)
        small, large = tensors[: self.copied], tensors[self.copied :]
        place = (*(tensor.shape for tensor in tensors), *(tensor.data_ptr() for tensor in large))
        with self.lock:
            if place not in self.graphs:  # buffers that are used once, as after a fork, are not worth a recording
                self.graphs[place] = None
                if len(self.graphs) > _KEPT:
                    self.graphs.popitem(last=False)
                return self.program(tensors)
            self.graphs.move_to_end(place)
            graph = self.graphs[place] = self.graphs[place] or self._recorded(small, large)
            for own, given in zip(graph.inputs, small, strict=True):
                own.copy_(given)
            graph.replay()
            return graph.output.clone()

    def _recorded(self, small: list[Shaped[Tensor, "..."]], large: list[Shaped[Tensor, "..."]]) -> _Graph:
        with torch.inference_mode(False):  # later calls write into these, in any mode
            inputs = [tensor.clone() for tensor in small]
        replay, output = record(lambda: self.program([*inputs, *large]), inputs[0].device)
        return _Graph(replay, inputs, output)


def record(run: Callable[[], PyTree], device: torch.device) -> tuple[Callable[[], object], PyTree]:
    """A function that does again what `run` would, and the tensor into which it puts the result."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, torch.cuda.graph_pool_handle(), torch.cuda.Stream(), "thread_local"),
    ):
        output = run()
    return graph.replay, output
