"""The folder of compiled files."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from fdecode.tuning.native.store import stored


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("FDECODE_CACHE", str(tmp_path))
    return tmp_path


def get(fact, builds):
    return stored("kernels.so", [fact], lambda path: builds.append(path.write_text(f"made of {fact}")), Path.read_text)


def age(path, days):
    os.utime(path, (then := time.time() - days * 24 * 3600, then))


def test_a_file_is_built_again_only_if_it_is_damaged(folder):
    builds = []
    assert (get(1, builds), get(1, builds), len(builds)) == ("made of 1", "made of 1", 1)
    next(folder.iterdir()).write_text("made")
    assert (get(1, builds), get(2, builds), len(builds)) == ("made of 1", "made of 2", 3)


def test_a_failed_build_leaves_nothing(folder):
    def fail(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stored("kernels.so", [1], fail, Path.read_text)
    assert not list(folder.iterdir())


def test_a_folder_that_cannot_be_made_costs_only_the_keeping(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("FDECODE_CACHE", str(folder / "file" / "inside"))
    builds = []
    assert (get(1, builds), get(1, builds), len(builds)) == ("made of 1", "made of 1", 2)


def test_builders_at_once_each_get_a_whole_file(folder):
    halfway = Barrier(4, timeout=30)

    def build(path):
        with path.open("w", buffering=1) as file:
            file.write("first\n")
            halfway.wait()
            file.write("second\n")

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: stored("kernels.so", [1], build, Path.read_text), range(4))) == {
            "first\nsecond\n"
        }
    assert len(list(folder.iterdir())) == 1


def test_the_least_recently_used_files_go_and_other_peoples_stay(folder):
    (theirs := folder / f"{'b' * 32}-notes.txt").write_text("mine")
    (stale := folder / f"{'a' * 32}-kernels.so").write_text("unused")
    (killed := folder / "fdecode-building-x").mkdir()
    for path in (theirs, stale, killed):
        age(path, 40)
    builds = []
    for fact in range(20):
        get(fact, builds), get(0, builds)
        for path in set(folder.iterdir()) - {theirs}:
            age(path, (time.time() - path.stat().st_mtime) / 24 / 3600 + 1)
    assert theirs.exists() and not stale.exists() and not killed.exists()
    assert (len(list(folder.iterdir())), len(builds)) == (16 + 1, 20)
    get(0, builds), get(19, builds), get(1, builds)
    assert len(builds) == 21
