"""What each launcher's variables mean. Nothing here opens a connection."""

import os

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
POD = TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"}


def variables(text):
    return dict(pair.split("=") for pair in text.split())


# Rank 1 of 2 on one host.
ON_ONE_HOST = {
    "Open MPI": "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 "
    "PMIX_RANK=1 PMIX_NAMESPACE=job",
    "MVAPICH": "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_SIZE=2 PMI_ID=1 "
    "MPIRUN_NPROCS=2 MPIRUN_ID=job",
    "Intel MPI": "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2 PMI_FD=999 I_MPI_HYDRA_UUID=job",
    "jsrun": "JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2 JSM_NAMESPACE_LOCAL_SIZE=2 PMIX_RANK=1 "
    "PMIX_NAMESPACE=job",
    "horovodrun": "HOROVOD_RANK=1 HOROVOD_SIZE=2 HOROVOD_LOCAL_SIZE=2 "
    "HOROVOD_GLOO_RENDEZVOUS_PORT=job",
    "Flux": "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 PMI_RANK=1 PMI_SIZE=2 "
    "FLUX_JOB_ID=job",
    "PALS": "PALS_RANKID=1 PALS_LOCAL_SIZE=2 PMI_RANK=1 PMI_SIZE=2 PALS_APID=job",
}
WITHOUT_A_SIZE = {
    "PALS": "PALS_RANKID={0} PMIX_RANK={0}",
    "aprun": "ALPS_APP_PE={0}",
    "prun": "PMIX_RANK={0} PRTE_LAUNCHED=1",
    "PMIx": "PMIX_RANK={0}",
    "MPICH": "PMI_ID={0} PMI_PORT=localhost:1",
}


@pytest.fixture
def export(monkeypatch):
    def set_all(environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return set_all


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
        (SRUN | {"PMIX_RANK": "1", "PALS_RANKID": "1"}, ("srun", 1, 2)),
        (SRUN | {"RANK": "1", "WORLD_SIZE": "2"}, ("srun", 1, 2)),
        (SRUN | TORCHRUN | {"RANK": "1", "WORLD_SIZE": "2"}, ("torchrun", 1, 2)),
        (SRUN | variables(ON_ONE_HOST["Flux"]), ("Flux", 1, 2)),
        (SRUN | variables("PMIX_RANK=3 PRTE_LAUNCHED=1 WORLD_SIZE=5"), ("prun", 3, 5)),
        (
            OPEN_MPI | TORCHRUN | variables("RANK=0 WORLD_SIZE=2 TORCHELASTIC_RUN_ID=a"),
            ("torchrun", 0, 2),
        ),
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
        SRUN | {"SLURM_STEP_ID": "4294967290", "PMIX_RANK": "0"},
        {"MV2_COMM_WORLD_LOCAL_SIZE": "16", "FLUX_JOB_SIZE": "4"},
    ],
)
def test_these_are_not_launchers(environment):
    assert launchers.detect(environment) is None


@pytest.mark.parametrize("name", ON_ONE_HOST)
def test_each_launcher_gives_a_place_and_a_job(name):
    launch = launchers.detect(variables(ON_ONE_HOST[name]))
    assert (launch.launcher, launch.rank, launch.size) == (name, 1, 2)
    assert (launch.job, launch.one_host) == ("job", True)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("name", WITHOUT_A_SIZE)
def test_a_launcher_that_gives_no_size_needs_one(name, rank):
    environment = variables(WITHOUT_A_SIZE[name].format(rank))
    with pytest.raises(rt.ConfigError, match=f"{name} started .* how many .* set WORLD_SIZE"):
        launchers.detect(environment)
    for launch in (
        launchers.detect(environment | {"WORLD_SIZE": "3"}),
        launchers.detect(environment, size=3),
    ):
        assert (launch.launcher, launch.rank, launch.size) == (name, rank, 3)


def test_a_size_that_the_launcher_disproves_is_refused():
    with pytest.raises(rt.ConfigError, match="rank 0 of 4 or more, but the size given is 1"):
        launchers.detect(variables("PALS_RANKID=0 PALS_LOCAL_SIZE=4 WORLD_SIZE=1"))


