import pytest


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def me(endpoint):
    return endpoint()
