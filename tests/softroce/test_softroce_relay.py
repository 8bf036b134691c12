"""Passing a guest's output on."""

import pytest

from rdma_transport.softroce._relay import Relay
from rdma_transport.softroce._scripts import END_OF_OUTPUT


@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_bytes_survive_however_they_are_cut(piece, capfdbinary):
    output = bytes(range(256)) + END_OF_OUTPUT[:-1] + b"\r\n\xff"
    stream = output + END_OF_OUTPUT + b"too late"
    relay = Relay(1)
    for start in range(0, len(stream), piece):
        relay.feed(stream[start : start + piece])
    assert relay.ended
    assert capfdbinary.readouterr().out == output


def test_a_lone_guests_partial_line_is_not_held_back(capfdbinary):
    Relay(1).feed(b"...")
    assert capfdbinary.readouterr().out == b"..."


def test_two_guests_do_not_split_each_others_lines(capfdbinary):
    first, second = Relay(1, b"[0] "), Relay(1, b"[1] ")
    first.feed(b"one ")
    second.feed(b"other\n\n")
    first.feed(b"line\nunfinished")
    first.flush()
    assert capfdbinary.readouterr().out == b"[1] other\n[1] \n[0] one line\n[0] unfinished\n"
