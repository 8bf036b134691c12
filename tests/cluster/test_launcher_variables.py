"""What each launcher's variables mean. Nothing here opens a connection."""

import pytest

import rdma_transport as rt
from rdma_transport._addresses import Address
from rdma_transport._cluster import launchers, slurm

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "2",
    "OMPI_COMM_WORLD_SIZE": "6",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "3",
    "PMIX_NAMESPACE": "1234",
}
MPICH = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "2"}
BATCH = {"SLURM_JOB_ID": "77", "SLURM_PROCID": "0", "SLURM_NTASKS": "16"}
SRUN = {
    **BATCH,
    "SLURM_PROCID": "1",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NODELIST": "Gpu[08-09]",
    "SLURM_JOB_NODELIST": "gpu[01-09]",
}


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("node", "node"),
        ("nodeA,nodeB[001-003,009]", "nodeA nodeB001 nodeB002 nodeB003 nodeB009"),
        ("n[8-11]", "n8 n9 n10 n11"),
        ("n[098-100]", "n098 n099 n100"),
        ("rack[1-2]-n[01,3].ib", "rack1-n01.ib rack1-n3.ib rack2-n01.ib rack2-n3.ib"),
        ("ip-10-2-1-[7,12],a9-1", "ip-10-2-1-7 ip-10-2-1-12 a9-1"),
        (" a, b\r\nc[1],\n", "a b c1"),
    ],
)
def test_host_lists(text, hosts):
    assert list(slurm.hosts(text, "LIST")) == hosts.split()


def test_a_vast_host_list_is_not_written_out():
    assert next(slurm.hosts("a[1-999999999999]b[1-999999999999]", "LIST")) == "a1b1"


@pytest.mark.parametrize(
    "text", ["", "(null)", "n[1-3", "n1-3]", "n[]", "n[a-c]", "n[1-]", "n[[1]]", f"n[{'9' * 99}]"]
)
def test_malformed_host_lists(text):
    with pytest.raises(rt.ConfigError, match="LIST must be a list of hosts"):
        slurm.hosts(text, "LIST")


def test_a_backward_range_is_refused_wherever_it_stands():
    with pytest.raises(rt.ConfigError, match="range 9-3, which runs backwards"):
        launchers.detect({**SRUN, "SLURM_STEP_NODELIST": "a,b,c[1,9-3]"})


@pytest.mark.parametrize(
    ("environment", "place"),
    [
        (TORCHRUN, ("torchrun", 5, 8)),
        (OPEN_MPI, ("Open MPI", 2, 6)),
        (MPICH, ("MPICH", 3, 4)),
        (SRUN, ("srun", 1, 2)),
        (SRUN | TORCHRUN, ("torchrun", 5, 8)),
        (OPEN_MPI | TORCHRUN, ("torchrun", 5, 8)),
        (SRUN | OPEN_MPI, ("Open MPI", 2, 6)),
        (SRUN | MPICH, ("MPICH", 3, 4)),
        (SRUN | {"PMI_RANK": "1", "PMI_SIZE": "2"}, ("srun", 1, 2)),
        (SRUN | {"WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "1"}, ("srun", 1, 2)),
        (TORCHRUN | {"RANK": " 05\r"}, ("torchrun", 5, 8)),
    ],
)
def test_the_innermost_launcher_wins(environment, place):
    launch = launchers.detect(environment)
    assert (launch.launcher, launch.rank, launch.size) == place


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"RANK": "captain"},
        {"RANK": "", "WORLD_SIZE": ""},
        BATCH,
        BATCH | {"WORLD_SIZE": "16"},
        SRUN | {"SLURM_STEP_ID": "4294967290"},
    ],
)
def test_these_are_not_launchers(environment):
    assert launchers.detect(environment) is None


def test_srun_meets_on_the_first_host_of_the_step_at_a_port_of_its_own():
    root = launchers.detect(SRUN).root
    assert root.host == "gpu08"
    assert launchers.detect(SRUN | {"SLURM_PROCID": "0"}).root == root
    assert launchers.detect(SRUN | {"SLURM_STEP_ID": "1"}).root.port != root.port
    assert launchers.detect(SRUN | {"SLURM_JOB_ID": "78"}).root.port != root.port


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_master_addr_may_be_ipv6(host):
    assert launchers.detect(TORCHRUN | {"MASTER_ADDR": host}).master == Address("::1", 29500)


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        (TORCHRUN | {"RANK": "8"}, r"RANK is 8, which is not below WORLD_SIZE \(8\)"),
        (TORCHRUN | {"RANK": "$SLURM_PROCID"}, "RANK must be an integer"),
        (TORCHRUN | {"RANK": ""}, "WORLD_SIZE is set, but RANK is not"),
        (TORCHRUN | {"WORLD_SIZE": ""}, "RANK is set, but WORLD_SIZE is not"),
        (TORCHRUN | {"MASTER_PORT": ""}, "MASTER_ADDR is set, but MASTER_PORT is not"),
        (TORCHRUN | {"MASTER_PORT": "99999"}, "MASTER_PORT must have a port from 1 to 65535"),
        (TORCHRUN | {"MASTER_ADDR": "n[1-2]"}, "MASTER_ADDR:MASTER_PORT must be host:port"),
        ({"PMI_SIZE": "2"}, "PMI_SIZE is set, but PMI_RANK is not"),
        ({"SLURM_STEP_ID": "0"}, "left out SLURM_PROCID"),
    ],
)
def test_malformed_variables_are_named(environment, cause):
    with pytest.raises(rt.ConfigError, match=cause):
        launchers.detect(environment)


@pytest.mark.parametrize(
    "environment",
    [
        OPEN_MPI,
        MPICH,
        {"RANK": "1", "WORLD_SIZE": "2"},
        SRUN | {"SLURM_STEP_NODELIST": "", "SLURM_JOB_NODELIST": ""},
    ],
)
def test_without_an_address_the_error_names_the_one_variable(environment, monkeypatch, endpoint):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(rt.ConfigError, match=r"set RDMA_TRANSPORT_ROOT on every member to rank 0"):
        endpoint()
