"""Inputs for the fuzz targets (see input.h), written from docs/protocol.md."""

import math
import struct

MESSAGE, PARTIAL, CHUNK, PADDING = range(1, 5)
SEND, RECEIVE, CANCEL_OWN, ABORT_OWN, CLOSE, RELINK, HABITS, WORK = range(0xF0, 0xF8)
SCRIBBLE_ON_OURS, SCRIBBLE_ON_THEIRS, FLICKER, AWAIT_READY, AWAIT_END = range(0xF8, 0xFD)
TENSOR_REQUEST, BUFFER_REQUEST, BUFFER_RESPONSE, TENSOR_WRITE, BUFFER_IDLE, ACK = range(1, 7)
CANCEL, CANCEL_ACK, WITHDRAW, ABORT, GOODBYE, READY, GRANT, FILLED = range(7, 15)
STEP, OFFERED, LAST, LOST, BACKLOG, ASK = 1, 2, 4, 8, 32, 64
EAGER, STREAM, WRITE, READ, MAP, PACED, IPC = range(7)
FLOAT32 = 10
DEAD = struct.pack("<II", 2, 0)

# The victim's pending receives: scope, key and step. The first two have offered buffers 1 and 2.
FLAT_OUT = (b"", b"w", None)
STRIDED_OUT = (b"", b"w", 0)
POOL = (b"", b"bias", 0)
ANY_SOURCE = (b"", b"w", 1)
SMALL_OUT = (b"job", b"w", 0)
UNAWAITED = (b"", b"other", 7)
NAMELESS = (b"", b"", None)
ENGINE_LARGE = (4, 4100)
WORLD_LARGE = (4, 6)


def head(kind, length=0, tag=0):
    return struct.pack("<II", kind | length << 8, tag)


def frame(body, kind=MESSAGE):
    return head(kind, len(body)) + body


def body(kind, name=NAMELESS, description=b"", payload=b"", **fields):
    scope, key, step = name
    layout = {
        "flags": 0,
        "path": EAGER,
        "scope_length": len(scope),
        "key_length": len(key),
        "description_length": len(description),
        "released": 0,
        "step": step or 0,
        "number": 0,
        "size": len(payload),
        "buffer": 0,
        "address": 0,
        "token": 0,
    } | fields
    layout["flags"] |= STEP * (step is not None)
    return struct.pack("<4B3I6Q", kind, *layout.values()) + scope + key + description + payload


def message(*arguments, **fields):
    return frame(body(*arguments, **fields))


def part(shape, name=b""):
    return struct.pack(f"<BBH{len(shape)}Q", FLOAT32, len(shape), len(name), *shape) + name


def array(shape):
    return struct.pack("<II", 0, 1) + part(shape)


def mapping(*positions):
    """Of scalars, with a payload of 64 bytes for each but the last."""
    parts = b"".join(part((), b"part %d" % index) for index in range(len(positions)))
    return (
        struct.pack("<II", 1, len(positions))
        + parts
        + struct.pack(f"<{len(positions)}I", *positions)
    )


def small(name, number=1):
    return body(TENSOR_WRITE, name, array((2, 2)), bytes(16), number=number)


def defined(name, id_=1):
    return message(TENSOR_WRITE, name, array((2, 2)), bytes(16), number=1, buffer=id_)


def short(step, id_=1, size=16):
    return struct.pack("<BBHIQ", 128, STEP, id_, 0, step) + bytes(size)


def grant(size, path=STREAM, **fields):
    return message(GRANT, **{"number": 1, "buffer": 1, "size": size, "path": path, **fields})


def paced(size):
    """Takes the victim's first send, which is then ready for grants."""
    return message(BUFFER_RESPONSE, number=1, size=size, path=PACED, buffer=1) + head(AWAIT_READY)