@pytest.mark.parametrize(
    "launcher",
    [
        *map(variables, ON_ONE_HOST.values()),
        *(variables(it.format(1)) for it in WITHOUT_A_SIZE.values()),
        SRUN,
        SRUN | {"SLURM_PROCID": "0"},
    ],
)
def test_an_inherited_rank_0_of_1_is_refused(launcher):
    with pytest.raises(rt.ConfigError, match=r"by RANK .* rank 0 of 1, but .* unset both"):
        launchers.detect(POD | launcher)


@pytest.mark.parametrize("size", ["2", "6"])
def test_so_is_any_rank_that_does_not_count_every_process(size):
    with pytest.raises(rt.ConfigError, match="Open MPI started it as rank 2 of 6"):
        launchers.detect(POD | {"WORLD_SIZE": size} | OPEN_MPI)


def test_an_mpirun_of_one_beside_one_of_several_is_refused():
    stale = variables("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1")
    with pytest.raises(rt.ConfigError, match="unset OMPI_COMM_WORLD_RANK and OMPI_COMM_WORLD_SIZE"):
        launchers.detect(stale | MPICH)


@pytest.mark.parametrize(
    ("environment", "warnings"),
    [
        (POD | {"TORCHELASTIC_RUN_ID": "a"} | SRUN, 1),
        (variables("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1") | SRUN, 1),
        (POD | {"PMIX_RANK": "0"}, 1),
        (POD | variables("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0"), 0),
        (POD, 0),
    ],
)
def test_a_cluster_of_one_is_logged_where_there_may_be_others(environment, warnings, caplog):
    assert launchers.detect(environment).size == 1
    assert sum("cluster of one" in message for message in caplog.messages) == warnings


@pytest.mark.parametrize("arguments", [{}, {"rank": 0}, {"name": "worker:0"}])
@pytest.mark.parametrize("environment", [{}, {"RANK": "0"}, BATCH])
def test_a_root_without_a_rank_and_a_size_is_refused(arguments, environment, export, endpoint):
    export(environment)
    with pytest.raises(rt.ConfigError, match=r"root .* but nothing gives this process a rank"):
        endpoint(root="127.0.0.1:1", **arguments)
    assert endpoint(root="127.0.0.1:1", size=1, **arguments).size == 1


@pytest.mark.parametrize("inherited", [POD, POD | {"RANK": "7"}, POD | {"WORLD_SIZE": ""}])
def test_a_given_rank_takes_only_the_meeting_place_from_the_environment(inherited):
    for rank in range(2):
        launch = launchers.locate(rank, 2, inherited)
        assert (launch.rank, launch.size, launch.master) == (rank, 2, ("localhost", 29500))
    launch = launchers.locate(0, 2, inherited | variables(ON_ONE_HOST["Open MPI"]))
    assert (launch.rank, launch.master, launch.one_host) == (0, None, True)


def test_under_srun_pty_only_task_0_at_a_prompt_is_alone():
    pty = SRUN | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}
    assert launchers.detect(pty | {"SLURM_PROCID": "0"}).size == 2
    assert launchers.detect(pty | {"SLURM_TASK_PID": ""}).size == 2
    assert launchers.detect(pty | {"SLURM_PROCID": "0", "SLURM_TASK_PID": ""}) is None


@pytest.mark.parametrize(
    ("components", "host"),
    [
        ("", "gpu08"),
        ("SLURM_JOB_NODELIST_PACK_GROUP_1=Gpu08 SLURM_JOB_NODELIST_PACK_GROUP_0=Gpu09", "gpu09"),
        ("SLURM_JOB_NODELIST_HET_GROUP_0=Gpu[01,09] SLURM_JOB_NODELIST_HET_GROUP_1=Gpu08", "gpu09"),
        # A step that leaves out the first component.
        (
            "SLURM_JOB_NODELIST_HET_GROUP_0=cpu1 SLURM_JOB_NODELIST_HET_GROUP_10=Gpu08 "
            "SLURM_JOB_NODELIST_HET_GROUP_2=Gpu09",
            "gpu09",
        ),
    ],
)
def test_srun_meets_on_the_host_of_rank_0(components, host):
    assert launchers.detect(SRUN | variables(components)).root_host == host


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
        SRUN | {"SLURM_PROCID": "0", "SLURMD_NODENAME": "Gpu09"},
    ],
)
def test_without_an_address_the_error_names_the_one_variable(environment, export, endpoint):
    export(environment)
    with pytest.raises(rt.ConfigError, match=r"set RDMA_TRANSPORT_ROOT on every member to rank 0"):
        endpoint()
