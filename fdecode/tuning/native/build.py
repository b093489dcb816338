"""Build the C++ in this folder for the processor that it runs on, and let compiled programs call it."""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.tuning.native.store import stored

_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp-simd", "-shared", "-fPIC")
_C_TYPES = {"Tensor": "AtenTensorHandle", "int": "int64_t"}

_operators = torch.library.Library("fdecode", "FRAGMENT")
C_DECLARATIONS: dict[object, list[str]] = {}


def define_operator(
    name: str, parameters: str, result: Callable[..., Shaped[Tensor, "..."]]
) -> Callable[..., Shaped[Tensor, "..."]]:
    """An operator that exists only to be traced: `result` makes an empty one. A program calls the C function."""
    _operators.define(f"{name}({parameters}) -> Tensor", tags=[torch.Tag.needs_exact_strides])
    torch.library.register_fake(f"fdecode::{name}", result, lib=_operators)
    defined = getattr(torch.ops.fdecode, name).default
    types = ", ".join(_C_TYPES[parameter.split()[0]] for parameter in parameters.split(","))
    C_DECLARATIONS[defined] = [f"AOTITorchError aoti_torch_cpu_{name}({types}, AtenTensorHandle*)"]
    return defined


@functools.cache
def load_kernels() -> ctypes.CDLL:
    """Raises OSError if they cannot be built. Compiled programs find them among the process's global symbols."""
    sources = [path.read_text() for path in sorted([*_SOURCES.glob("*.cpp"), *_SOURCES.glob("*.h")])]
    return stored("kernels.so", [sources, _FLAGS], _build, lambda path: ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL))


def _build(path: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise OSError(f"there is no C++ compiler `{compiler[0]}`. Install g++ or clang, or name one in CXX")
    libraries = Path(torch.__file__).with_name("lib")
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-o", path]
    done = subprocess.run([*compiler, *_FLAGS, *_SOURCES.glob("*.cpp"), *linking], capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"`{compiler[0]}` failed: {' '.join(done.stderr.split())[-300:]}")