def honest(shape):
    """Name: what a lawful peer says, and which of the victim's transfers that delivers."""
    size = 4 * math.prod(shape)

    def announce(name, number=1):
        return message(BUFFER_REQUEST, name, array(shape), number=number, size=size)

    def into_offer(name, buffer, **fields):
        fields = {"number": 1, "path": STREAM, **fields}
        return message(
            TENSOR_WRITE, name, array(shape), flags=OFFERED, size=size, buffer=buffer, **fields
        )

    def respond(number, path=STREAM):
        return message(BUFFER_RESPONSE, number=number, size=size, path=path, buffer=number)

    def chunks(tag):
        return head(CHUNK, 10, tag) + frame(b"", PADDING) + head(CHUNK, size - 10, tag)

    write = message(TENSOR_WRITE, number=1, size=size, path=STREAM, buffer=3)
    offer = message(
        TENSOR_REQUEST, FLAT_OUT, array(shape), number=3, size=size, path=STREAM, buffer=9
    )
    sent = head(AWAIT_END, 0, 5)
    mapped = grant(7, MAP) + grant(9) + grant(size - 16, MAP, address=2 << 20)
    tombstone = message(BUFFER_REQUEST, POOL, DEAD, flags=LOST, number=1)
    return {
        "eager": (frame(small(SMALL_OUT)) + frame(small(ANY_SOURCE, 2)), {3, 4}),
        "short": (defined((b"", b"w", 9)) + frame(short(1)), {3}),
        "short fragments": (
            defined((b"", b"bias", 9)) + frame(short(0)[:20], PARTIAL) + frame(short(0)[20:]),
            {2},
        ),
        "unexpected": (frame(small(UNAWAITED)) + announce(UNAWAITED, 2), set()),
        "mapping": (message(TENSOR_WRITE, POOL, mapping(2, 0, 1), bytes(132), number=1), {2}),
        "dead": (message(TENSOR_WRITE, FLAT_OUT, DEAD, number=1), {0}),
        "mismatch": (frame(small(FLAT_OUT)) + announce(SMALL_OUT, 2), set()),
        "fragments": (frame(small(POOL)[:70], PARTIAL) + frame(small(POOL)[70:]), {2}),
        "flat offer": (into_offer(FLAT_OUT, 1) + chunks(1), {0}),
        "strided offer": (into_offer(STRIDED_OUT, 2) + chunks(2), {1}),
        "announced": (announce(POOL) + write + chunks(3), {2}),
        "withdrawn": (announce(POOL) + message(WITHDRAW, number=1), set()),
        "tombstone": (tombstone + frame(small(POOL, 2)), set()),
        "backlog": (
            message(ACK, POOL, flags=BACKLOG)
            + message(BUFFER_REQUEST, POOL, array(shape), flags=ASK, number=1, size=size)
            + write
            + chunks(3),
            {2},
        ),
        "ask": (message(TENSOR_REQUEST, UNAWAITED, flags=ASK), set()),
        "responses": (respond(1) + respond(3) + message(ACK, number=3, released=300), None),
        "offer": (
            offer + message(CANCEL, FLAT_OUT, buffer=9) + message(CANCEL_ACK, buffer=1),
            set(),
        ),
        "abort": (message(ABORT, POOL, b"on purpose") + announce(POOL), set()),
        "goodbye": (
            announce(POOL) + message(GOODBYE) + write + chunks(3) + message(GOODBYE, flags=LAST),
            {2},
        ),
        "paced": (paced(size) + grant(1) * 3 + grant(size - 3) + sent, {5}),
        "paced halfway": (paced(size) + grant(size // 2), set()),
        "shm paced": (paced(size) + mapped + sent, {5}),
        "shm map": (into_offer(FLAT_OUT, 1, path=MAP, address=64, token=1), {0}),
        "shm read": (respond(1, READ) + message(BUFFER_IDLE, number=1), {5}),
    }


def corpus(target):
    """What a target starts from: the honest conversations, and its own tricks among them."""
    said = {
        name: bytes_
        for name, (bytes_, _) in honest(
            WORLD_LARGE if target == "messages" else ENGINE_LARGE
        ).items()
    }
    if target == "messages":
        return [*said.values(), *_with_callers(said)]
    return [*said.values(), *(_with_scribbles(said) if target == "shm" else [])]


def _with_callers(said):
    work = head(WORK) * 4
    over_verbs = head(RELINK) + head(RECEIVE, 5) + head(CANCEL_OWN, 0, 8)
    return [
        head(CANCEL_OWN) + said["flat offer"] + head(RECEIVE, 9),
        message(TENSOR_REQUEST, FLAT_OUT, number=3, size=96, path=STREAM) + head(SEND, 5) + work,
        said["responses"] + head(CANCEL_OWN, 0, 5) + work,
        head(ABORT_OWN, 0, 2) + said["strided offer"],
        head(CLOSE) + said["announced"] + said["eager"],
        said["unexpected"] + head(RELINK, 1, 1) + said["tombstone"],
        over_verbs + message(CANCEL_ACK, buffer=3),
        head(HABITS, 100, 30) + over_verbs + work + said["mapping"],
    ]


def _with_scribbles(said):
    return [
        said["responses"] + head(SCRIBBLE_ON_THEIRS, 0x80, 7),
        said["shm read"] + head(SCRIBBLE_ON_THEIRS, 3, 4096),
        said["shm map"] + head(SCRIBBLE_ON_OURS, 3, 4096 + 8),
        said["eager"] + head(SCRIBBLE_ON_OURS, 0x40, 36864 + 2),
        *flickering(),
    ]


def flickering():
    """Descriptions that change after they were checked: to that of a smaller `out`, or to more."""
    too_large = message(TENSOR_WRITE, SMALL_OUT, array((2, 130)), bytes(1040), number=1)
    last_extent = 8 + 64 + 4 + 20
    return [
        head(FLICKER, 128, last_extent) + too_large,
        head(FLICKER, 1, last_extent + 1) + frame(small(POOL)),
    ]
