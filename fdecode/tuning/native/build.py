"""Build the C++ in this folder for the processor that it runs on. It is the same for every model."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import torch

from fdecode.tuning.native.kernels import Kernels
from fdecode.tuning.native.store import folder, stored

_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC")


def load_kernels() -> Kernels:
    """Raises OSError if they cannot be built."""
    return _loaded(os.environ.get("CXX") or "c++", folder())


@functools.cache
def _loaded(compiler: str, _folder: Path) -> Kernels:
    sources = [path.read_bytes() for path in sorted(_SOURCES.iterdir()) if path.suffix in (".cpp", ".h")]
    processor = sorted(item for item in torch.cpu.get_capabilities().items() if not item[0].startswith("num_"))
    facts = [sources, compiler, _FLAGS, torch.__version__, platform.libc_ver(), processor]
    return Kernels(
        stored("kernels.so", facts, functools.partial(_build, compiler), lambda path: ctypes.CDLL(str(path)))
    )


def _build(compiler: str, path: Path) -> None:
    try:
        program, *options = shlex.split(compiler)
    except ValueError as error:
        raise OSError(f"CXX is not a command: {compiler!r}") from error
    if shutil.which(program) is None:
        raise OSError(f"there is no C++ compiler `{program}`. Install g++ or clang, or name one in CXX")
    if _would_offer_to_install(program):
        raise OSError("Apple's command line tools are not installed. Run `xcode-select --install`")
    libraries = Path(torch.__file__).with_name("lib")
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-o", path]
    command = [program, *options, *_FLAGS, _SOURCES / "kernels.cpp", *linking]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(f"`{program}` failed: {' '.join(done.stderr.split())[-300:]}")


def _would_offer_to_install(program: str) -> bool:
    """On a Mac without the developer tools, the compilers in /usr/bin are stubs that open a dialog."""
    is_apples = platform.system() == "Darwin" and Path(shutil.which(program) or "").parent == Path("/usr/bin")
    return is_apples and subprocess.run(["xcode-select", "-p"], capture_output=True).returncode != 0
