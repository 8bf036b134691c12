"""One script, unchanged, under each launcher. They listen everywhere, so each gets a namespace."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from one_node_slurm import ALIAS, start_slurm

from support import eventually
from support.namespaces import Site, output_of

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("ring.py")
RING = [sys.executable, SCRIPT]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PATIENCE = {"RDMA_TRANSPORT_CONNECT_TIMEOUT": "60", "RDMA_TRANSPORT_TIMEOUT": "60"}
OPEN_MPI = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
# Two of MPICH's proxies, each of which believes that it has a host to itself.
MPICH_ON_TWO_HOSTS = ["mpirun.mpich", "-launcher", "fork", "-hosts", "node1,node2", "-n", 2]


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def workers(size):
    return [f"worker:{rank}" for rank in range(size)]


def assert_ring(processes, names, link="shm", times=1):
    ends = [output_of(process) for process in processes]
    printed = "".join(text for _, text in ends)
    size = len(names)
    expected = [
        f"ring: {name} of {size} got {(rank - 1) % size} over {link}"
        for rank, name in enumerate(names)
    ]
    assert sorted(re.findall("ring: .*", printed)) == sorted(expected * times), printed
    assert [status for status, _ in ends] == [0] * len(ends), printed
    return printed


def make_node(site):
    node = site.host("node1")
    node.resolve("node1", "127.0.0.1")
    return node


@pytest.fixture
def node(site):
    return make_node(site)


def test_alone(node):
    status, printed = output_of(node.start(*RING))
    assert status == 0
    assert printed.startswith("ring: worker:0 of 1 got 0 over")


def test_tf_config(node):
    cluster = {"worker": ["localhost:5002"], "ps": ["localhost:5001"], "chief": ["localhost:5000"]}
    tasks = [{"cluster": cluster, "task": {"type": job, "index": 0}} for job in cluster]
    processes = [node.start(*RING, environment={"TF_CONFIG": json.dumps(it)}) for it in tasks]
    assert_ring(processes, ["chief:0", "ps:0", "worker:0"])


@pytest.mark.parametrize("mpirun", [OPEN_MPI, ["mpirun.mpich"]], ids=["Open MPI", "MPICH"])
def test_two_jobs_of_mpirun_on_one_host(node, mpirun, tmp_path):
    need(mpirun[0])
    # In one process namespace, as on a real host: MPICH's jobs are told apart by a process id.
    both = 'TMPDIR="$FIRST" "$@" & first=$!; TMPDIR="$SECOND" "$@" && wait $first'
    # Two of Open MPI's that start together race to make the same folder.
    environment = dict(PATIENCE)
    for name in ("FIRST", "SECOND"):
        (tmp_path / name).mkdir()
        environment[name] = str(tmp_path / name)
    jobs = node.start("sh", "-c", both, "sh", *mpirun, "-n", 3, *RING, environment=environment)
    assert_ring([jobs], workers(3), times=2)


def test_mpich_through_a_wrapper_that_closes_its_descriptor(node):
    need("mpirun.mpich")
    wrapper = [
        sys.executable,
        "-c",
        "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)",
    ]
    process = node.start("mpirun.mpich", "-n", 2, *wrapper, *RING, environment=PATIENCE)
    assert_ring([process], workers(2))


def test_mpich_that_gives_no_size_asks_for_it(node):
    need("mpirun.mpich")
    command = ["mpirun.mpich", "-pmi-port", "-n", 2, *RING]
    status, printed = output_of(node.start(*command, environment=PATIENCE))
    assert (status != 0, "set WORLD_SIZE" in printed, "ring:" in printed) == (True, True, False)
    assert_ring([node.start(*command, environment={**PATIENCE, "WORLD_SIZE": "2"})], workers(2))


@pytest.mark.parametrize("mpirun", [OPEN_MPI, ["mpirun.mpich"]], ids=["Open MPI", "MPICH"])
def test_mpirun_in_a_pod_of_one_is_refused(node, mpirun):
    need(mpirun[0])
    pod = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "23456"}
    status, printed = output_of(node.start(*mpirun, "-n", 2, *RING, environment=PATIENCE | pod))
    assert (status != 0, "unset both" in printed, "ring:" in printed) == (True, True, False)


@pytest.mark.framework
def test_under_mpirun_each_torchrun_may_have_one_process(node):
    need("mpirun.mpich")
    torchrun = [*TORCHRUN, "--standalone", "--nproc-per-node=1", SCRIPT]
    process = node.start("mpirun.mpich", "-n", 2, *torchrun, environment=PATIENCE)
    assert assert_ring([process], workers(1), times=2).count("a cluster of one") == 2


def test_mpirun_across_hosts_asks_for_a_root(node):
    need("mpirun.mpich")
    node.resolve("node2", "127.0.0.2")
    status, printed = output_of(node.start(*MPICH_ON_TWO_HOSTS, *RING, environment=PATIENCE))
    assert status != 0
    assert re.search("ConfigError: .* set RDMA_TRANSPORT_ROOT", printed), printed

    environment = {**PATIENCE, "RDMA_TRANSPORT_ROOT": "node1:29400"}
    assert_ring([node.start(*MPICH_ON_TWO_HOSTS, *RING, environment=environment)], workers(2))


@pytest.mark.framework
def test_torchrun(node):
    process = node.start(
        *TORCHRUN, "--standalone", "--nproc-per-node=2", SCRIPT, environment=PATIENCE
    )
    assert_ring([process], workers(2))


@pytest.mark.framework
def test_torchrun_restarts_a_job_on_two_hosts(site, tmp_path):
    """Its store outlives the first run, and the two agents count restarts differently."""
    switch, hosts = site.switch(), [site.host("node1"), site.host("node2")]
    for number, host in enumerate(hosts, 1):
        switch.plug(host, "eth0", f"192.0.2.{number}/24")
        host.resolve("node1", "192.0.2.1")
        host.resolve("node2", "192.0.2.2")
    # Once both have run the ring, one fails, and the other waits to be stopped.
    failing_once = """
        "$@" || exit
        test -e "$0/$RANK" && exit
        touch "$0/$RANK"
        until test -e "$0/0"; do sleep 0.1; done
        test $RANK = 1 || sleep 80
        exit 1
    """
    command = [
        *TORCHRUN,
        *("--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400"),
        *("--no-python", "sh", "-c", failing_once, tmp_path, *RING),
    ]
    processes = [host.start(*command, environment=PATIENCE) for host in hosts]
    assert_ring(processes, workers(2), link="tcp", times=2)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    need("slurmctld", "slurmd", "srun", "munged")
    folder = tmp_path_factory.mktemp("slurm")
    with Site(folder) as site:
        node = make_node(site)
        environment = {**PATIENCE, **start_slurm(node, folder)}
        yield lambda *command: node.start(*command, environment=environment)


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_srun(slurm, mpi):
    assert_ring([slurm("srun", f"--mpi={mpi}", "-n3", *RING)], workers(3))


def in_a_terminal(slurm, command, typed=""):
    """`script` gives srun a terminal, whose input stays open until srun ends."""
    relay = """if True:
        import sys
        from subprocess import PIPE, Popen
        script = Popen(["script", "-qec", sys.argv[1], "/dev/null"], stdin=PIPE)
        script.stdin.write(sys.argv[2].encode())
        script.stdin.flush()
        sys.exit(script.wait())
    """
    need("script")
    _, printed = output_of(slurm(sys.executable, "-c", relay, shlex.join(map(str, command)), typed))
    return re.findall(r"ring: (\S+ of \d)", printed), printed


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_at_the_prompt_of_srun_pty_python_is_alone_and_a_step_is_a_cluster(slurm, mpi):
    ring = shlex.join(map(str, RING))
    typed = f"{ring}; srun --overlap -n2 {ring} < /dev/null; exit\n"
    shell = ["srun", f"--mpi={mpi}", "-n4", "--pty", "bash", "--norc"]
    members, printed = in_a_terminal(slurm, shell, typed)
    assert sorted(members) == ["worker:0 of 1", "worker:0 of 2", "worker:1 of 2"], printed
    assert "takes itself" not in printed


def test_a_program_under_srun_pty_runs_in_every_task(slurm):
    command = ["srun", "-n3", "--pty", "sh", "-c", '"$@"; exit', "sh", *RING]
    members, printed = in_a_terminal(slurm, command)
    assert members == ["worker:0 of 3"], printed


def test_a_heterogeneous_job_whose_rank_0_is_not_on_the_first_node(slurm):
    assert_ring([slurm("srun", "-n1", *RING, ":", "-n2", "-p", ALIAS, *RING)], workers(3))


def test_a_batch_script_is_alone_and_its_steps_are_clusters(slurm, tmp_path):
    script, log = tmp_path / "job.sh", tmp_path / "job.log"
    script.write_text('#!/bin/sh\n"$@" && srun "$@"\necho "ended with $?"\n')
    status, printed = output_of(slurm("sbatch", "-n2", "-o", log, script, *RING))
    assert status == 0, printed
    eventually(lambda: log.exists() and "ended with" in log.read_text(), 90)
    assert "ended with 0" in log.read_text()
    assert sorted(re.findall(r"ring: (\S+ of \d)", log.read_text())) == [
        "worker:0 of 1",
        "worker:0 of 2",
        "worker:1 of 2",
    ]


@pytest.mark.framework
def test_under_srun_torchrun_it_is_torchrun_that_counts(slurm):
    process = slurm("srun", "-n1", *TORCHRUN, "--standalone", "--nproc-per-node=2", SCRIPT)
    assert_ring([process], workers(2))
