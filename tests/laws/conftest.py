import os

import pytest

from fdecode.core.base import shape_checks


@pytest.fixture(autouse=True)
def _check_shapes_only_on_request(monkeypatch):
    """Checking shapes doubles the laws' time, so only `make test-all` does it."""
    monkeypatch.setattr(shape_checks, "ENABLED", "CHECK_LAWS_SHAPES" in os.environ)
