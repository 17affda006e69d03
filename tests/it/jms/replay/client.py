"""Says what Qpid JMS says, frame by frame, through Proton's encoder and decoder.

Each `Session` is a connection with one JMS session. A refusal raises `Refused`.
"""

import uuid
from collections import deque

from harness import (
    ATTACH,
    BEGIN,
    CLOSE,
    DETACH,
    DISPOSITION,
    END,
    FLOW,
    HEADER,
    OPEN,
    SOURCE,
    TARGET,
    TRANSFER,
    WINDOW,
    Wire,
    described,
    equal,
)
from proton import UNDESCRIBED, Array, Data, Described, Message, byte, symbol, ubyte, uint, ulong

ACCEPTED, REJECTED, RELEASED, MODIFIED = range(0x24, 0x28)
COORDINATOR, DECLARE, DISCHARGE, DECLARED, TRANSACTIONAL = range(0x30, 0x35)
KINDS = ["queue", "topic", "temporary-queue", "temporary-topic"]
MESSAGE, OBJECT, MAP, BYTES, STREAM, TEXT = range(6)
TYPE, DESTINATION, REPLY_TO = (symbol(f"x-opt-jms-{x}") for x in ("msg-type", "dest", "reply-to"))
QUEUE, DEAD, TOPIC = ("queue", "orders"), ("queue", "dead"), ("topic", "news.fx")


class Refused(Exception):
    """Its text is the AMQP error's condition and description."""


def fails(cause, action, *arguments, **options):
    try:
        action(*arguments, **options)
    except Refused as refusal:
        assert cause in str(refusal), refusal
    else:
        raise AssertionError(f"not refused for {cause}")


def symbols(*names):
    return Array(UNDESCRIBED, Data.SYMBOL, *map(symbol, names))


def message(body, kind=TEXT, reply_to=None, **fields):
    """A JMS message: persistent, unless `fields` say otherwise."""
    made = Message(body=body, **{"durable": True, "id": f"ID:{uuid.uuid4()}"} | fields)
    made.inferred = kind in (OBJECT, BYTES, STREAM)
    made.annotations = {TYPE: byte(kind)}
    if reply_to:
        made.annotations[REPLY_TO], made.reply_to = byte(KINDS.index(reply_to[0])), reply_to[1]
    return made


def destination_of(received):
    return KINDS[received.annotations[DESTINATION]], received.address


def reply_to_of(received):
    return KINDS[received.annotations[REPLY_TO]], received.reply_to


class Session:
    def __init__(self, client_id=None, *, transacted=False, login=None):
        self.wire, self.client_id = Wire(login, greet=False), client_id
        self.consumers, self.handles, self.frames_seen, self.transaction = {}, 0, 0, None
        self.detaching = None
        self.wire.send(HEADER)
        desired = symbols("sole-connection-for-container", "DELAYED_DELIVERY", "SHARED-SUBS")
        self.put(OPEN, client_id or f"ID:{uuid.uuid4()}", *[None] * 7, desired)
        opened = self.until(OPEN)
        if opened[9:] and "amqp:connection-establishment-failed" in opened[9]:
            self.until(CLOSE)
        self.offered = opened[7].elements
        self.put(BEGIN, None, uint(0), WINDOW, WINDOW)
        if transacted:
            target = described(COORDINATOR, symbols("amqp:local-transactions"))
            self.coordinator, _ = self.attach(None, described(SOURCE), target)
            self.declare()

    def put(self, code, *fields):
        self.wire.put(0, code, list(fields))

    def step(self):
        """Takes one frame, and returns its code and fields."""
        code, fields, payload = self.wire.frame()
        if code == TRANSFER:
            self.frames_seen += 1
            self.consumers[fields[0]].arrive(fields, payload)
        elif code in (DETACH, END, CLOSE) and fields and isinstance(fields[-1], Described):
            if code == DETACH and fields[0] != self.detaching:
                self.put(DETACH, fields[0], True)
            raise Refused(" ".join(map(str, fields[-1].value)))
        return code, fields

    def until(self, wanted):
        while (frame := self.step())[0] != wanted:
            pass
        return frame[1]

    def attach(self, name, source, target, *, receives=False, settled=False, desired=None):
        """Returns the link's handle, and the broker's end of it."""
        handle, self.handles = uint(self.handles), self.handles + 1
        modes, rest = (ubyte(settled), ubyte(0)), (None, False, uint(0), None, None, desired)
        name = name or f"qpid-jms:link:{handle}"
        self.put(ATTACH, name, handle, receives, *modes, source, target, *rest)
        node = self.until(ATTACH)[5 if receives else 6]
        if node is None:
            self.until(DETACH)
        return handle, node.value

    def detach(self, handle, closed=True):
        self.detaching = handle
        self.put(DETACH, handle, closed)
        self.until(DETACH)

    def producer(self, to):
        target = described(TARGET, *([to[1], *[None] * 5, symbols(to[0])] if to else []))
        return self.attach(None, described(SOURCE), target)[0]

    def transfer(self, handle, sent, state=None):
        """Sends a message, and returns the fields of its outcome."""
        number, self.wire.deliveries = uint(self.wire.deliveries), self.wire.deliveries + 1
        fields = [handle, number, b"t", uint(0), False, False, None, state]
        self.wire.put(0, TRANSFER, fields, sent.encode())
        while (answer := self.until(DISPOSITION))[1] != number:
            pass
        outcome = answer[4]
        if state:
            equal((outcome.descriptor, outcome.value[0]), (TRANSACTIONAL, self.transaction))
            outcome = outcome.value[1]
        if outcome.descriptor == REJECTED:
            raise Refused(" ".join(outcome.value[0].value))
        return outcome.value

    def send(self, to, *messages, anonymous=False):
        handle = self.producer(None if anonymous else to)
        for sent in (message(m) if isinstance(m, str) else m for m in messages):
            sent.annotations[DESTINATION], sent.address = byte(KINDS.index(to[0])), to[1]
            self.transfer(handle, sent, self.transaction and self.in_transaction())
        self.detach(handle)

    def send_sized(self, to, *sizes):
        self.send(to, *(message(str(size), properties={"size": size}) for size in sizes))

    def consumer(self, destination, selector=None, **options):
        return Consumer(self, destination, selector, **options)

    def temporary(self, kind):
        policy = {symbol("lifetime-policy"): described(0x2B)}
        target = described(TARGET, None, None, None, None, True, policy, symbols(kind))
        return kind, self.attach(None, described(SOURCE), target)[1][0]

    def unsubscribe(self, name):
        desired = None if self.client_id else symbols("shared", "global")
        name += "" if self.client_id else "|global"
        self.detach(self.attach(name, None, described(TARGET), receives=True, desired=desired)[0])

    def in_transaction(self, *outcome):
        return described(TRANSACTIONAL, self.transaction, *outcome)

    def declare(self):
        self.transaction = bytes(self.transfer(self.coordinator, Message(described(DECLARE)))[0])

    def commit(self, fail=False):
        try:
            self.transfer(self.coordinator, Message(described(DISCHARGE, self.transaction, fail)))
        finally:
            self.declare()

    def rollback(self):
        consumers = list(self.consumers.values())
        for consumer in consumers:
            consumer.drain()
        self.commit(fail=True)
        for consumer in consumers:
            while consumer.fetched:
                consumer.settle(consumer.fetched.popleft()[0], described(RELEASED))
            consumer.grant()

    def end(self):
        """Closes the JMS session, with no detach for its links, and then the connection."""
        for consumer in self.consumers.values():
            consumer.acknowledge(described(MODIFIED, True))
        self.put(END)
        self.put(CLOSE)
        self.until(CLOSE)


