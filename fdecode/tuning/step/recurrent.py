"""Record what recurrent layers do to their states: each is that of a convolution, or of a scan."""

from typing import NamedTuple

import torch
from jaxtyping import Float32
from torch import Tensor

from fdecode.core.base.torch_internals import PyTree, TorchOperator
from fdecode.core.cache.checkpoints import StateName, States
from fdecode.tuning.native.kernels import Operator
from fdecode.tuning.step.scans import UNKNOWN, Scan
from fdecode.tuning.step.tracer import Seen, Tracer, Unsupported

aten = torch.ops.aten


class StateUse(NamedTuple):
    shape: tuple[int, ...]  # of one row's state
    dtype: torch.dtype
    is_transposed: bool = True  # these two are as in `native/checkpoints.h`
    corrects: bool = False


class RecurrentRecorder:
    """The `examples` are the states that the module's own code keeps, and so those that the step must keep."""

    def __init__(self, tracer: Tracer, examples: States) -> None:
        self.tracer, self.examples, self.uses = tracer, examples, dict[StateName, StateUse]()
        self.convolved: StateName | None = None  # the state that the next convolution is to read
        self.scan: Scan | None = None
        if any(each.ndim != 4 or each.dtype is not torch.float32 for name, each in examples.items() if "scan" in name):
            raise Unsupported(UNKNOWN)

    def detour(self, operator: TorchOperator, arguments: PyTree, options: PyTree) -> Seen | None:
        if operator is aten.convolution.default and (name := self.convolved) is not None:
            self.convolved = None
            return self._convolve(name, *arguments)
        return None if self.scan is None else self.scan.detour(operator, arguments, options)

    def _convolve(self, name: StateName, inputs: Seen, weight: Seen, bias: Seen | None, *settings: object) -> Seen:
        """The layer was shown no past, so it pads the token with zeros. The instruction puts the state there."""
        tracer, (_, channels, size) = self.tracer, self.examples[name].shape
        shapes = inputs.shape, weight.shape
        if shapes != ((1, channels, 1), (channels, 1, size)) or settings[:4] != ([1], [size - 1], [1], False):
            raise Unsupported(UNKNOWN)
        result = torch.zeros(1, 1, channels, dtype=inputs.dtype, device="cpu")
        tracer.call(Operator.CONVOLVE, list(self.examples).index(name), result, inputs, tracer.moved(weight, 0))
        if bias is not None:
            tracer.map(Operator.ADD, result, result, bias)
        self._note(name, StateUse((channels, size), self.examples[name].dtype))
        return result.mT.expand(-1, -1, size)  # the layer keeps only the first

    def begin_scan(self, name: StateName) -> Float32[Tensor, "1 heads rows columns"]:
        if self.scan is not None or (example := self.examples.get(name)) is None:
            raise Unsupported(UNKNOWN)
        self.scan = Scan(self.tracer, state := torch.zeros_like(example[:1]), list(self.examples).index(name))
        return state

    def end_scan(self, name: StateName, state: Seen) -> None:
        scan, self.scan = self.scan, None
        if scan is None or (form := scan.form_of(state)) is None:
            raise Unsupported(UNKNOWN)
        self._note(name, StateUse(tuple(state.shape[1:]), torch.float32, *form))

    def _note(self, name: StateName, use: StateUse) -> None:
        if self.uses.setdefault(name, use) is not use:
            raise Unsupported("a recurrent layer runs more than once for a token")

    def finish(self) -> dict[StateName, StateUse]:
        """In the order by which the instructions number them."""
        if self.uses.keys() != self.examples.keys():
            raise Unsupported(UNKNOWN)
        return {name: self.uses[name] for name in self.examples}
