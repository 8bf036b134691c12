import as_on_efa
import pytest


@pytest.fixture(scope="session")
def _wrapper(tmp_path_factory):
    return as_on_efa.build_wrapper(tmp_path_factory.mktemp("strict_efa"))


@pytest.fixture
def as_efa(_wrapper, monkeypatch):
    """The programs that the test starts have the strict wrapper in place of libfabric."""
    for name, value in _wrapper.items():
        monkeypatch.setenv(name, value)
