import pytest

from rdma_transport.collectives import _algorithms


@pytest.fixture
def short_segments(monkeypatch):
    """Tensors of a few kilobytes then go through a pipeline, as ones of many megabytes do."""
    monkeypatch.setattr(_algorithms, "SMALL", 256)
    monkeypatch.setattr(_algorithms, "SEGMENT", 1024)
