"""What the scenarios share. Usage of each scenario file: FILE SCENARIO AMQP_PORT NATS_PORT."""

import json
import os
import sys
from collections import deque

from proton import Data, Described, Message, symbol, ubyte, uint, ulong

from bench.wire import Nats, Stream, pub

SCENARIO, AMQP_PORT, NATS_PORT = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
URL = f"amqp://127.0.0.1:{AMQP_PORT}"
PASSWORD = os.environ.get("TEST_PASSWORD")

OPEN, BEGIN, ATTACH, FLOW, TRANSFER, DISPOSITION, DETACH, END, CLOSE = range(0x10, 0x19)
SOURCE, TARGET, SASL_INIT, SASL_OUTCOME = 0x28, 0x29, 0x41, 0x44
HEADER, SASL_HEADER = b"AMQP\0\1\0\0", b"AMQP\3\1\0\0"
WINDOW = uint(2**31 - 1)


def equal(actual, expected):
    assert actual == expected, f"\n     got {actual!r}\nexpected {expected!r}"


def described(code, *fields):
    return Described(ulong(code), list(fields))


class Feed(Nats):
    """A NATS client that publishes JSON."""

    def __init__(self, user=None):
        super().__init__(NATS_PORT, login=user and (user, PASSWORD))

    def publish(self, subject, kind, seq=None, **fields):
        header = {"MdMsgType": kind} | ({} if seq is None else {"MdSeqNum": seq})
        self.send(pub(subject.encode(), json.dumps(header | fields).encode()))
        self.flush()

    def get(self, subject):
        """What the cache says of the subject, and its image."""
        reply = self.request(b"$GET." + subject.encode(), b'{"format":"json"}')
        return reply.headers.split(b"Tickwell-Cache: ")[1].split()[0].decode(), reply.json()


class Wire(Stream):
    """An AMQP connection frame by frame, with Proton's own encoder and decoder."""

    def __init__(self, login=None, *, greet=True, narrow=False):
        super().__init__(AMQP_PORT, narrow=narrow)
        self.channels = self.deliveries = 0
        self.early, self.partial, self.heard = deque(), b"", b""
        if login:
            self.send(SASL_HEADER)
            self.put(0, SASL_INIT, [symbol("PLAIN"), "\0{}\0{}".format(*login).encode()], kind=1)
            equal(self.until(SASL_OUTCOME), [0])
        if greet:
            self.send(HEADER)
            self.put(0, OPEN, ["test", "127.0.0.1"])

    def put(self, channel, code, fields, payload=b"", kind=0):
        data = Data()
        data.put_object(Described(ulong(code), fields))
        body = data.encode() + payload
        self.send((len(body) + 8).to_bytes(4) + bytes([2, kind]) + channel.to_bytes(2) + body)

    def frame(self):
        """The next frame's code, fields and payload."""
        while (head := self.take(8)).startswith(b"AMQP"):
            pass
        body = self.take(int.from_bytes(head[:4]) - 8)
        self.heard += body if len(self.heard) < 1 << 20 else b""
        data = Data()
        used = data.decode(body)
        data.rewind()
        data.next()
        performative = data.get_object()
        return performative.descriptor, performative.value, body[used:]

    def until(self, wanted):
        """The fields of the next frame of this kind. Messages before it are kept."""
        while True:
            code, fields, payload = self.frame()
            self.partial += payload
            if code == TRANSFER and not fields[5]:
                self.early.append(Message())
                self.early[-1].decode(self.partial)
                self.partial = b""
            if code == wanted:
                return fields
            assert code not in (CLOSE, DETACH), fields

    def message(self):
        while not self.early:
            self.until(TRANSFER)
        return self.early.popleft()

    def attach(self, address, credit=None):
        """A link on a session of its own, as the stock client makes. With credit it receives."""
        channel, self.channels = self.channels, self.channels + 1
        ends = [Described(ulong(end), [address]) for end in (SOURCE, TARGET)]
        name, receives = ("sender-xxx", False) if credit is None else (address, True)
        self.put(channel, BEGIN, [None, uint(0), WINDOW, WINDOW])
        self.put(channel, ATTACH, [name, uint(0), receives, ubyte(2), ubyte(0), *ends])
        if receives:
            self.grant(channel, 0, credit)
        self.until(ATTACH)
        return channel

    def grant(self, channel, seen, credit):
        numbers = [uint(0), WINDOW, uint(0), WINDOW, uint(0), uint(seen), uint(credit)]
        self.put(channel, FLOW, numbers)

    def transfer(self, channel, message, settled=True):
        self.put(
            channel, TRANSFER, [uint(0), uint(self.deliveries), b"t", uint(0), settled], message
        )
        self.deliveries += 1

    def flush(self):
        """Waits until the broker has acted on all that was sent."""
        channel, self.channels = self.channels, self.channels + 1
        self.put(channel, BEGIN, [None, uint(0), WINDOW, WINDOW])
        while self.until(BEGIN)[0] != channel:
            pass
