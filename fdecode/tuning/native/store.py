"""Compiled files, kept on disk under a digest of all that went into them. Any number of processes may share them."""

import contextlib
import glob
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_KEPT = 16  # files, of which the least recently used goes first
_UNUSED = 30 * 24 * 3600  # seconds after which a file goes anyway
_ABANDONED = 24 * 3600  # and after which a build counts as killed
_OURS = re.compile(r"[0-9a-f]{32}-([0-9a-f]{32}-)?kernels\.so")
_BUILDING = "fdecode-building-"


def folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fdecode"
    return Path(os.environ.get("FDECODE_CACHE") or usual).absolute()


def stored(name: str, facts: Iterable[object], build: Callable[[Path], object], load: Callable[[Path], T]) -> T:
    """Load the file made from `facts`. If it is missing or damaged, build it first."""
    home, key = folder(), _digest(repr(list(facts)).encode())

    def path_for(file: Path) -> Path:
        """The name also has a digest of the contents, since loading a library that was cut short kills the process."""
        return home / f"{key}-{_digest(file.read_bytes())}-{name}"

    for path in map(home.joinpath, glob.glob(f"{key}-*-{name}", root_dir=home)):
        with contextlib.suppress(OSError):  # another process may evict it at any moment
            if path == path_for(path):
                with contextlib.suppress(OSError):  # the folder may be read-only
                    os.utime(path)
                return load(path)
    try:
        home.mkdir(parents=True, exist_ok=True)
        building = tempfile.TemporaryDirectory(dir=home, prefix=_BUILDING)
    except OSError:  # it cannot be kept, but this process can still have it
        building = tempfile.TemporaryDirectory(prefix=_BUILDING)
    with building as scratch:
        build(built := Path(scratch, name))
        loaded = load(built)
        with contextlib.suppress(OSError):
            built.replace(path_for(built))  # others see a whole file or none
    _evict(home)
    return loaded


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]


def _evict(home: Path) -> None:
    """Remove our old files, and nothing else. A process that has loaded one keeps it."""
    with contextlib.suppress(OSError):  # another process is evicting too
        ages = sorted((time.time() - path.lstat().st_mtime, path) for path in home.iterdir())
        ours = [(age, path) for age, path in ages if _OURS.fullmatch(path.name) and path.is_file()]
        for rank, (age, path) in enumerate(ours):
            if rank >= _KEPT or age > _UNUSED:
                path.unlink(missing_ok=True)
        for age, path in ages:
            if path.name.startswith(_BUILDING) and age > _ABANDONED:
                shutil.rmtree(path, ignore_errors=True)
