"""What a faulty peer can do to the core, under ASan and UBSan.

FUZZ_SECONDS=60 has libFuzzer drive each target for that long instead, and needs clang.
"""

import math
import os
import re
from pathlib import Path

import conversations as c
import pytest

from support import c_programs
from support.c_programs import build, build_with_world, core_sources, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HERE = Path(__file__).resolve().parent
LIAR = [
    HERE / "fake_peer.c",
    HERE / "fake_transport.c",
    HERE.parent / "core" / "cluster.c",
    HERE.parent / "core" / "request.c",
]
SECONDS = os.environ.get("FUZZ_SECONDS")
EAGER_SEND = 6
HUGE = 1 << 40
LONGEST_FRAME = 98304


def build_target(target, sanitizer, *driver):
    source = HERE / f"fuzz_{target}.c"
    if target == "messages":
        return build_with_world(source.stem, sanitizer, source, *driver)
    return build(source.stem, sanitizer, source, *driver, *LIAR, *core_sources())


def write_all(folder, inputs):
    for index, content in enumerate(inputs):
        (folder / f"seed-{index:02}").write_bytes(content)
    return sorted(folder.glob("seed-*"))


@pytest.mark.parametrize(("target", "runs"), [("messages", 30_000), ("tcp", 1000), ("shm", 1000)])
def test_mutated_conversations_harm_nothing(target, runs, tmp_path):
    seeds = write_all(tmp_path, c.corpus(target))
    if SECONDS:
        limits = (f"-max_total_time={SECONDS}", "-max_len=2048", "-malloc_limit_mb=16")
        fuzzer = build_target(target, "libfuzzer")
        print(run(fuzzer, *limits, f"-artifact_prefix={tmp_path}/", tmp_path)[-400:])
    else:
        run(build_target(target, "address", HERE / "mutate.c"), c_programs.seeds(runs), 1, *seeds)


def test_a_description_that_changes_in_the_ring_harms_nothing(tmp_path):
    seeds = write_all(tmp_path, c.flickering() * 100)
    run(build_target("shm", "address", HERE / "mutate.c"), 0, 1, *seeds)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_thread_of_a_paced_send_has_no_race(transport, tmp_path):
    said = [content for name, (content, _) in c.honest(c.ENGINE_LARGE).items() if "paced" in name]
    seeds = write_all(tmp_path, said * 10)
    run(build_target(transport, "thread", HERE / "mutate.c"), 0, 1, *seeds)


@pytest.fixture
def replay(tmp_path):
    """Its program also checks that transfers to and from another peer go on, byte for byte."""
    wrap = ("malloc", "calloc", "realloc", "mmap")
    program = build("replay", "address", HERE / "replay.c", *LIAR, *core_sources(), wrap=wrap)

    def say(transport, content, *options):
        return run(program, transport, *write_all(tmp_path, [content]), *options)

    return say


def delivered(report):
    return {int(index) for index in re.findall(r"delivered: (\d+)", report)} - {EAGER_SEND}


def largest_allocation(report):
    return int(re.search(r"largest allocation: (\d+)", report)[1])


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_seeds_are_lawful_and_reach_the_transfers(replay, transport):
    for name, (content, expected) in c.honest(c.ENGINE_LARGE).items():
        if transport == "shm" or not name.startswith("shm"):
            report = replay(transport, content, "--hang-up")
            assert "it sent" not in report, name
            assert expected is None or delivered(report) == expected, name


def test_allocations_are_measured(replay):
    lawful = c.message(c.BUFFER_REQUEST, c.POOL, c.array((1 << 26,)), number=1, size=1 << 28)
    assert largest_allocation(replay("tcp", lawful, "--hang-up")) >= 1 << 28


def announcement(description, **fields):
    return c.message(c.BUFFER_REQUEST, c.POOL, description, **{"number": 1, "size": HUGE, **fields})


def fragments(first):
    """Of 12 MiB, and never ending."""
    pieces = [first.ljust(LONGEST_FRAME, b"\0"), *[bytes(LONGEST_FRAME)] * 127]
    return b"".join(c.frame(piece, c.PARTIAL) for piece in pieces)


