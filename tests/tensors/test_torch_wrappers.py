"""torch tensors that have no memory of their own, and autograd's view of a receive."""

from types import SimpleNamespace

import numpy as np
import pytest

import rdma_transport as rt
from rdma_transport import collectives

pytestmark = pytest.mark.framework


@pytest.fixture
def mesh(torch):
    import torch.distributed as dist

    import rdma_transport.torch  # noqa: F401

    dist.init_process_group("rdma", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def exporter(tensor):
    return SimpleNamespace(__dlpack__=tensor.__dlpack__)


def opaque(torch, size):
    """As a quantized weight is."""

    class Packed(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return args[0]

    return torch.Tensor._make_wrapper_subclass(Packed, (size,), (1,), storage_offset=4)


def calls(me):
    return [
        lambda it: me.send("w", it),
        lambda it: me.send("w", {"part": it}),
        lambda it: me.irecv("w", out=it),
        lambda it: collectives.all_reduce(it, endpoint=me),
        rt.register,
    ]


@pytest.mark.parametrize("given", [lambda it: it, exporter], ids=["itself", "by dlpack"])
def test_slices_of_wrappers_that_stand_for_a_value_are_sent_and_filled(torch, me, mesh, given):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.tensor import DTensor, Replicate, Shard

    for wrap in [
        AsyncCollectiveTensor,
        lambda it: DTensor.from_local(it, mesh, [Shard(0)]),
        lambda it: DTensor.from_local(AsyncCollectiveTensor(it), mesh, [Replicate()]),
    ]:
        plain = torch.arange(6.0).view(2, 3)
        wrapper = wrap(plain)
        me.send("w", {"part": given(wrapper[:, 2:])})
        out = wrapper[:, 1:2]
        with rt.register(given(out)):
            me.recv("w", out={"part": given(out)})
        assert plain.tolist() == [[0, 2, 2], [3, 5, 5]]
        assert collectives.all_gather(given(out), endpoint=me).tolist() == [[[2], [5]]]


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_wrappers_without_a_value_are_refused_with_advice(torch, me):
    from torch._subclasses import FakeTensorMode

    for tensor, advice in [
        (opaque(torch, 8), "Packed has no memory of its own.*dequantize"),
        (exporter(opaque(torch, 8)), "Packed has no memory of its own"),
        (FakeTensorMode().from_tensor(torch.ones(8)[4:]), "fake tensor"),
        (torch.masked.masked_tensor(torch.ones(2), torch.ones(2) > 0), "get_mask"),
    ]:
        for call in calls(me):
            with pytest.raises(TypeError, match=advice):
                call(tensor)


def test_a_capsule_of_a_wrapper_is_refused(torch, me):
    hidden = SimpleNamespace(__dlpack__=lambda **_: torch.to_dlpack(opaque(torch, 8)))
    for call in calls(me):
        with pytest.raises(TypeError, match="no memory behind it"):
            call(hidden)


def test_a_zero_tensor_is_sent_as_zeros_and_cannot_be_filled(torch, me):
    zeros = torch._efficientzerotensor(4)[1:]
    me.send("w", zeros)
    with pytest.raises(TypeError, match="immutable"):
        me.recv("w", out=zeros)
    assert me.recv("w").tolist() == [0, 0, 0]


@pytest.mark.parametrize("transform", ["grad", "functionalize"])
def test_a_tensor_inside_a_transform_is_sent_as_its_value(torch, me, transform):
    def function(tensor):
        doubled = tensor * 2
        tail = doubled[1:]
        doubled.add_(1)
        me.send("w", tail)
        with pytest.raises(TypeError, match=r"torch\.func"):
            me.recv("w", out=tail)
        return doubled.sum()

    getattr(torch.func, transform)(function)(torch.arange(3.0))
    assert me.recv("w").tolist() == [3, 5]


# ---- Autograd ----


def receive_into(me, out):
    me.send("w", np.full(3, 5, np.float32))
    me.recv("w", out=out)


@pytest.mark.parametrize(
    "write",
    [
        receive_into,
        lambda me, it: receive_into(me, it[:]),
        lambda me, it: receive_into(me, exporter(it)),
        lambda me, it: (me.send("w", {"x": it}), me.recv("w", out={"x": it})),
        lambda me, it: collectives.all_reduce(it, endpoint=me),
    ],
    ids=["out", "a view", "by dlpack", "mapping", "all_reduce"],
)
def test_backward_raises_if_a_saved_tensor_was_written_to(torch, me, write):
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * saved).sum()
    write(me, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_backward_raises_if_a_tensor_was_saved_while_a_receive_was_filling_it(torch, me):
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    receive = me.irecv("w", out=saved)
    loss = (weight * saved).sum()
    me.send("w", torch.full((3,), 5.0))
    receive.wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    loss = (weight * saved).sum()
    receive.wait()
    loss.backward()
    assert weight.grad.tolist() == [5, 5, 5]


def test_backward_works_after_a_saved_tensor_was_only_read(torch, me):
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * saved).sum()
    with rt.register(saved):
        me.send("w", saved)
        collectives.all_gather(saved, endpoint=me)
    loss.backward()
    assert weight.grad.tolist() == [1, 1, 1]


def test_parameters_and_inference_tensors_can_be_out(torch, me):
    weight = torch.nn.Parameter(torch.ones(3))
    with torch.inference_mode():
        inside, outside = torch.ones(3), torch.ones(3)
        receive_into(me, inside)
    receive_into(me, outside)
    receive_into(me, weight)
    weight.square().sum().backward()
    assert (inside + outside).tolist() == weight.grad.tolist() == [10, 10, 10]
