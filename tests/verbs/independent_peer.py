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
ACK, CANCEL, CANCEL_ACK, GOODBYE, READY, GRANT, COUNTED = 6, 7, 8, 11, 12, 13, 15
STEP, OFFERED, LAST = 1, 2, 4
EAGER, STREAM, WRITE, PACED = 0, 1, 2, 5
PATHS = {"stream": STREAM, "write": WRITE, "paced": PACED}
DTYPES = {"uint8": (5, 1), "int32": (3, 4), "float32": (10, 4), "float64": (11, 8)}

DEVICE = os.environ.get("RDMA_DEVICE") or get_device_list()[0].name.decode()
PORT = 1
SLOT = 8704
LONGEST_BODY = 8696
# The fewest allowed, so that a mistake about credit on either side shows at once.
RECEIVES = 8
FIRST_CREDIT = 3
PUT_SIZE = 50_000
GRANT_SIZE = 100_001
MOST_GRANTS = 16
PUT_NUMBERS = ENDS_GRANT = 512
PUTS_PER_COUNT = 64
TAG_SHIFT = 10
CREDITS = 16 << 20
LOW_22 = 0x3FFFFF
LOW_32 = 0xFFFFFFFF
ADDRESS = struct.Struct("<16sIIHHHH")
HEAD = struct.Struct("<BBBBIII6Q")
SHORT, SHORT_HEAD = 128, struct.Struct("<BBHIQ")


class Control:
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


def shake_hands(control, calling, members, rank, secret):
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
        first = control.send("hello", cluster=cluster, to=f"worker:{1 - rank}", **hello)
        _, second = control.read("hello")
        control.send("proof", proof=proof(b"caller"))
        assert control.read("proof")[0]["proof"] == proof(b"answerer")
        control.read("accept")
    else:
        theirs, first = control.read("hello")
        assert (theirs["cluster"], theirs["to"]) == (cluster, hello["name"])
        second = control.send("hello", **hello)
        assert control.read("proof")[0]["proof"] == proof(b"caller")
        control.send("proof", proof=proof(b"answerer"))
        control.send("accept")
    control.send("resume", seen=0)
    resume, _ = control.read("resume")
    assert (resume["seen"], resume.get("kept", 0)) == (0, 0)


