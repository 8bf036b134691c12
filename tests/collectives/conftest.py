import pytest

from rdma_transport._core import GROUP_LIMITS


@pytest.fixture
def short_segments(monkeypatch):
    """Tensors of a few kilobytes then go through a pipeline, as ones of many megabytes do."""
    monkeypatch.setitem(GROUP_LIMITS, "small", 256)
    monkeypatch.setitem(GROUP_LIMITS, "segment", 1024)
