"""A function of a module, compiled ahead of time by inductor for all sizes of its inputs, and kept on disk.

The module's weights are inputs of the program, so they are held once, and the file serves any weights of their shapes.
"""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from fdecode.core.base.pytrees import Tensors
from fdecode.core.base.torch_internals import compile_package, load_package
from fdecode.tuning.identity import source_digest, tensors_of
from fdecode.tuning.native.build import C_DECLARATIONS
from fdecode.tuning.native.store import stored
from fdecode.tuning.progress import stages
from fdecode.tuning.trace import Axes, StepFn, trace

_OPTIONS = {
    "aot_inductor.custom_ops_to_c_shims": C_DECLARATIONS,
    "aot_inductor.compile_wrapper_opt_level": "O0",  # it only calls kernels, so there is nothing to optimize
    "aot_inductor.enable_line_tables": False,
    "aot_inductor.check_lowerbound": False,  # a size traced as "at least 2" may be 1
    "cpp.threads": 1,  # what is left beside the matmuls and attention is too small to share out
}


@dataclass(frozen=True, eq=False)
class Program:
    runner: Any
    weights: list[Shaped[Tensor, "..."]]
    condition: CodeType

    def __call__(self, inputs: Iterable[Shaped[Tensor, "..."]]) -> Shaped[Tensor, "..."]:
        """The inputs must be contiguous, and like the example in order, types and fixed sizes. Nothing checks that."""
        return self.runner.boxed_run([*inputs, *self.weights])[0]

    def serves(self, sizes: Mapping[str, int]) -> bool:
        """Whether the traced code takes the same branches at these sizes as it did for the example."""
        return eval(self.condition, {"math": math}, {name: max(size, 2) for name, size in sizes.items()})


def compile_program(
    module: nn.Module, function: StepFn, example: Tensors, axes: Axes, facts: Iterable[object]
) -> Program:
    """`function(module, inputs)` gives one tensor. `facts` must tell it from all other functions."""
    weights = tensors_of(module)
    device = next(iter(example.values())).device

    def build(path: Path) -> None:
        with stages(f"Compiling {type(module).__name__}, once", 2) as begin, warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own code
            begin("tracing")
            exported, condition = trace(module, function, example, axes)
            begin("building")
            options = _OPTIONS | {"aot_inductor.metadata": {"condition": condition}}
            compile_package(exported, str(path), options)

    def load(path: Path) -> Program:
        runner = load_package(str(path), device)
        condition = compile(runner.get_metadata()["condition"], path.name, "eval")
        return Program(runner, [tensor.detach() for tensor in weights.values()], condition)

    own = [source_digest(name) for name in (__name__, trace.__module__)]
    inputs = [(name, tensor.shape, tensor.dtype) for name, tensor in example.items()]
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return stored("step.pt2", [*own, inputs, axes, processor, *facts], build, load)