class Link:
    """Frames and credit on one queue pair. It sends one request at a time."""

    def __init__(self, control):
        self.context = Context(name=DEVICE)
        self.domain = PD(self.context)
        self.completions = CQ(self.context, 4 * RECEIVES)
        limits = QPCap(max_send_wr=2, max_recv_wr=RECEIVES)
        self.qp = QP(
            self.domain,
            QPInitAttr(verbs.IBV_QPT_RC, scq=self.completions, rcq=self.completions, cap=limits),
            QPAttr(port_num=PORT),
        )
        self.slots = [self.register(SLOT) for _ in range(RECEIVES)]
        self.outgoing = self.register(SLOT)
        self.arrived = collections.deque()
        self.sending = False
        self.reposted = self.used = self.consumed = 0
        self.credit = self.granted = FIRST_CREDIT
        self.started = False
        self.connect(control)
        self.started = True
        self.send(b"")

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

    def connect(self, control):
        # With one route on this side, there is no order of pairs to agree on.
        route, index = min(
            self.routes(),
            key=lambda it: (it[0]["roce"] == 1, not it[0]["gid"].startswith("0" * 20 + "ffff")),
        )
        assert route["roce"] in [it["roce"] for it in control.step(routes=[route])["routes"]]

        port = self.context.query_port(PORT)
        for slot in range(RECEIVES):
            self.post_receive(slot)
        psn = random.getrandbits(24)
        mtu = 128 << port.active_mtu
        mine = (
            bytes.fromhex(route["gid"]),
            self.qp.qp_num,
            psn,
            port.lid,
            mtu,
            route["roce"] != 0,
            0,
        )
        theirs = bytes.fromhex(control.step(address=ADDRESS.pack(*mine).hex())["address"])
        their_gid, their_qp, their_psn, their_lid, their_mtu, ethernet, _ = ADDRESS.unpack(theirs)
        assert ethernet == (route["roce"] != 0)
        mtu = min(mtu, their_mtu)

        gid = GID(their_gid.hex(":", 2))
        header = GlobalRoute(dgid=gid, sgid_index=index, hop_limit=64)
        attributes = QPAttr(port_num=PORT)
        attributes.ah_attr = AHAttr(dlid=their_lid, port_num=PORT, is_global=1, gr=header)
        attributes.qp_access_flags = verbs.IBV_ACCESS_REMOTE_WRITE
        attributes.dest_qp_num = their_qp
        attributes.path_mtu = mtu.bit_length() - 8
        attributes.rq_psn = their_psn
        attributes.sq_psn = psn
        attributes.timeout = 18
        attributes.retry_cnt = 7
        attributes.rnr_retry = 7
        self.qp.to_rts(attributes)
        self.qp.modify(attributes, verbs.IBV_QP_ACCESS_FLAGS)
        assert control.step(address="")["address"] == ""

        self.send_frame(PADDING, bytes(mtu))
        assert control.step(address="")["address"] == ""

    def post_receive(self, slot):
        region = self.slots[slot]
        self.qp.post_recv(RecvWR(slot, 1, [SGE(region.buf, SLOT, region.lkey)]))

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
        spare = self.granted - self.consumed
        assert spare >= (2 if written or completion.byte_len else 0), "sent without credit"
        if written:
            self.arrived.append((None, immediate, b""))
        else:
            assert immediate >= self.credit
            self.credit = immediate
            if completion.byte_len:
                frame = self.slots[completion.wr_id].read(completion.byte_len, 0)
                word, tag = struct.unpack_from("<II", frame)
                assert word >> 8 == len(frame) - 8
                self.arrived.append((word & 0xFF, tag, frame[8:]))
        self.post_receive(completion.wr_id)
        self.reposted += 1

    def spare(self):
        return self.credit - self.used

    def return_credit(self):
        if self.reposted + RECEIVES - self.granted >= RECEIVES // 2 and self.spare() > 0:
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
        self.used += 1
        self.sending = True
        self.qp.post_send(request)
        while self.sending:
            self.poll()

    def send(self, frame):
        if frame:
            self.outgoing.write(frame, len(frame))
        if self.started:
            self.granted = self.reposted + RECEIVES
        self.post(verbs.IBV_WR_SEND_WITH_IMM, self.outgoing, 0, len(frame), self.granted)

    def send_frame(self, kind, body, tag=0):
        self.await_credit()
        self.send(struct.pack("<II", kind | len(body) << 8, tag) + body)

    def fill(self, rbuf, payload, numbers, backwards=False):
        """Fills one grant with puts, which take the next of `numbers`."""
        region = self.register(len(payload))
        region.write(payload, len(payload))
        puts = list(zip(range(0, len(payload), PUT_SIZE), numbers, strict=False))
        for at, number in reversed(puts) if backwards else puts:
            assert number < PUT_NUMBERS // 2, "beyond this, it would have to wait for COUNTED"
            size = min(PUT_SIZE, len(payload) - at)
            immediate = (rbuf.buffer & LOW_22) << TAG_SHIFT | number % PUT_NUMBERS
            immediate |= ENDS_GRANT if at + size == len(payload) else 0
            self.await_credit()
            target = rbuf.rkey, rbuf.address + at
            self.post(verbs.IBV_WR_RDMA_WRITE_WITH_IMM, region, at, size, immediate, target)
        region.close()


class Puts:
    """Counts the grants of one payload that are filled."""

    def __init__(self):
        self.first_missing = self.filled = self.told = self.number = 0
        self.early = {}

    def land(self, immediate):
        ahead = (immediate - self.first_missing) % PUT_NUMBERS
        assert ahead < PUT_NUMBERS // 2
        self.early[self.first_missing + ahead] = bool(immediate & ENDS_GRANT)
        while self.first_missing in self.early:
            self.filled += self.early.pop(self.first_missing)
            self.first_missing += 1


