"""Which ports members listen on. Each test has a host to itself, so all of them are free."""

import contextlib
import importlib.util
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import rdma_transport as rt
from rdma_transport._cluster import listening
from support import eventually

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "node[1-2]"}
MASTER = {"MASTER_ADDR": "node1", "MASTER_PORT": "29500"}


@pytest.fixture
def host(site):
    made = site.host("node1")
    site.switch().plug(made, "eth0", "192.0.2.1/24")
    made.resolve("node1", "192.0.2.1")
    return made


def _member(parent, endpoints, arguments, without_torch):
    hidden = mock.patch.object(importlib.util, "find_spec", return_value=None)
    with contextlib.ExitStack() as made, hidden if without_torch else contextlib.nullcontext():
        parent.hear()
        for _ in range(endpoints):
            me = made.enter_context(rt.Endpoint(connect_timeout=60, timeout=60, **arguments))
            me.send("ring", me.rank, (me.rank + 1) % me.size)
            assert me.recv("ring", (me.rank - 1) % me.size) == (me.rank - 1) % me.size
        parent.say()
        parent.hear()


def ports_of(host, environments, endpoints=1, without_torch=True, given=False, **arguments):
    """Those that are listened on while the members run. Rank 0 is the last to start."""
    size = len(environments)
    members = [
        host.call(
            _member,
            endpoints,
            arguments | ({"rank": rank, "size": size} if given else {}),
            without_torch,
            environment=environment,
        )
        for rank, environment in enumerate(environments)
    ]
    before = len(host.listening())
    for member in members[1:]:
        member.say()
    if without_torch:
        eventually(lambda: len(host.listening()) == before + size - 1)
    members[0].say()
    for member in members:
        member.hear(90)
    ports = sorted(int(address.rpartition(":")[2]) for address in host.listening())
    for member in members:
        member.say()
    for member in members:
        member.hear()
    return ports


def srun(size, **more):
    step = {**STEP, "SLURM_STEP_NUM_TASKS": str(size), **more}
    return [step | {"SLURM_PROCID": str(rank)} for rank in range(size)]


def ranks(size, **more):
    return [{"RANK": str(rank), "WORLD_SIZE": str(size), **more} for rank in range(size)]


@pytest.mark.parametrize(
    "environments",
    [
        srun(4),
        srun(4, SLURM_STEP_NODELIST="node1"),
        ranks(4, RDMA_TRANSPORT_ROOT="node1:30002"),
        ranks(4, **MASTER | {"MASTER_PORT": "30003"}),
    ],
    ids=["srun", "one host", "root", "MASTER_ADDR"],
)
def test_one_port_for_each_member_is_enough(host, environments):
    assert ports_of(host, environments, ports="30000-30003") == [30000, 30001, 30002, 30003]


def test_the_roots_of_further_endpoints_are_in_the_range_too(host):
    assert ports_of(host, srun(2), 3, ports="30000-30005") == list(range(30000, 30006))
    ports = ports_of(host, ranks(2, **MASTER), 3, ports="30000-30004")
    assert ports == [29500, *range(30000, 30005)]


def test_without_a_range_each_step_derives_a_root_port_of_its_own(host):
    steps = [{}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "8"}]
    roots = {ports_of(host, srun(2, **step))[0] for step in steps}
    assert len(roots) == 3
    assert roots < set(range(20000, 32000))


@pytest.mark.framework
def test_through_a_store_with_ranks_given_beside_an_inherited_one(host):
    pod = MASTER | {"RANK": "0", "WORLD_SIZE": "1"}
    ports = ports_of(host, [pod, pod], without_torch=False, given=True, ports="30000-30001")
    assert ports == [29500, 30000, 30001]


def _fill(parent, count):
    """From many threads at once. Returns the ports, the attempts, and what one more is told."""
    ports = range(30000, 30000 + count)

    def listen(number):
        return listening.listen_on_any_port(this_host_only=bool(number % 2), ports=ports)

    with (
        mock.patch.object(socket, "create_server", wraps=socket.create_server) as attempts,
        ThreadPoolExecutor(16) as threads,
    ):
        listeners = list(threads.map(listen, range(count)))
    with pytest.raises(rt.ConfigError) as failure:
        listen(0)
    taken = sorted(listener.getsockname()[1] for listener in listeners)
    return taken, len(attempts.call_args_list), str(failure.value)


def test_a_range_fills_without_a_quadratic_number_of_attempts_and_is_then_used_up(host):
    taken, attempts, failure = host.call(_fill, 400).hear()
    assert taken == list(range(30000, 30400))
    # Trying them in order takes 80,200 attempts, and at random about 5,400.
    assert attempts < 16_000
    assert "no port of 30000-30399 (RDMA_TRANSPORT_PORTS) is free" in failure
