"""A verbs peer written from docs/protocol.md alone, to prove that the page is enough.

It shares no code with the library: it needs only the system's Python and pyverbs. Each line of
standard input is a JSON list of a method of `Peer` and its arguments, and is answered by one line.
"""

import collections
import hashlib
import hmac
import ipaddress
import itertools
import json
import os
import random
import select
import socket
import struct
import sys

import pyverbs.enums as verbs
from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context, get_device_list
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

MESSAGE, PARTIAL, CHUNK, PADDING = range(1, 5)
TENSOR_REQUEST, BUFFER_REQUEST, BUFFER_RESPONSE, TENSOR_WRITE = range(1, 5)
ACK, CANCEL, CANCEL_ACK, GOODBYE = 6, 7, 8, 11
STEP, OFFERED, LAST = 1, 2, 4
EAGER, STREAM, WRITE = range(3)
PATHS = {"stream": STREAM, "write": WRITE}
DTYPES = {"uint8": (5, 1), "int32": (3, 4), "float32": (10, 4), "float64": (11, 8)}

DEVICE = os.environ.get("RDMA_DEVICE") or get_device_list()[0].name.decode()
PORT = 1
SLOT = 8704
LONGEST_BODY = 8696
# The fewest allowed, so that a mistake about credit on either side shows at once.
RECEIVES = 8
PIECE = 50_000
ROOM = 16 << 20
LOW_32 = 0xFFFFFFFF
HEAD = struct.Struct("<BBBBIII6Q")


class Notes:
    """The handshake's side of the TCP connection."""

    def __init__(self, connection):
        self.connection = connection

    def send(self, kind, **fields):
        text = json.dumps({"type": kind, **fields}).encode()
        self.connection.sendall(b"RDMT" + struct.pack("<I", len(text)) + text)
        return text

    def read(self, kind):
        magic, length = struct.unpack("<4sI", self.connection.recv(8, socket.MSG_WAITALL))
        assert magic == b"RDMT"
        text = self.connection.recv(length, socket.MSG_WAITALL)
        fields = json.loads(text)
        assert fields["type"] == kind, fields
        return fields, text

    def step(self, **fields):
        self.send("step", problem="", **fields)
        theirs, _ = self.read("step")
        assert theirs["problem"] == "", theirs
        return theirs


def shake_hands(notes, calling, members, rank, secret):
    lines = "".join(
        f"worker:{index} {address.replace('127.0.0.1', 'localhost')}\n"
        for index, address in enumerate(members)
    )
    cluster = hashlib.sha256(lines.encode()).hexdigest()
    hello = {
        "version": 2,
        "name": f"worker:{rank}",
        "incarnation": os.urandom(16).hex(),
        "nonce": os.urandom(16).hex(),
        "secret": True,
        "transports": ["verbs"],
        "peer_timeout": 600,
    }

    def proof(role):
        return hmac.new(secret.encode(), b"\0".join([role, first, second]), "sha256").hexdigest()

    if calling:
        first = notes.send("hello", cluster=cluster, to=f"worker:{1 - rank}", **hello)
        _, second = notes.read("hello")
        notes.send("proof", proof=proof(b"caller"))
        assert notes.read("proof")[0]["proof"] == proof(b"answerer")
        notes.read("accept")
    else:
        theirs, first = notes.read("hello")
        assert (theirs["cluster"], theirs["to"]) == (cluster, hello["name"])
        second = notes.send("hello", **hello)
        assert notes.read("proof")[0]["proof"] == proof(b"caller")
        notes.send("proof", proof=proof(b"answerer"))
        notes.send("accept")
    notes.send("resume", seen=0)
    assert notes.read("resume")[0]["seen"] == 0


