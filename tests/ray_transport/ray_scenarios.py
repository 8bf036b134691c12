"""What the driver does for each test. Actors are shared, since each takes seconds to start."""

import contextlib
import ctypes
import os
import pickle
import re
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
import torch
from ray.experimental import set_target_device_for_ref, set_target_for_ref, wait_tensor_freed
from ray.experimental.rdt.util import get_tensor_transport_manager

import rdma_transport as rt
import rdma_transport.ray
from rdma_transport.ray import _reader, _tensors, _transport
from support.patience import eventually

LARGE = 1 << 20
# Rank 3 of a job whose other members never come.
LAUNCHER = {"RANK": "3", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def make_class():
    """A local class is pickled whole, as a script's is."""
    rdma_transport.ray.register()

    @ray.remote(num_cpus=0, max_restarts=-1)
    class Actor:
        def __init__(self, environment, is_source=False):
            os.environ.update(environment)
            if is_source:
                rdma_transport.ray.register()

        def call(self, function, *arguments):
            return function(self, *arguments)

        @ray.method(tensor_transport="rdma")
        def give(self, function, *arguments):
            return function(self, *arguments)

    return Actor


class Actors:
    """`shm` and `tcp` read over those links, from `source`. The driver reads over shm."""

    def __init__(self):
        actor = make_class()
        self.source = actor.remote(LAUNCHER, is_source=True)
        self.shm = actor.remote({**LAUNCHER, "RDMA_TRANSPORT_TRANSPORT": "shm"})
        self.tcp = actor.remote(
            {"RDMA_TRANSPORT_TRANSPORT": "tcp", "RDMA_TRANSPORT_PEER_TIMEOUT": "2"}
        )
        self.readers = [self.shm, self.tcp]
        for it in (self.source, *self.readers):
            pid_of(it)

    def give(self, function, *arguments, transport="rdma"):
        ref = self.source.give.options(tensor_transport=transport).remote(function, *arguments)
        ray.wait([ref], timeout=30, fetch_local=False)
        return ref


def run(actor, function, *arguments):
    return ray.get(actor.call.remote(function, *arguments), timeout=40)


def pid_of(actor):
    return ray.get(
        actor.call.options(max_task_retries=-1).remote(lambda _: os.getpid()), timeout=60
    )


def ramp(_=None):
    return torch.arange(LARGE)


def is_ramp(_, tensor):
    return torch.equal(tensor, ramp())


def keep_ramp(actor):
    actor.kept = ramp()
    return actor.kept


def our_endpoint():
    (endpoint,) = (it for it in rt.endpoints() if it.name.startswith("ray:"))
    return endpoint


def metadata_of(ref):
    manager = ray._private.worker.global_worker.rdt_manager
    return manager.wait_for_tensor_transport_metadata(ref.hex(), 30)


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        threads = Path(f"/proc/{pid}/task")
        eventually(lambda: all("\tT (" in (it / "status").read_text() for it in threads.iterdir()))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


# ---- Values ----


def variety(_=None):
    matrix = torch.arange(24.0).reshape(4, 6)
    dtypes = {it for it in vars(torch).values() if isinstance(it, torch.dtype)}
    patterns = torch.arange(96, dtype=torch.uint8)
    return {
        **{
            str(dtype): (patterns % 2 if dtype == torch.bool else patterns).view(dtype)[::2]
            for dtype in sorted(dtypes, key=str)
            if not str(dtype).startswith("torch.q")
        },
        "large": ramp(),
        "transposed": matrix.T,
        "broadcast": torch.arange(3).expand(5, 3),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "empty": torch.empty(0, 3),
        "0-d": torch.tensor(7),
        "0-d float8": torch.tensor(2.0).to(torch.float8_e5m2),
        "with grad": torch.ones(2, requires_grad=True) * 3,
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "tied": matrix,
        "tied too": matrix.detach(),
        **{f"many {index}": torch.full((2,), index) for index in range(1000)},
    }


def bits(tensor):
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    tensor = tensor.detach().resolve_conj()
    return tensor.view(integers.get(tensor.element_size(), tensor.dtype))


def check_variety(_, got):
    expected = variety()
    assert list(got) == list(expected)
    for name, tensor in expected.items():
        assert (type(got[name]), got[name].dtype) == (type(tensor), tensor.dtype), name
        assert torch.equal(bits(got[name]), bits(tensor)), name
    assert got["tied"].data_ptr() == got["tied too"].data_ptr()


def links(_):
    return {peer["transport"] for peer in our_endpoint().stats()["peers"].values()}


def any_tensors_reach_an_actor(actors, link, transport):
    reader = getattr(actors, link)
    run(reader, check_variety, actors.give(variety, transport=transport))
    assert run(reader, links) == {link}


def any_tensors_reach_the_driver(actors, transport):
    ref = actors.give(variety, transport=transport)
    others = [
        actors.give(lambda _: "no tensors", transport=transport),
        actors.tcp.give.remote(ramp),
    ]
    got, text, tensor = ray.get([ref, *others])
    check_variety(None, got)
    assert text == "no tensors" and is_ramp(None, tensor)


def put_works_in_the_driver_and_in_actors(actors):
    ref = ray.put(ramp(), _tensor_transport="rdma")
    assert all(run(reader, is_ramp, ref) for reader in actors.readers)
    refs = run(actors.source, lambda _: [ray.put(ramp(), _tensor_transport="rdma")])
    assert is_ramp(None, ray.get(refs[0]))
    assert run(actors.tcp, lambda _, refs: is_ramp(_, ray.get(refs[0])), refs)


def target_buffers_are_filled(actors, transport):
    def tensors(_=None):
        first = ramp()
        return [first, first.detach(), torch.ones(3, dtype=torch.uint8).view(torch.bits8)]

    ref = actors.give(tensors, transport=transport)
    targets = [torch.zeros_like(bits(it)).view(it.dtype) for it in tensors()]
    set_target_for_ref(ref, targets)
    for got, target, expected in zip(ray.get(ref), targets, tensors(), strict=True):
        assert got is target and torch.equal(bits(got), bits(expected))
    set_target_device_for_ref(ref, "cpu")
    assert is_ramp(None, ray.get(ref)[1])


def tensors_for_a_gpu_are_allocated_tied_alike(_):
    matrix = torch.ones(2, 2)
    tensors = [matrix, matrix.T, matrix.detach(), torch.ones(3, device="meta")]
    made = _tensors.allocate([(it.shape, it.dtype) for it in tensors], _tensors.placements(tensors))
    assert made[0].data_ptr() == made[2].data_ptr() != made[1].data_ptr()
    assert made[0] is not made[2]
    assert [it.device.type for it in made] == ["cpu", "cpu", "cpu", "meta"]


def a_sparse_tensor_fails_its_task(actors):
    with pytest.raises(TypeError, match="sparse"):
        ray.get(actors.give(lambda _: torch.eye(2).to_sparse()), timeout=30)
    assert is_ramp(None, ray.get(actors.give(ramp)))


def the_actors_own_cluster_is_left_alone(actors):
    def start(_):
        assert rt.endpoints() == [our_endpoint()]
        rt.init(rank=0, size=1)
        torch.distributed.init_process_group(
            "rdma", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        rt.send("mine", 5, dst=0)
        return ramp()

    def finish(_):
        assert rt.recv("mine", src=0) == 5 and not rt.guests()
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        rt.shutdown()
        return ramp()

    ray.get(actors.give(ramp))
    for function in (start, finish):
        assert run(actors.shm, is_ramp, actors.give(function))


def the_token_is_not_shown(actors):
    ref = actors.give(ramp)
    metadata = metadata_of(ref)
    token = metadata.location.address.rpartition("/")[2]
    assert len(token) == 32 and token not in repr(metadata)


def the_documented_example_runs(_):
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    (example,) = re.findall(r"```py\n(.*?)```", page, re.S)
    exec(example, {"__name__": "__main__"})


# ---- Lifetimes ----


def a_tensor_is_freed_with_its_reference(actors, transport):
    def watched(actor):
        tensor = ramp()
        actor.watches = weakref.ref(tensor), weakref.ref(tensor.untyped_storage())
        return tensor

    def alive(actor):
        return [watch() is not None for watch in actor.watches]

    ref = actors.give(watched, transport=transport)
    assert all(ray.get([reader.call.remote(is_ramp, ref) for reader in actors.readers * 3]))
    assert run(actors.source, alive) == [True, True]
    del ref
    eventually(lambda: run(actors.source, alive) == [False, False])


def snapshots_are_freed(actors):
    def resident(actor):
        wait_tensor_freed(actor.kept, 20)
        # The heap keeps the pages of torch's freed tensors.
        ctypes.CDLL(None).malloc_trim(0)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    sizes = []
    for _ in range(40):
        ray.get(actors.give(keep_ramp))
        sizes.append(run(actors.source, resident))
    assert sizes[-1] - sizes[9] < 10 * ramp().nbytes


def a_later_change_does_not_reach_readers(actors):
    ref = actors.give(keep_ramp)
    run(actors.source, lambda actor: actor.kept.zero_().shape)
    assert all(run(reader, is_ramp, ref) for reader in actors.readers)


def zero_copy_lends_until_the_tensor_is_freed(actors):
    ref = actors.give(keep_ramp, transport="rdma_zero_copy")
    run(actors.source, lambda actor: actor.kept.zero_().shape)
    assert not ray.get(ref).any()
    with pytest.raises(TimeoutError):
        run(actors.source, lambda actor: wait_tensor_freed(actor.kept, 0.05))
    del ref
    run(actors.source, lambda actor: wait_tensor_freed(actor.kept, 20))


def a_late_reader_is_told_that_the_object_is_freed(actors):
    transport = get_tensor_transport_manager("RDMA")
    ref = actors.give(keep_ramp)
    metadata = metadata_of(ref)
    del ref
    run(actors.source, lambda actor: wait_tensor_freed(actor.kept, 20))
    later = []
    while True:
        for targets in (None, [ramp()]):
            with pytest.raises(rt.TransferCancelledError, match="it has been freed"):
                transport.recv_multiple_tensors("late", metadata, None, targets)
        if metadata.location.key in [metadata_of(it).location.key for it in later]:
            return
        later.append(actors.give(lambda _: torch.ones(3)))
        assert len(later) < 30, "the key was not used again"


# ---- Failures ----


def a_frozen_source_fails_the_reader(actors):
    ref = actors.give(ramp)
    assert run(actors.tcp, is_ramp, ref) and is_ramp(None, ray.get(ref))
    pid, target = pid_of(actors.source), torch.zeros_like(ramp())
    with frozen(pid):
        reading = actors.tcp.call.remote(is_ramp, ref)
        set_target_for_ref(ref, [target])
        with pytest.raises(ray.exceptions.GetTimeoutError):
            ray.get(ref, timeout=0.2)
        with pytest.raises(rt.PeerLostError, match=f"{ref.hex()} from actor .*process {pid}"):
            ray.get(reading, timeout=20)
    assert run(actors.tcp, is_ramp, ref)
    assert not target.any()
    assert is_ramp(None, ray.get(ref))


def abort_ends_a_fetch(actors, linked):
    transport = get_tensor_transport_manager("RDMA")
    ref = actors.give(ramp)
    ray.get(ref)
    if not linked:
        disconnect_all()
    with frozen(pid_of(actors.source)), ThreadPoolExecutor() as pool:
        reading = pool.submit(transport.recv_multiple_tensors, ref.hex(), metadata_of(ref), None)
        time.sleep(0.1)
        transport.abort_transport("another object", None)
        assert not reading.done()
        eventually(lambda: transport.abort_transport(ref.hex(), None) or reading.done())
        with pytest.raises(rt.TransferCancelledError, match=ref.hex()):
            reading.result()
    assert is_ramp(None, ray.get(ref))


def disconnect_all():
    for guest in our_endpoint().guests:
        our_endpoint().disconnect(guest)


def a_first_connection_to_a_frozen_source_is_given_up(actors):
    ref = actors.give(ramp)
    ray.get(ref)
    disconnect_all()
    with frozen(pid_of(actors.source)), pytest.MonkeyPatch.context() as patch:
        patch.setattr(_reader, "_CONNECT_TIME", 1.0)
        with pytest.raises(ray.exceptions.GetTimeoutError):
            ray.get(ref, timeout=0.1)
        with pytest.raises(rt.PeerLostError, match="frozen"):
            ray.get(ref)
    assert is_ramp(None, ray.get(ref))


def a_frozen_reader_does_not_keep_a_tensor(actors):
    def start_and_freeze(actor, pickled):
        transport = get_tensor_transport_manager("RDMA_ZERO_COPY")
        metadata = pickle.loads(pickled)
        transport.recv_multiple_tensors("first", metadata, None)
        actor.request = transport.fetch_multiple_tensors("second", metadata, None)
        signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)

    ref = actors.give(keep_ramp, transport="rdma_zero_copy")
    pid = pid_of(actors.shm)
    stopping = actors.shm.call.remote(start_and_freeze, pickle.dumps(metadata_of(ref)))
    try:
        eventually(lambda: "\tT (" in Path(f"/proc/{pid}/status").read_text())
        del ref
        run(actors.source, lambda actor: wait_tensor_freed(actor.kept, 10))
    finally:
        os.kill(pid, signal.SIGCONT)
    ray.get(stopping)


def restart(actor):
    pid = pid_of(actor)
    ray.kill(actor, no_restart=False)
    eventually(lambda: pid_of(actor) != pid, 60)


def a_dead_source_fails_its_readers_and_restarts(actors):
    ref = actors.give(ramp)
    assert all(run(reader, is_ramp, ref) for reader in actors.readers)
    disconnect_all()
    token = metadata_of(ref).location.address.rpartition("/")[2]
    pids = [pid_of(reader) for reader in actors.readers]
    restart(actors.source)
    for reading in (ref, *(reader.call.remote(is_ramp, ref) for reader in actors.readers)):
        with pytest.raises(rt.PeerLostError, match=f"{ref.hex()} from actor") as raised:
            ray.get(reading, timeout=10)
        assert token not in str(raised.value)
    ref = actors.give(ramp)
    assert all(run(reader, is_ramp, ref) for reader in actors.readers)
    assert is_ramp(None, ray.get(ref))
    assert pids == [pid_of(reader) for reader in actors.readers]
    _, connections = _transport._open()
    assert not any(token in address for address in connections._by_address)


def a_dead_reader_is_forgotten_and_restarts(actors):
    def guests(_):
        return set(our_endpoint().guests)

    ref = actors.give(ramp)
    assert all(run(reader, is_ramp, ref) for reader in actors.readers)
    before = run(actors.source, guests)
    restart(actors.shm)
    eventually(lambda: run(actors.source, guests) < before)
    assert all(run(reader, is_ramp, ref) for reader in actors.readers)
