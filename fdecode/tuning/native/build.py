"""Build the C++ in this folder for the processor that it runs on."""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import torch

from fdecode.tuning.native.store import stored

_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp-simd", "-shared", "-fPIC")


@functools.cache
def load_kernels() -> ctypes.CDLL:
    """Raises OSError if they cannot be built."""
    sources = [path.read_text() for path in sorted(_SOURCES.glob("*.cpp"))]
    return stored("kernels.so", [sources, _FLAGS], _build, lambda path: ctypes.CDLL(str(path)))


def _build(path: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise OSError(f"there is no C++ compiler `{compiler[0]}`. Install g++ or clang, or name one in CXX")
    libraries = Path(torch.__file__).with_name("lib")
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-o", path]
    done = subprocess.run([*compiler, *_FLAGS, *_SOURCES.glob("*.cpp"), *linking], capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"`{compiler[0]}` failed: {' '.join(done.stderr.split())[-300:]}")