class Link:
    """Frames and credit on one queue pair. It sends one request at a time."""

    def __init__(self, notes):
        self.context = Context(name=DEVICE)
        self.domain = PD(self.context)
        self.completions = CQ(self.context, 4 * RECEIVES)
        limits = QPCap(max_send_wr=2, max_recv_wr=RECEIVES)
        self.pair = QP(
            self.domain,
            QPInitAttr(verbs.IBV_QPT_RC, scq=self.completions, rcq=self.completions, cap=limits),
            QPAttr(port_num=PORT),
        )
        self.slots = [self.register(SLOT) for _ in range(RECEIVES)]
        self.outgoing = self.register(SLOT)
        self.arrived = collections.deque()
        self.sending = False
        self.posted = self.reported = self.used = self.credit = self.consumed = 0
        self.connect(notes)

    def register(self, size):
        return MR(self.domain, size, verbs.IBV_ACCESS_LOCAL_WRITE | verbs.IBV_ACCESS_REMOTE_WRITE)

    def routes(self):
        versions = {
            verbs.IBV_GID_TYPE_IB: 0,
            verbs.IBV_GID_TYPE_ROCE_V1: 1,
            verbs.IBV_GID_TYPE_ROCE_V2: 2,
        }
        for entry in self.context.query_gid_table(256):
            if entry.port_num == PORT:
                gid = ipaddress.IPv6Address(entry.gid_str())
                yield {"gid": gid.packed.hex(), "roce": versions[entry.gid_type]}, entry.gid_index

    def connect(self, notes):
        # With one route on this side, there is no order of pairs to agree on.
        route, index = min(
            self.routes(),
            key=lambda it: (it[0]["roce"] == 1, not it[0]["gid"].startswith("0" * 20 + "ffff")),
        )
        assert route["roce"] in [it["roce"] for it in notes.step(routes=[route])["routes"]]

        port = self.context.query_port(PORT)
        for slot in range(RECEIVES):
            self.post_receive(slot)
        psn = random.getrandbits(24)
        theirs = notes.step(
            queue_pair=self.pair.qp_num,
            psn=psn,
            lid=port.lid,
            gid=route["gid"],
            mtu=128 << port.active_mtu,
            receives=RECEIVES,
            ethernet=route["roce"] != 0,
            global_route=False,
        )
        self.their_receives = theirs["receives"]
        mtu = min(theirs["mtu"], 128 << port.active_mtu)

        gid = GID(":".join(theirs["gid"][at : at + 4] for at in range(0, 32, 4)))
        header = GlobalRoute(dgid=gid, sgid_index=index, hop_limit=64)
        attributes = QPAttr(port_num=PORT)
        attributes.ah_attr = AHAttr(dlid=theirs["lid"], port_num=PORT, is_global=1, gr=header)
        attributes.qp_access_flags = verbs.IBV_ACCESS_REMOTE_WRITE
        attributes.dest_qp_num = theirs["queue_pair"]
        attributes.path_mtu = mtu.bit_length() - 8
        attributes.rq_psn = theirs["psn"]
        attributes.sq_psn = psn
        attributes.timeout = 18
        attributes.retry_cnt = 7
        # Credit promises that a receive is always there, so never wait for one.
        attributes.rnr_retry = 0
        self.pair.to_rts(attributes)
        self.pair.modify(attributes, verbs.IBV_QP_ACCESS_FLAGS)
        notes.step()

        self.send_frame(PADDING, bytes(mtu))
        notes.step()

    def post_receive(self, slot):
        region = self.slots[slot]
        self.pair.post_recv(RecvWR(slot, 1, [SGE(region.buf, SLOT, region.lkey)]))

    def poll(self):
        count, completions = self.completions.poll(RECEIVES)
        for completion in completions[:count]:
            assert completion.status == verbs.IBV_WC_SUCCESS, completion.status
            if completion.wr_id == RECEIVES:
                self.sending = False
            else:
                self.take(completion)
        if not count:
            select.select([], [], [], 0.001)

    def take(self, completion):
        assert completion.wc_flags & verbs.IBV_WC_WITH_IMM
        immediate = socket.ntohl(completion.imm_data)
        written = completion.opcode == verbs.IBV_WC_RECV_RDMA_WITH_IMM
        self.consumed += 1
        spare = RECEIVES + self.reported - self.consumed
        assert spare >= (2 if written or completion.byte_len else 0), "sent without credit"
        if written:
            self.arrived.append((None, immediate, b""))
        else:
            self.credit = immediate
            if completion.byte_len:
                frame = self.slots[completion.wr_id].read(completion.byte_len, 0)
                word, tag = struct.unpack_from("<II", frame)
                assert word >> 8 == len(frame) - 8
                self.arrived.append((word & 0xFF, tag, frame[8:]))
        self.post_receive(completion.wr_id)
        self.posted += 1

    def spare(self):
        return self.their_receives + self.credit - self.used

    def return_credit(self):
        if self.posted - self.reported >= RECEIVES // 2 and self.spare() > 0:
            self.send(b"")

    def await_credit(self):
        while self.spare() <= 2:
            self.poll()
            self.return_credit()

    def post(self, opcode, region, offset, size, immediate=0, target=None):
        gather = [SGE(region.buf + offset, size, region.lkey)]
        request = SendWR(RECEIVES, opcode, num_sge=1, sg=gather)
        if not size:
            # pyverbs insists on an entry at first, and some cards read length 0 as 2 GiB.
            request.num_sge = 0
        request.imm_data = socket.htonl(immediate & LOW_32)
        if target:
            request.set_wr_rdma(*target)
        self.used += opcode != verbs.IBV_WR_RDMA_WRITE
        self.sending = True
        self.pair.post_send(request)
        while self.sending:
            self.poll()

    def send(self, frame):
        if frame:
            self.outgoing.write(frame, len(frame))
        self.reported = self.posted
        self.post(verbs.IBV_WR_SEND_WITH_IMM, self.outgoing, 0, len(frame), self.posted)

    def send_frame(self, kind, body, tag=0):
        self.await_credit()
        self.send(struct.pack("<II", kind | len(body) << 8, tag) + body)

    def write(self, payload, address, token, buffer):
        region = self.register(len(payload))
        region.write(payload, len(payload))
        *starts, last = range(0, len(payload), PIECE)
        for at in starts:
            self.post(verbs.IBV_WR_RDMA_WRITE, region, at, PIECE, target=(token, address + at))
        self.await_credit()
        opcode = verbs.IBV_WR_RDMA_WRITE_WITH_IMM
        self.post(opcode, region, last, len(payload) - last, buffer, (token, address + last))
        region.close()


