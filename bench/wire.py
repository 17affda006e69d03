"""Plain sockets to the servers, quick enough to load them because Python only compares bytes."""

import json
import socket
import ssl
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

HOST = "127.0.0.1"
PATIENCE = 60.0
"""Seconds of silence after which a run is given up."""

PING = b"PING\r\n"


class DiscardError(Exception):
    """The run does not count: it lost a message, gave a wrong answer or could not take place."""


class SkipError(Exception):
    """The run needs something optional that is not here. The message becomes a note."""


def require(holds: object, complaint: str) -> None:
    """Discards the run unless `holds` is true."""
    if not holds:
        raise DiscardError(complaint)


class Stream:
    """A TCP connection on loopback with a read buffer."""

    def __init__(self, port: int, *, narrow: bool = False) -> None:
        """With `narrow`, the kernel buffers as little as on a real network."""
        self.socket = socket.socket()
        self.socket.settimeout(PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if narrow:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        self.buffer = bytearray()
        self.socket.connect((HOST, port))

    def close(self) -> None:
        self.socket.close()

    def send(self, data: bytes) -> None:
        self.socket.sendall(data)

    def fill(self) -> None:
        """Waits for more bytes."""
        data = self.socket.recv(256 << 10)
        require(data, f"the server hung up after {bytes(self.buffer[-100:])!r}")
        self.buffer += data

    def take(self, size: int) -> bytes:
        while len(self.buffer) < size:
            self.fill()
        data = bytes(self.buffer[:size])
        del self.buffer[:size]
        return data

    def line(self) -> bytes:
        while (end := self.buffer.find(b"\n")) < 0:
            self.fill()
        return self.take(end + 1)

    def expect(self, expected: bytes) -> None:
        """Reads exactly these bytes, apart from a NATS server's PINGs."""
        while True:
            while len(self.buffer) < len(expected):
                self.fill()
            if self.buffer.startswith(expected):
                del self.buffer[: len(expected)]
                return
            ping = self.buffer.find(PING)
            require(ping >= 0, f"a message is lost or wrong in {bytes(self.buffer[:100])!r}…")
            del self.buffer[ping : ping + len(PING)]
            self.send(b"PONG\r\n")


@dataclass(frozen=True, slots=True)
class Message:
    subject: bytes
    sid: bytes
    reply: bytes
    headers: bytes
    payload: bytes
    raw: bytes
    """The whole frame."""

    def json(self) -> Any:
        return json.loads(self.payload)


class Nats(Stream):
    """A NATS client that reads only when it is asked to."""

    def __init__(
        self,
        port: int,
        *,
        login: tuple[str, str] | None = None,
        tls: ssl.SSLContext | None = None,
        narrow: bool = False,
    ) -> None:
        super().__init__(port, narrow=narrow)
        self.line()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")
        options: dict[str, object] = {"verbose": False, "headers": True, "no_responders": True}
        if login:
            options["user"], options["pass"] = login
        self.send(b"CONNECT %b\r\n" % json.dumps(options).encode())
        self.early: deque[Message] = deque()
        self.inbox = b""
        self.flush()

    def subscribe(self, subject: bytes, sid: bytes = b"1") -> None:
        """Returns once the server has the subscription."""
        self.send(b"SUB %b %b\r\n" % (subject, sid))
        self.flush()

    def flush(self) -> None:
        """Waits until the server has acted on all that was sent."""
        self.send(PING)
        while message := self._message_or_pong():
            self.early.append(message)

    def message(self) -> Message:
        if self.early:
            return self.early.popleft()
        while not (message := self._message_or_pong()):
            pass
        return message

    def reply_subject(self) -> bytes:
        """A subject on which this connection hears replies."""
        if not self.inbox:
            self.inbox = b"_INBOX.%d" % self.socket.getsockname()[1]
            self.subscribe(self.inbox, b"0")
        return self.inbox

    def request(self, subject: bytes, payload: bytes = b"", headers: bytes = b"") -> Message:
        """For a connection with no other subscription."""
        self.send(pub(subject, payload, self.reply_subject(), headers))
        return self.message()

    def _message_or_pong(self) -> Message | None:
        while not (line := self.line()).startswith((b"MSG ", b"HMSG ")):
            require(not line.startswith(b"-ERR"), f"the server said {line!r}")
            if line == PING:
                self.send(b"PONG\r\n")
            elif line == b"PONG\r\n":
                return None
        verb, subject, sid, *rest = line.split()
        body = self.take(int(rest.pop()) + 2)
        split = int(rest.pop()) if verb == b"HMSG" else 0
        return Message(subject, sid, b"".join(rest), body[:split], body[split:-2], line + body)


def pub(subject: bytes, payload: bytes = b"", reply: bytes = b"", headers: bytes = b"") -> bytes:
    """The frame that publishes a message. `headers` is lines such as `Name: value`."""
    to = b"%b %b" % (subject, reply) if reply else subject
    if not headers:
        return b"PUB %b %d\r\n%b\r\n" % (to, len(payload), payload)
    block = b"NATS/1.0\r\n%b\r\n\r\n" % headers
    return b"HPUB %b %d %d\r\n%b%b\r\n" % (to, len(block), len(block + payload), block, payload)


def msg(subject: bytes, payload: bytes) -> bytes:
    """The frame in which subscription 1 gets a message."""
    return b"MSG %b 1 %d\r\n%b\r\n" % (subject, len(payload), payload)


def resp(*words: bytes) -> bytes:
    """A Redis command, or a reply of the same shape."""
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words)


@dataclass(frozen=True)
class Batch:
    """Bytes to send, and the bytes that each reader must then get."""

    sent: bytes
    expected: Sequence[tuple[Stream, bytes]]


def pump(sender: Stream, batches: Sequence[Batch], seconds: float, ahead: int = 8) -> int:
    """Sends all the batches again and again for `seconds`, and returns how many times."""
    deadline = time.monotonic() + seconds
    waiting: deque[Batch] = deque()

    def settle(leaving: int) -> None:
        while len(waiting) > leaving:
            for reader, expected in waiting.popleft().expected:
                reader.expect(expected)

    passes = 0
    while passes == 0 or time.monotonic() < deadline:
        for batch in batches:
            sender.send(batch.sent)
            waiting.append(batch)
            settle(ahead - 1)
        passes += 1
    settle(0)
    return passes


def forwarded(messages: Sequence[tuple[bytes, bytes]], readers: Sequence[Stream]) -> list[Batch]:
    """Batches that publish these subjects and payloads, which each reader must get."""
    batches = []
    for start in range(0, len(messages), 400):
        part = messages[start : start + 400]
        expected = b"".join(msg(*message) for message in part)
        sent = b"".join(pub(*message) for message in part)
        batches.append(Batch(sent, [(reader, expected) for reader in readers]))
    return batches
