import pytest

from fdecode.tuning.layers import linear


@pytest.fixture(autouse=True)
def _tune_tiny_layers_too(monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST", 0)
