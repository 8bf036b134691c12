"""Registrations hold their pages in place, and none outlives them."""

import mmap
import weakref

import numpy as np
import pytest
from pages import map_again

import rdma_transport as rt
from support import assert_same, pattern
from support.traffic import LARGE, offer

SIZE = 320 << 10


def carry(pair, tensor, out):
    receive = offer(pair.a, pair.b, "w", out)
    pair.a.send("w", tensor)
    receive.wait()


def test_a_registration_keeps_its_tensor_until_it_is_closed_or_dropped():
    arrays = [np.ones(LARGE) for _ in range(3)]
    references = [weakref.ref(array) for array in arrays]
    closed, dropped = rt.register(arrays[0]), rt.register({"a": arrays[1], "b": arrays[2][::2]})
    del arrays
    assert isinstance(closed, rt.Registration)
    assert all(reference() is not None for reference in references)
    closed.close()
    closed.close()
    del dropped
    assert all(reference() is None for reference in references)


resizable_owners = pytest.mark.parametrize(
    ("make", "resize"),
    [
        (lambda: np.ones(SIZE, np.uint8), lambda it: it.resize(2 * SIZE, refcheck=False)),
        (lambda: bytearray(SIZE), lambda it: it.extend(bytes(SIZE))),
        (lambda: mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE), lambda it: it.resize(2 * SIZE)),
    ],
    ids=["array", "bytearray", "mmap"],
)


@resizable_owners
@pytest.mark.parametrize("view", [False, True], ids=["itself", "a view"])
def test_borrowed_memory_cannot_be_resized_until_its_transfer_ends(pair, make, resize, view):
    source, out = make(), make()

    def given(owner):
        return np.frombuffer(owner, np.uint8)[8:] if view else owner

    transfers = [pair.a.isend("there", given(source)), pair.a.irecv("back", out={"w": given(out)})]
    for owner in (source, out):
        with pytest.raises((ValueError, BufferError)):
            resize(owner)
    pair.b.send("back", {"w": pair.b.recv("there")})
    rt.wait_all(transfers)
    del transfers
    resize(source)
    resize(out)


def test_the_file_under_a_borrowed_memmap_cannot_be_unmapped(endpoint, tmp_path):
    out = np.memmap(tmp_path / "file", np.uint8, "w+", shape=SIZE)
    receive = endpoint().irecv("w", out=out)
    with pytest.raises(BufferError):
        out.base.close()
    receive.cancel()
    out.base.close()


def test_a_transfer_keeps_the_shape_that_its_array_began_with(pair):
    expected = pattern(SIZE).reshape(4, -1)
    source, out = expected.copy(), np.zeros_like(expected)
    transfers = [pair.a.isend("there", source), pair.a.irecv("back", out=out)]
    source.resize(2, 2, SIZE // 4)
    out.resize(SIZE)
    assert_same(got := pair.b.recv("there"), expected)
    pair.b.send("back", got)
    rt.wait_all(transfers)
    assert_same(out, expected.ravel())


@resizable_owners
@pytest.mark.parametrize("view", [False, True], ids=["itself", "a view"])
def test_registered_memory_cannot_be_resized_until_it_is_let_go(make, resize, view):
    owner = make()
    with (
        rt.register(np.frombuffer(owner, np.uint8)[8:] if view else owner),
        pytest.raises((ValueError, BufferError)),
    ):
        resize(owner)
    resize(owner)
    assert len(owner) == 2 * SIZE


def test_register_refuses_what_is_not_a_tensor_and_keeps_nothing():
    buffer = bytearray(SIZE)
    for bad in ("text", None, rt.DEAD, np.array([None]), {"good": buffer, "bad": [1]}):
        with pytest.raises(TypeError):
            rt.register(bad)
    buffer.clear()


def test_registered_tensors_of_every_layout_carry_their_latest_values(pair):
    source, out = np.zeros(2 * SIZE, np.uint8), np.zeros(2 * SIZE, np.uint8)
    frozen = source[:]
    frozen.flags.writeable = False
    for seed, part in enumerate([np.s_[:], np.s_[SIZE:], np.s_[::-2], np.s_[:0], np.s_[3:9]]):
        with rt.register(frozen[part]), rt.register(out[part]):
            for used in (np.s_[:], np.s_[SIZE + 1 :], np.s_[::-2]):
                source[:], out[:] = pattern(2 * SIZE, seed), 0
                carry(pair, frozen[used], out[used])
                assert_same(out[used], source[used])


def test_a_read_only_registration_does_not_stop_the_memory_being_out(pair):
    out = np.zeros(SIZE, np.uint8)
    with rt.register(memoryview(out).toreadonly()):
        carry(pair, pattern(SIZE), out)
    assert_same(out, pattern(SIZE))


def test_transfers_finish_though_their_registrations_are_closed(pair):
    source, out = pattern(SIZE), np.zeros(SIZE, np.uint8)
    with rt.register(source), rt.register(out):
        receive = offer(pair.a, pair.b, "first", out)
        send = pair.a.isend("second", source)
    pair.a.send("first", pattern(SIZE, 1))
    assert_same(receive.wait(), pattern(SIZE, 1))
    assert_same(pair.b.recv("second"), pattern(SIZE))
    send.wait()


# ---- Other pages at the same address ----


@pytest.mark.parametrize("registered", [False, True], ids=["plain", "registered each time"])
@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_memory_unmapped_and_mapped_again_at_one_address_carries_the_new_bytes(
    pair, first, registered
):
    source, out = (np.frombuffer(mmap.mmap(-1, SIZE), np.uint8) for _ in range(2))
    for seed in range(4):
        source[:] = pattern(SIZE, seed)
        with rt.register({"source": source, "out": out} if registered else {}):
            if first == "receiver":
                carry(pair, source, out)
            else:
                rt.wait_all([pair.a.isend("w", source), pair.b.irecv("w", out=out)])
        assert_same(out, pattern(SIZE, seed))
        map_again(source)
        map_again(out)


def test_a_cancelled_offer_leaves_no_registration_for_the_next_pages(pair):
    out = np.frombuffer(mmap.mmap(-1, SIZE), np.uint8)
    cancelled = offer(pair.a, pair.b, "w", out)
    assert cancelled.cancel()
    map_again(out)
    carry(pair, pattern(SIZE), out)
    assert_same(out, pattern(SIZE))
