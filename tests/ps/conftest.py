import pytest
from training import Job


@pytest.fixture
def job(endpoint):
    """`job(servers, workers, link, **settings)` makes a cluster whose members run on threads."""
    return lambda *arguments, **settings: Job(endpoint, *arguments, **settings)


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch
    torch.set_num_threads(threads)
