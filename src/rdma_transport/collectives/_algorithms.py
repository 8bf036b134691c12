"""How dense arrays travel. Nothing is written to a target before the members have agreed."""

import collections
from collections.abc import Sequence

import numpy as np

import rdma_transport as rt
from rdma_transport.collectives import _group
from rdma_transport.collectives._call import Call
from rdma_transport.collectives._kernels import Reducer, coincide, overlap
from rdma_transport.collectives._staging import Array

# With its signature, this much still goes as one message on shm and tcp.
SMALL = 60 << 10
# Short enough to be reduced and passed on while it is in a cache.
SEGMENT = 512 << 10
# So many segments are under way beyond the one that is being reduced.
AHEAD = 1


def exchange(
    call: Call,
    signature: bytes,
    sources: list[Array | None],
    targets: list[Array | None],
    shapeless: bool = False,
) -> None:
    """Sends `sources[peer]` to each, and fills `targets[peer]`. None leaves a peer out.

    With `shapeless`, everyone is received from, and `targets` is given new arrays.
    """
    group = call.group
    me = group.position
    mine, home = sources[me], targets[me]
    if mine is not None and home is not None and coincide(mine, home):
        targets = [*targets[:me], None, *targets[me + 1 :]]
    distinct = {id(it): it for it in sources if it is not None}
    if overlap(list(distinct.values()), targets):
        copies = {key: it.copy() for key, it in distinct.items()}
        sources = [copies.get(id(it)) for it in sources]
    for peer in group.others:
        if (source := sources[peer]) is not None:
            call.isend("whole", source, peer)
    call.agree(signature)

    senders = [it for it in reversed(group.others) if shapeless or targets[it] is not None]
    receives = [call.irecv("whole", peer, targets[peer]) for peer in senders]
    mine, home = sources[me], targets[me]
    if mine is not None and home is not None:
        np.copyto(home, mine)
    elif mine is not None and shapeless:
        targets[me] = mine.copy()
    for peer, array in zip(senders, call.collect(receives), strict=True):
        targets[peer] = array


def relay(call: Call, signature: bytes, values: Array, root: int) -> None:
    """Spreads the root's flat array: a small one down a wide tree, a large one along a chain."""
    group = call.group
    width = _group.FAN_OUT if values.nbytes <= SMALL else 1
    place = (group.position - root) % group.size
    parent = (root + (place - 1) // width) % group.size
    children = [(root + it) % group.size for it in range(group.size)[width * place + 1 :][:width]]
    length = max(1, SEGMENT // values.itemsize if group.size > 2 else values.size)
    pieces = [values[start : start + length] for start in range(0, values.size, length)]

    if place == 0:
        for piece in pieces:
            for child in children:
                call.isend("piece", piece, child)
    call.agree(signature)
    if place > 0:
        receives = [call.irecv("piece", parent, piece) for piece in pieces]
        for piece, receive in zip(pieces, receives, strict=True):
            call.collect([receive])
            for child in children:
                call.isend("piece", piece, child)


def reduce_parts(
    call: Call,
    signature: bytes,
    reducer: Reducer,
    parts: list[Array],
    out: Array | None,
    takers: Sequence[int] = (),
) -> None:
    """Each member reduces everyone's `parts[its position]` into `out`, a segment at a time.

    It passes each result on to the others among `takers`, who store it over their own part.
    Every byte of a part crosses one link on its way there, and one for each taker.
    """
    group = call.group
    me = group.position
    # The segments from all the others are held at once.
    segment = max(SEGMENT // max(1, (group.size - 1) // 4), SEGMENT // 8)
    length = segment // parts[me].itemsize
    starts = range(0, max(part.size for part in parts), length)
    taking = me in takers
    takers = [peer for peer in group.others if peer in takers]
    senders = [peer for peer in range(group.size) if peer != me]

    incoming: collections.deque[list[rt.Transfer]] = collections.deque()
    outgoing: collections.deque[list[rt.Transfer]] = collections.deque()

    def post(start: int) -> None:
        wanted = start < parts[me].size
        incoming.append([call.irecv("part", peer) for peer in senders if wanted])
        transfers = []
        for peer in group.others:
            piece = parts[peer][start : start + length]
            if piece.size:
                transfers.append(call.isend("part", piece, peer))
                # The result can only come once the peer has all of the piece.
                if taking:
                    transfers.append(call.irecv("result", peer, piece))
        outgoing.append(transfers)

    for start in starts[:AHEAD]:
        post(start)
    call.agree(signature)
    for start in starts:
        if start + AHEAD * length < starts.stop:
            post(start + AHEAD * length)
        if pieces := call.collect(incoming.popleft()):
            result = pieces[0] if out is None else out[start : start + length]
            pieces.insert(me, parts[me][start : start + length])
            reducer.fold(pieces, result, group.size)
            outgoing[-1] += [call.isend("result", result, peer) for peer in takers]
        if len(outgoing) > 2 * AHEAD + 2:
            call.see_off(outgoing.popleft())
    for transfers in outgoing:
        call.see_off(transfers)
