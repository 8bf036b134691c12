import logging
import os

import pytest

from rdma_transport import _errors
from support import libfabric
from support.namespaces import Site

_LAUNCHERS = (
    "TF_CONFIG",
    "RANK",
    "WORLD_SIZE",
    "MASTER_",
    "TORCHELASTIC_",
    "OMPI_",
    "PMI",
    "SLURM",
    "MV2_",
    "MPIRUN_",
    "MPI_LOCAL",
    "I_MPI_HYDRA_",
    "JSM_",
    "PRTE_",
    "FLUX_",
    "PALS_",
    "ALPS_",
)


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    """Whatever launched the tests is not their launcher, and nothing has been warned of yet."""
    for name in list(os.environ):
        if name.startswith((*_LAUNCHERS, "RDMA_TRANSPORT_")) and name != libfabric.VARIABLE:
            monkeypatch.delenv(name)
    monkeypatch.setattr(_errors, "_warned", set())


@pytest.fixture(autouse=True)
def no_unhandled_exception(caplog):
    """asyncio only logs what a task or a callback lets out."""
    yield
    records = [*caplog.get_records("call"), *caplog.records]
    assert not [record.getMessage() for record in records if record.levelno >= logging.ERROR]


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as made:
        yield made