HUGE_ARRAY = c.array((HUGE // 4,))
LARGE = 4 * math.prod(c.ENGINE_LARGE)
PACED = c.paced(LARGE)


def into_offer(path):
    fields = {"flags": c.OFFERED, "path": path, "number": 1, "size": LARGE, "buffer": 1}
    return c.message(c.TENSOR_WRITE, c.FLAT_OUT, c.array(c.ENGINE_LARGE), **fields)


PROTOCOL_ERRORS = {
    "text": (b"GET / HTTP/1.1\r\n\r\n", "a frame"),
    "frame of an unknown kind": (c.frame(b"abc", 9), "unknown kind"),
    "frame of 16 MiB": (c.head(c.MESSAGE, (1 << 24) - 1), "a frame"),
    "empty message": (c.frame(b""), "shorter than its head"),
    "unknown type": (c.message(99), "unknown type"),
    "key of 4 GiB": (c.message(c.ACK, key_length=2**32 - 1), "beyond the limits"),
    "description of 4 GiB": (c.message(c.ACK, description_length=2**32 - 1), "beyond the limits"),
    "description that never comes": (announcement(b"", description_length=64 << 20), "add up"),
    "eager tensor of 1 TiB": (
        c.message(c.TENSOR_WRITE, c.POOL, HUGE_ARRAY, number=1, size=HUGE),
        "beyond the limit",
    ),
    "size that its shape denies": (announcement(c.array((2, 2))), "disagrees"),
    "shape that overflows": (announcement(c.array((1 << 62, 4, HUGE // 4))), "malformed"),
    "a million absent parts": (
        announcement(b"\1\0\0\0" + (10**6).to_bytes(4, "little")),
        "malformed",
    ),
    "two parts in one position": (announcement(c.mapping(0, 0), size=68), "malformed"),
    "header out of order": (announcement(HUGE_ARRAY, number=2), "out of order"),
    "write beyond its offer": (
        c.message(
            c.TENSOR_WRITE,
            c.FLAT_OUT,
            HUGE_ARRAY,
            flags=c.OFFERED,
            path=c.STREAM,
            number=1,
            size=HUGE,
            buffer=1,
        ),
        "wrong size",
    ),
    "payload from nowhere": (c.head(c.CHUNK, 1000, 1), "not announced"),
    "empty fragment": (c.frame(b"", c.PARTIAL), "fragment"),
    "fragments beyond their message": (fragments(c.body(c.ACK)), "add up"),
    "fragments of a message beyond the limits": (
        fragments(c.body(c.ACK, description_length=1 << 30)),
        "beyond the limits",
    ),
    "short header without a definition": (c.frame(c.short(0)), "not defined"),
    "short header of another size": (c.defined(c.UNAWAITED) + c.frame(c.short(0, size=8)), "size"),
    "definition out of turn": (c.defined(c.UNAWAITED, 2000), "out of turn"),
    "pacing that was not offered": (into_offer(c.PACED), "not offered"),
    "loan that was not offered": (into_offer(c.IPC), "not offered"),
    "READY for an offer": (c.message(c.READY, buffer=1), "READY"),
    "READY for a stream": (into_offer(c.STREAM) + c.message(c.READY, buffer=1), "READY"),
    "FILLED for a stream": (
        into_offer(c.STREAM) + c.message(c.FILLED, buffer=1, size=LARGE),
        "FILLED",
    ),
    "GRANT for no send": (c.grant(1, number=99), "not due"),
    "GRANT before a response": (c.grant(1), "not due"),
    "empty GRANT": (PACED + c.grant(0), "not due"),
    "GRANT beyond the tensor": (PACED + c.grant(LARGE + 1), "not due"),
    "GRANTs that wrap around": (PACED + c.grant(2) + c.grant(2**64 - 1), "not due"),
    "GRANTs that add up to too much": (PACED + c.grant(LARGE - 1) + c.grant(2), "not due"),
    **{
        f"GRANT by {name}": (PACED + c.grant(LARGE, getattr(c, name)), "cannot be taken")
        for name in ("EAGER", "WRITE", "READ", "PACED", "IPC")
    },
}


@pytest.mark.parametrize("name", PROTOCOL_ERRORS)
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_an_offence_drops_that_peer_alone_without_a_large_allocation(replay, transport, name):
    content, words = PROTOCOL_ERRORS[name]
    report = replay(transport, content)
    assert re.search(rf"notice: it (sent|wrote) .*{words}", report)
    assert delivered(report) == set()
    assert largest_allocation(report) < 1 << 20


@pytest.mark.parametrize("address", [1, 3 << 20, HUGE, 1 << 63, 2**64 - 4096])
@pytest.mark.parametrize(("transport", "words"), [("shm", "be mapped"), ("tcp", "be taken")])
def test_a_grant_of_memory_that_is_not_there_drops_that_peer(replay, transport, words, address):
    report = replay(transport, PACED + c.grant(LARGE, c.MAP, address=address))
    assert re.search(rf"notice: .*cannot {words}", report)
    assert delivered(report) == set()