Message = collections.namedtuple(
    "Message",
    "type flags path step number size buffer address rkey scope key description payload",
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
    if message.flags & OFFERED:
        return 0
    size = len(message.payload)
    rounded = -(-size // 4096) * 4096 if size > 8192 else size
    return 1024 + len(message.scope + message.key + message.description) + rounded


class Peer:
    def __init__(self, members, rank, secret):
        self.members, self.rank, self.secret = members, rank, secret
        self.listener = socket.create_server(self.address(rank))
        self.link = None
        self.inbox = []
        self.parts_so_far = b""
        self.streams = collections.defaultdict(bytearray)
        self.puts = collections.defaultdict(Puts)
        self.offers = {}
        self.definitions = {}
        self.ids = {}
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
        control = Control(self.connection)
        shake_hands(control, calling, self.members, self.rank, self.secret)
        self.link = Link(control)

    def say(self, kind, **fields):
        it = Message(kind, **fields)
        lengths = len(it.scope), len(it.key), len(it.description)
        head = HEAD.pack(*it[:3], *lengths, self.released & LOW_32, *it[3:9])
        self.send_message(head + b"".join(it[9:]))

    def send_message(self, rest):
        self.released_told = self.released
        while len(rest) > LONGEST_BODY:
            self.link.send_frame(PARTIAL, rest[:LONGEST_BODY])
            rest = rest[LONGEST_BODY:]
        self.link.send_frame(MESSAGE, rest)

    def read_short(self, body):
        _, flags, known_as, self.their_released, step = SHORT_HEAD.unpack_from(body)
        payload = body[SHORT_HEAD.size :]
        defined = self.definitions[known_as]
        return defined._replace(flags=flags, step=step, number=self.seen + 1, payload=payload)

    def read_long(self, body):
        kind, flags, path, *lengths, self.their_released = HEAD.unpack_from(body)[:7]
        edges = [*itertools.accumulate(lengths, initial=HEAD.size), len(body)]
        parts = [body[start:end] for start, end in itertools.pairwise(edges)]
        message = Message(kind, flags, path, *HEAD.unpack_from(body)[7:], *parts)
        if (kind, path) == (TENSOR_WRITE, EAGER) and message.buffer:
            self.definitions[message.buffer] = message
        return message

    def hear(self, body):
        message = self.read_short(body) if body[0] == SHORT else self.read_long(body)
        kind = message.type
        if kind == BUFFER_REQUEST or (kind == TENSOR_WRITE and message.key):
            self.seen += 1
            assert message.number == self.seen
        if kind == CANCEL:
            self.say(CANCEL_ACK, buffer=message.buffer)
        elif kind not in (ACK, COUNTED):
            self.inbox.append(message)

    def work(self):
        self.link.poll()
        while self.link.arrived:
            kind, tag, body = self.link.arrived.popleft()
            if kind is None:
                self.puts[tag >> TAG_SHIFT].land(tag)
            elif kind == CHUNK:
                self.streams[tag] += body
            elif kind == PARTIAL:
                self.parts_so_far += body
            elif kind == MESSAGE:
                whole, self.parts_so_far = self.parts_so_far + body, b""
                self.hear(whole)
            else:
                assert kind == PADDING
        for puts in list(self.puts.values()):
            if puts.number and puts.first_missing - puts.told >= PUTS_PER_COUNT:
                puts.told = puts.first_missing
                self.say(COUNTED, number=puts.number, size=puts.told)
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
        if how == "offered":
            header["flags"] |= OFFERED
        eager = {"payload": payload} if how == "eager" else {}
        self.spent += cost(Message(TENSOR_WRITE, **header, **eager))
        self.until(lambda: (self.spent - self.their_released) & LOW_32 <= CREDITS)
        if eager:
            self.send_eager(header, payload)
            return
        if how == "offered":
            rbuf = self.expect([TENSOR_REQUEST], lambda it: is_named(it, key, step))
            assert rbuf.description in (b"", header["description"])
            assert rbuf.size >= size
        else:
            self.say(BUFFER_REQUEST, **header)
            rbuf = self.expect([BUFFER_RESPONSE], lambda it: it.number == self.sent)
            assert rbuf.size == size
            header = {"number": self.sent, "size": size}
        if path == "disorder":
            assert rbuf.path == WRITE
            self.link.fill(rbuf, payload, itertools.count(), backwards=True)
            self.say(TENSOR_WRITE, path=WRITE, buffer=rbuf.buffer, **header)
            return
        assert path == "stream" or rbuf.path == PATHS[path]
        self.say(TENSOR_WRITE, path=PATHS[path], buffer=rbuf.buffer, **header)
        if path == "paced":
            self.fill_grants(rbuf.buffer, payload)
        else:
            self.fill(rbuf._replace(path=PATHS[path]), payload, itertools.count())

    def send_eager(self, header, payload):
        """Defines an id for each tensor that can have one, and uses it from then on."""
        tensor = header["key"], header["description"]
        if tensor in self.ids:
            fields = header["flags"], self.ids[tensor], self.released & LOW_32, header["step"]
            self.send_message(SHORT_HEAD.pack(SHORT, *fields) + payload)
            return
        if sum(map(len, tensor)) <= 512 and len(self.ids) < 2048:
            self.ids[tensor] = len(self.ids) + 1
        self.say(TENSOR_WRITE, payload=payload, buffer=self.ids.get(tensor, 0), **header)

    def fill(self, rbuf, payload, numbers):
        if rbuf.path == WRITE:
            self.link.fill(rbuf, payload, numbers)
            return
        assert rbuf.path == STREAM
        for at in range(0, len(payload), LONGEST_BODY):
            self.link.send_frame(CHUNK, payload[at : at + LONGEST_BODY], rbuf.buffer & LOW_32)

    def fill_grants(self, buffer, payload):
        self.say(READY, buffer=buffer)
        numbers = itertools.count()
        while payload:
            grant = self.expect([GRANT], lambda it: it.number == self.sent)
            assert grant.buffer == buffer and 0 < grant.size <= len(payload)
            self.fill(grant, payload[: grant.size], numbers)
            payload = payload[grant.size :]

    def make_buffer(self, size, path):
        region = self.link.register(size)
        rbuf = {"size": size, "path": PATHS[path], "buffer": next(self.buffers)}
        if path == "write":
            rbuf |= {"address": region.buf, "rkey": region.rkey}
        return region, rbuf

    def offer(self, key, step, size):
        _, rbuf = self.offers[key, step] = self.make_buffer(size, "write")
        self.say(TENSOR_REQUEST, number=self.seen, **name_of(key, step), **rbuf)

    def receive(self, key, step, path="write"):
        """Says what arrived, and how."""
        header = self.expect([TENSOR_WRITE, BUFFER_REQUEST], lambda it: is_named(it, key, step))
        offer = self.offers.pop((key, step), None)
        if header.type == BUFFER_REQUEST:
            region, rbuf = self.make_buffer(header.size, path)
            self.say(BUFFER_RESPONSE, number=header.number, **rbuf)
            write = self.expect([TENSOR_WRITE], lambda it: it.number == header.number)
            how, payload = self.collect(write, region, rbuf)
            how = f"announced {how}"
        elif header.flags & OFFERED:
            how, payload = self.collect(header, *offer)
            how = f"offered {how}"
        else:
            how, payload = "eager", header.payload
        self.released += cost(header)
        assert len(payload) == header.size
        return [how, *read_description(header.description), hashlib.sha256(payload).hexdigest()]

    def collect(self, write, region, rbuf):
        assert write.buffer == rbuf["buffer"]
        puts = self.puts[write.buffer & LOW_22]
        puts.number = write.number
        if write.path == WRITE:
            self.until(lambda: puts.filled)
            return "write", region.read(write.size, 0)
        if write.path == PACED:
            self.grant(write, region, puts)
            return "paced", region.read(write.size, 0)
        assert write.path == STREAM
        tag = write.buffer & LOW_32
        self.until(lambda: len(self.streams[tag]) >= write.size)
        return "stream", self.streams.pop(tag)

    def grant(self, write, region, puts):
        self.expect([READY], lambda it: it.buffer == write.buffer)
        starts = range(0, write.size, GRANT_SIZE)
        for index, at in enumerate(starts):
            self.until(lambda index=index: index - puts.filled < MOST_GRANTS)
            rbuf = {"buffer": write.buffer, "address": region.buf + at, "rkey": region.rkey}
            size = min(GRANT_SIZE, write.size - at)
            self.say(GRANT, number=write.number, size=size, path=WRITE, **rbuf)
        self.until(lambda: puts.filled == len(starts))

    def their_window(self):
        """Before anything but the handshake's frame and the first credit has been sent."""
        self.until(lambda: self.link.credit > FIRST_CREDIT)
        return self.link.credit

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
