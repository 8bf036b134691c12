import pytest
from training import Job


@pytest.fixture
def job(endpoint):
    """`job(servers, workers, link, **settings)` makes a cluster whose members run on threads."""
    return lambda *arguments, **settings: Job(endpoint, *arguments, **settings)
