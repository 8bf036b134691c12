import contextlib

import pytest
from keras_ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    with contextlib.closing(Ranks()) as started:
        yield started
