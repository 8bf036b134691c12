"""The suite is collected only under run.py, which chooses the driver."""

import os

import pytest

from support import eventually

collect_ignore_glob = [] if os.environ.get("CUDA_SUITE") else ["*"]


@pytest.fixture(autouse=True)
def driver_is_used_lawfully():
    yield
    if os.environ["CUDA_SUITE"] == "double":
        import double

        state = double.state
        misuse, state.misuse = state.misuse, b""
        assert (misuse, double.context_depth()) == (b"", 0)
        eventually(lambda: (state.events, state.locked_bytes, state.copies_queued) == (0, 0, 0))


@pytest.fixture
def state(endpoint):
    """The double's, whose controls are put back before the endpoints close."""
    import double

    yield double.state
    double.state.copies_allowed, double.state.card = -1, 0
    double.state.failing, double.state.on_call = b"", double.Hook()
