"""torch's tensors, in and out."""

import warnings

import numpy as np
import pytest
from layouts import values

import rdma_transport as rt
from support import assert_same
from support.traffic import LARGE, both_sizes, offer, without_verbs

pytestmark = pytest.mark.framework

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
]


def bits(torch, tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_keeps_its_name_and_bits_in_each_direction(torch, me, name):
    for shape in [(3, 4), (), (0, 2)]:
        expected = values(shape, name)
        me.send("w", expected)
        tensor = me.recv("w", framework="torch")
        assert (type(tensor), tensor.dtype) == (torch.Tensor, getattr(torch, name))
        assert tensor.shape == shape
        assert not tensor.numel() or bits(torch, tensor) == expected.tobytes()

        out = torch.empty(shape, dtype=tensor.dtype)
        me.send("w", tensor)
        assert me.recv("w", out=out) is out
        me.send("w", out)
        assert_same(me.recv("w"), expected)


@both_sizes
@without_verbs
def test_views_arrive_as_their_values(torch, pair, size):
    base = torch.randn(size // 20, 6, dtype=torch.complex64)
    plain = base.numpy().copy()
    negative = base.conj().imag
    assert base.conj().is_conj()
    assert negative.is_neg()
    for view, expected in [
        (base.conj(), plain.conj()),
        (base.mH, plain.conj().T),
        (negative, -plain.imag),
        (base.T[1:, ::2], plain.T[1:, ::2]),
        (base[2].expand(3, 6), np.broadcast_to(plain[2], (3, 6))),
        (base[1, 2].conj(), np.array(plain[1, 2].conj())),
    ]:
        pair.a.send("w", view)
        assert_same(pair.b.recv("w"), expected)
    assert_same(base.numpy(), plain)


@without_verbs
def test_a_channels_last_out_is_filled_in_place(torch, pair):
    tensor = torch.randn(8, 3, 40, 50)
    out = torch.zeros(8, 3, 40, 50).to(memory_format=torch.channels_last)
    address = out.data_ptr()
    receive = offer(pair.a, pair.b, "w", out)
    pair.a.send("w", tensor)
    assert receive.wait() is out
    assert out.data_ptr() == address
    assert torch.equal(out, tensor)


def test_a_tensor_that_requires_grad_arrives_without_its_graph(torch, me):
    weight = torch.nn.Parameter(torch.arange(3.0))
    doubled = weight * 2
    me.send("w", {"leaf": weight, "inner": doubled})
    got = me.recv("w", framework="torch")
    assert [part.tolist() for part in got.values()] == [[0, 1, 2], [0, 2, 4]]
    assert not any(part.requires_grad for part in got.values())
    doubled.sum().backward()
    assert weight.grad.tolist() == [2, 2, 2]


@without_verbs
def test_one_models_state_fills_anothers_parameters(torch, pair):
    source, target = (torch.nn.Linear(300, 200) for _ in range(2))
    pair.a.send("w", source.state_dict())
    pair.b.recv("w", out=dict(target.named_parameters()))
    assert torch.equal(target.weight, source.weight)
    assert torch.equal(target.bias, source.bias)
    assert target.weight.requires_grad


def test_a_result_is_writable_aligned_and_outlives_the_endpoint(torch, me):
    me.send("w", np.ones(LARGE, np.float32))
    got = me.recv("w", framework="torch", device=torch.device("cpu"))
    me.close()
    assert got.data_ptr() % 64 == 0
    assert got.add_(1).sum() == 2 * LARGE


def test_a_result_is_on_the_cpu_whatever_the_default_device(torch, me):
    me.send("w", np.arange(3))
    with torch.device("meta"):
        assert me.recv("w", framework="torch").tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["float32", "complex64", "bfloat16"])
def test_the_other_byte_order_arrives_as_the_same_values(torch, me, name):
    tensor = np.arange(5).astype(name)
    me.send("w", tensor.byteswap().view(tensor.dtype.newbyteorder()))
    assert me.recv("w", framework="torch").tolist() == [0, 1, 2, 3, 4]


def test_a_dtype_that_torch_lacks_stays_receivable(torch, me):
    tensor = values((3,), "float8_e3m4")
    me.send("w", {"held": 1, "unheld": tensor})
    with pytest.raises(rt.TensorMismatchError, match="torch cannot hold float8_e3m4"):
        me.recv("w", framework="torch")
    assert_same(me.recv("w")["unheld"], tensor)


def test_dead_is_dead_in_torch_too(torch, me):
    me.send("w", rt.DEAD)
    assert me.recv("w", framework="torch") is rt.DEAD


def test_sending_leaves_a_storage_resizable(torch, me):
    tensor = torch.ones(4)
    me.send("w", tensor)
    me.recv("w", out=tensor)
    assert tensor.resize_(1000)[:4].tolist() == [1, 1, 1, 1]


@without_verbs
def test_isend_keeps_the_memory_of_a_tensor_that_is_given_other_data(torch, pair):
    tensor = torch.ones(LARGE)
    send = pair.a.isend("w", tensor)
    tensor.data = torch.zeros(LARGE)
    assert_same(pair.b.recv("w"), np.ones(LARGE, np.float32))
    send.wait()


def unsupported(torch):
    freed = torch.ones(100)
    freed.untyped_storage().resize_(0)
    with warnings.catch_warnings(action="ignore"):
        return [
            (torch.eye(2).to_sparse(), "sparse"),
            (torch.eye(2).to_sparse_csr(), "sparse"),
            (torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
            (torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantized"),
            (torch.empty(2, device="meta"), "meta"),
            (torch.empty(2, dtype=torch.bits8), "cannot be transferred"),
            (torch.nn.UninitializedParameter(), "cannot be transferred"),
            (freed, "resized"),
        ]


def test_tensors_without_dense_memory_are_type_errors(torch, me):
    me.send("w", 1)
    for tensor, message in unsupported(torch):
        with pytest.raises(TypeError, match=message):
            me.send("w", tensor)
        with pytest.raises(TypeError, match=message):
            me.recv("w", out=tensor)
    with pytest.raises(TypeError, match="cannot be transferred"):
        torch.vmap(lambda row: me.send("w", row))(torch.ones(2, 3))
    me.send("w", 2)
    assert [me.recv("w"), me.recv("w")] == [1, 2]


def test_views_that_cannot_be_filled_are_type_errors(torch, me):
    base = torch.zeros(3, dtype=torch.complex64)
    me.send("w", np.ones(3, np.complex64))
    for out, message in [
        (base.conj(), "conjugate"),
        (base.conj().imag, "negative"),
        (base[:1].expand(3), "share memory"),
    ]:
        with pytest.raises(TypeError, match=message):
            me.recv("w", out=out)
    assert not base.any()
    assert me.recv("w", out=base).tolist() == [1, 1, 1]


def test_more_than_64_dimensions_are_refused_at_once(torch, me):
    me.send("w", torch.ones((1,) * 64))
    for call in (me.isend, lambda key, out: me.irecv(key, out=out)):
        with pytest.raises(rt.ConfigError, match="65 dimensions; the limit is 64"):
            call("w", torch.ones((1,) * 65))
    assert me.recv("w", framework="torch").shape == (1,) * 64
