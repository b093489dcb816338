"""Shared by the tests and the doctests."""

import gc
import os
import sys
from functools import partial

os.environ.setdefault("FDECODE_CHECK_SHAPES", "1")  # before fdecode is imported
os.environ["TRITON_INTERPRET"] = "1"  # and Triton, whose kernels then run on the CPU

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import fdecode as fd
from fdecode.core.base import memory, shape_checks
from fdecode.tuning.layers import packed
from tests.support import rotation
from tests.support.older import skip_if_too_old
from tests.support.toys import counter

# Importing the cases adds a device to torch, so they run in a process of their own. Triton is only for Linux.
collect_ignore = ["tests/device/cases.py", "tests/device/graph_cases.py", "fdecode/core/kernels/triton"]

_IS_CHECKED = pytest.StashKey()
# The folders in which the first case of each test checks shapes.
_CHECKED = {"core", "processors", "beams", "assisted", "hf", "tuning", "loops", "chat"}

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already share out the cores
    os.environ["OMP_NUM_THREADS"] = "1"  # and so for the processes that a test starts

settings.register_profile(
    "quick",
    max_examples=6,
    phases=[Phase.generate],
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=60, phases=list(Phase))
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_itemcollected(item):
    skip_if_too_old(item)
    if isinstance(item, pytest.DoctestItem) and "from_pretrained" in item.dtest.docstring:
        item.add_marker(pytest.mark.real)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    rotation.rotate(items)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"To repeat this choice of cases: {rotation.VARIABLE}={rotation.SEED} make test")


@pytest.fixture(autouse=True)
def _seeded_with_doctest_names(doctest_namespace):
    torch.manual_seed(0)
    doctest_namespace.update(fd=fd, torch=torch, partial=partial, counter=counter())


def pytest_collection_finish(session):
    """Checking shapes doubles a test's time, so all but `make test-all` do it only in a test's first case."""
    first = {item.nodeid.partition("[")[0]: item for item in reversed(session.items)}
    for item in first.values():
        is_wanted = isinstance(item, pytest.DoctestItem) or not _CHECKED.isdisjoint(item.nodeid.split("/"))
        item.stash[_IS_CHECKED] = is_wanted and "real" not in item.keywords
    gc.freeze()  # or every full collection walks all of torch and transformers


@pytest.fixture(autouse=True)
def _shapes_checked_or_not(request, monkeypatch):
    is_wanted = "CHECK_ALL_SHAPES" in os.environ or request.path.name == "test_shape_checks.py"
    if not is_wanted and not request.node.stash.get(_IS_CHECKED, False):
        monkeypatch.setattr(shape_checks, "ENABLED", False)


@pytest.fixture(autouse=True)
def _memory_returned_after_training(request):
    """A slow test on a real model leaves gigabytes in cycles and in the heap, and a few such would fill the machine."""
    yield
    if {"slow", "real"} <= {mark.name for mark in request.node.iter_markers()}:
        gc.collect()
        memory.return_to_system(sys.maxsize)


@pytest.fixture(autouse=True, scope="session")
def _no_timed_choices_and_no_files_at_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed, "faster_kind", lambda kinds, weight: kinds[-1])
        own = tmp_path_factory.getbasetemp()  # the workers' folders lie side by side, and they share what they compile
        patch.setenv("FDECODE_CACHE", str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled"))
        yield


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("FDECODE_CACHE", str(tmp_path))