class Consumer:
    def __init__(self, session, destination, selector, *, durable=None, shared=None, **how):
        """`how` may hold `no_local`, `browse`, `prefetch`, and `auto=False` for CLIENT mode."""
        self.session, self.is_durable = session, bool(durable)
        self.prefetch, self.auto = how.get("prefetch", 1000), how.get("auto", True)
        self.fetched, self.seen, self.count, self.limit = deque(), [], 0, 0
        kind, address = destination
        name, capabilities, filters = durable or shared, [kind], {}
        if shared:
            capabilities += ["shared"] if session.client_id else ["shared", "global"]
            name += "|" + ("" if session.client_id else "global-") + f"volatile{session.handles}"
        if selector:
            filters[symbol("jms-selector")] = Described(ulong(0x468C00000004), selector)
        if how.get("no_local"):
            filters[symbol("no-local")] = Described(ulong(0x468C00000003), "NoLocalFilter{}")
        lasting = (uint(2), symbol("never")) if durable else (uint(0), symbol("link-detach"))
        mode = symbol("copy") if durable or how.get("browse") else None
        rest = (mode, filters or None, described(MODIFIED, True), None, symbols(*capabilities))
        source = described(SOURCE, address, *lasting, None, None, None, *rest)
        self.handle, _ = session.attach(
            name, source, described(TARGET), receives=True, settled=how.get("browse", False)
        )
        session.consumers[self.handle] = self
        self.grant()

    def arrive(self, transfer, payload):
        received = Message()
        received.decode(payload)
        self.count += 1
        self.fetched.append((None if transfer[4] else transfer[1], received))

    def grant(self, least=0, drain=False):
        credit = max(self.prefetch - len(self.fetched), least)
        self.limit = self.count + credit
        numbers = (self.session.frames_seen, WINDOW, 0, WINDOW, self.handle, self.count, credit)
        self.session.put(FLOW, *map(uint, numbers), None, drain)

    def drain(self):
        self.grant(least=1, drain=True)
        while self.count < self.limit:
            code, fields = self.session.step()
            if code == FLOW and fields[4] == self.handle and fields[5] == self.limit:
                self.count = self.limit

    def settle(self, number, state):
        if number is not None:
            self.session.put(DISPOSITION, True, number, None, True, state)

    def acknowledge(self, state=None):
        for number in self.seen:
            self.settle(number, state or described(ACCEPTED))
        self.seen.clear()

    def next(self):
        if not self.fetched:
            self.grant(least=1)
        while not self.fetched:
            self.session.step()
        number, received = self.fetched.popleft()
        self.seen.append(number)
        if self.session.transaction:
            self.acknowledge(self.session.in_transaction(described(ACCEPTED)))
        elif self.auto:
            self.acknowledge()
        return received

    def expect(self, *texts):
        """Checks that these texts come next, and returns the last message."""
        received = [self.next() for _ in texts]
        equal([each.body for each in received], list(texts))
        return received[-1] if received else None

    def rest(self):
        """The texts of all that the broker has for this consumer now."""
        texts = []
        while self.fetched or self.drain() or self.fetched:
            texts.append(self.next().body)
        self.grant()
        return texts

    def expect_only(self, *texts):
        self.expect(*texts)
        equal(self.rest(), [])

    def close(self):
        self.session.detach(self.handle, closed=not self.is_durable)
        del self.session.consumers[self.handle]