Message = collections.namedtuple(
    "Message",
    "type flags path step number size buffer address token scope key description payload",
    defaults=(0,) * 8 + (b"",) * 4,
)


def describe(dtype, shape):
    return struct.pack(f"<IIBBH{len(shape)}Q", 0, 1, DTYPES[dtype][0], len(shape), 0, *shape)


def read_description(description):
    form, parts, code, dimensions, name = struct.unpack_from("<IIBBH", description)
    assert (form, parts, name, len(description)) == (0, 1, 0, 12 + 8 * dimensions)
    [dtype] = [dtype for dtype, (known, _) in DTYPES.items() if known == code]
    return dtype, list(struct.unpack_from(f"<{dimensions}Q", description, 12))


def name_of(key, step):
    return {"key": key.encode(), "step": step or 0, "flags": 0 if step is None else STEP}


def is_named(message, key, step):
    return (message.key, message.step, message.flags & STEP) == tuple(name_of(key, step).values())


def cost(message):
    return 256 + sum(map(len, message[-4:]))


class Peer:
    def __init__(self, members, rank, secret):
        self.members, self.rank, self.secret = members, rank, secret
        self.listener = socket.create_server(self.address(rank))
        self.link = None
        self.inbox = []
        self.fragments = b""
        self.streams = collections.defaultdict(bytearray)
        self.written = set()
        self.offers = {}
        self.buffers = itertools.count(1 << 32 | 1)
        self.sent = self.seen = self.acknowledged = 0
        self.spent = self.their_released = self.released = self.released_told = 0

    def address(self, rank):
        host, port = self.members[rank].split(":")
        return host, int(port)

    def connect(self, calling):
        if calling:
            self.connection = socket.create_connection(self.address(1 - self.rank))
        else:
            self.connection, _ = self.listener.accept()
        notes = Notes(self.connection)
        shake_hands(notes, calling, self.members, self.rank, self.secret)
        self.link = Link(notes)

    def say(self, kind, **fields):
        it = Message(kind, **fields)
        lengths = len(it.scope), len(it.key), len(it.description)
        rest = HEAD.pack(*it[:3], *lengths, self.released & LOW_32, *it[3:9]) + b"".join(it[9:])
        self.released_told = self.released
        while len(rest) > LONGEST_BODY:
            self.link.send_frame(PARTIAL, rest[:LONGEST_BODY])
            rest = rest[LONGEST_BODY:]
        self.link.send_frame(MESSAGE, rest)

    def hear(self, body):
        kind, flags, path, *lengths, self.their_released = HEAD.unpack_from(body)[:7]
        edges = [*itertools.accumulate(lengths, initial=HEAD.size), len(body)]
        parts = [body[start:end] for start, end in itertools.pairwise(edges)]
        message = Message(kind, flags, path, *HEAD.unpack_from(body)[7:], *parts)
        if kind == BUFFER_REQUEST or (kind == TENSOR_WRITE and message.key):
            self.seen += 1
            assert message.number == self.seen
        if kind == CANCEL:
            self.say(CANCEL_ACK, buffer=message.buffer)
        elif kind != ACK:
            self.inbox.append(message)

    def work(self):
        self.link.poll()
        while self.link.arrived:
            kind, tag, body = self.link.arrived.popleft()
            if kind is None:
                self.written.add(tag)
            elif kind == CHUNK:
                self.streams[tag] += body
            elif kind == PARTIAL:
                self.fragments += body
            elif kind == MESSAGE:
                whole, self.fragments = self.fragments + body, b""
                self.hear(whole)
            else:
                assert kind == PADDING
        if self.seen - self.acknowledged >= 256 or self.released - self.released_told >= 2 << 20:
            self.acknowledged = self.seen
            self.say(ACK, number=self.seen)
        self.link.return_credit()

    def until(self, condition):
        while not (value := condition()):
            self.work()
        return value

    def expect(self, kinds, wanted=lambda _: True):
        found = self.until(lambda: [it for it in self.inbox if it.type in kinds and wanted(it)])
        self.inbox.remove(found[0])
        return found[0]

    def send(self, key, step, dtype, shape, seed, how, path="write"):
        """Sends `random.Random(seed).randbytes`, by the kind of header that `how` names."""
        size = DTYPES[dtype][1]
        for extent in shape:
            size *= extent
        payload = random.Random(seed).randbytes(size)
        self.sent += 1
        header = {"number": self.sent, "size": size, "description": describe(dtype, shape)}
        header |= name_of(key, step)
        if how == "eager":
            self.spent += cost(Message(TENSOR_WRITE, payload=payload, **header))
            self.until(lambda: (self.spent - self.their_released) & LOW_32 <= ROOM)
            self.say(TENSOR_WRITE, payload=payload, **header)
            return
        if how == "offered":
            place = self.expect([TENSOR_REQUEST], lambda it: is_named(it, key, step))
            assert place.description in (b"", header["description"])
            assert place.size >= size
            header["flags"] |= OFFERED
        else:
            self.say(BUFFER_REQUEST, **header)
            place = self.expect([BUFFER_RESPONSE], lambda it: it.number == self.sent)
            assert place.size == size
            header = {"number": self.sent, "size": size}
        self.say(TENSOR_WRITE, path=PATHS[path], buffer=place.buffer, **header)
        if path == "write":
            assert place.path == WRITE
            self.link.write(payload, place.address, place.token, place.buffer)
        else:
            for at in range(0, size, LONGEST_BODY):
                self.link.send_frame(CHUNK, payload[at : at + LONGEST_BODY], place.buffer & LOW_32)

    def make_place(self, size, path):
        region = self.link.register(size)
        place = {"size": size, "path": PATHS[path], "buffer": next(self.buffers)}
        if path == "write":
            place |= {"address": region.buf, "token": region.rkey}
        return region, place

    def offer(self, key, step, size):
        _, place = self.offers[key, step] = self.make_place(size, "write")
        self.say(TENSOR_REQUEST, number=self.seen, **name_of(key, step), **place)

    def receive(self, key, step, path="write"):
        """Says what arrived, and how."""
        header = self.expect([TENSOR_WRITE, BUFFER_REQUEST], lambda it: is_named(it, key, step))
        offer = self.offers.pop((key, step), None)
        if header.type == BUFFER_REQUEST:
            region, place = self.make_place(header.size, path)
            self.say(BUFFER_RESPONSE, number=header.number, **place)
            write = self.expect([TENSOR_WRITE], lambda it: it.number == header.number)
            how, payload = self.collect(write, region, place)
            how = f"announced {how}"
        elif header.flags & OFFERED:
            how, payload = self.collect(header, *offer)
            how = f"offered {how}"
        else:
            how, payload = "eager", header.payload
            self.released += cost(header)
        assert len(payload) == header.size
        return [how, *read_description(header.description), hashlib.sha256(payload).hexdigest()]

    def collect(self, write, region, place):
        assert write.buffer == place["buffer"]
        tag = write.buffer & LOW_32
        if write.path == WRITE:
            self.until(lambda: tag in self.written)
            return "write", region.read(write.size, 0)
        assert write.path == STREAM
        self.until(lambda: len(self.streams[tag]) >= write.size)
        return "stream", self.streams.pop(tag)

    def their_receives(self):
        return self.link.their_receives

    def leave(self):
        """Returns once the other side has closed the connection."""
        self.say(GOODBYE)
        self.say(GOODBYE, flags=LAST)
        # Its queue pair goes with the connection, so there is no credit to return from here on.
        assert self.connection.recv(1) == b""
        self.link = None

    def see_off(self):
        self.expect([GOODBYE], lambda it: it.flags & LAST)
        self.connection.close()
        self.link = None


def main():
    peer = Peer(*json.loads(sys.argv[1]))
    print(json.dumps("listening"), flush=True)
    # Unbuffered, or a line could wait in the buffer where select does not see it.
    with open(0, "rb", buffering=0) as commands:
        while True:
            if peer.link:
                peer.until(lambda: select.select([commands], [], [], 0)[0])
            if not (line := commands.readline()):
                return
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(peer, method)(*arguments)), flush=True)


if __name__ == "__main__":
    main()
