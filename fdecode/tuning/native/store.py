"""Compiled files, kept on disk under a digest of all that went into them."""

import contextlib
import hashlib
import os
import platform
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")


def folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fdecode"
    return Path(os.environ.get("FDECODE_CACHE") or usual)


def stored(name: str, facts: Iterable[object], build: Callable[[Path], object], load: Callable[[Path], T]) -> T:
    """Load the file made from `facts` on this kind of machine. If it is missing or damaged, build it first."""
    processor = sorted(item for item in torch.cpu.get_capabilities().items() if not item[0].startswith("num_"))
    machine = (torch.__version__, platform.libc_ver(), processor)
    path = folder() / f"{hashlib.sha256(repr([machine, *facts]).encode()).hexdigest()[:32]}-{name}"
    if path.exists():
        with contextlib.suppress(OSError, RuntimeError):
            return load(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Other processes may be building it too, or loading it: each sees a whole file or none.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        build(Path(scratch, name))
        Path(scratch, name).replace(path)
    return load(path)
