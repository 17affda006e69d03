"""OpenMAMA's conversations: the stock client's recorded bytes, and a stand-in that acts like it."""

import json
import time
import uuid
from pathlib import Path
from urllib.parse import urlsplit

from harness import (
    AMQP_PORT,
    CLOSE,
    DETACH,
    DISPOSITION,
    PASSWORD,
    SCENARIO,
    URL,
    Feed,
    Wire,
    equal,
)
from proton import Array, Message, int32, ubyte, uint, ushort

from bench.wire import PATIENCE, pub

UPDATE, INITIAL, RECAP, DELETE, QUOTE = 0, 1, 6, 7, 13
BOOK_INITIAL, BOOK_UPDATE, NOT_PERMISSIONED, NOT_FOUND, MISC = 16, 17, 21, 22, 100
OK, STALE, POSSIBLY_STALE = 0, 7, 11
SUBSCRIBE, SNAPSHOT, DICTIONARY, RECAP_WANTED = 0, 1, 5, 10
PUBLISH, REQUEST, REPLY = 0, 1, 2
GROUP = 1
BID, MEMBER, LEVELS, PRICE = 237, 305, 699, 653
LEVEL = {"wPlSide": "B", "wPlPrice": 100, "wPlSize": 0.5}


def by_fid(body):
    fields = {}
    for _, fid, value, *_ in body:
        fields.setdefault(
            fid,
            [by_fid(each) for each in value]
            if fid == LEVELS and isinstance(value, Array)
            else value,
        )
    return fields


def check(message, topic, kind, status, seq=None):
    """Requires this envelope and header, and gives the fields."""
    fields = by_fid(message.body)
    keys = ["MAMAT", "MAMAS"] if topic.startswith("_INBOX") else ["MAMAT"]
    equal((message.subject, list(message.properties)), (topic, keys))
    equal(message.properties["MAMAT"], REPLY if "MAMAS" in keys else PUBLISH)
    equal((fields[1], fields[2], fields.get(10)), (kind, status, seq))
    return fields


def market(kind, seq, bid=1.5):
    return {1: ubyte(kind), 2: ubyte(OK), 10: uint(seq), BID: bid}


class Program:
    """A transport: one connection that receives and one that sends."""

    def __init__(self, *addresses, prefix="MAMA", user=None, credit=100_000):
        login = user and (user, PASSWORD)
        self.url = URL.replace("//", f"//{user}:{PASSWORD}@") if user else URL
        self.address = f"{prefix}/{uuid.uuid4()}"
        self.receiver, self.sender = Wire(login), Wire(login)
        for address in (self.address, *addresses):
            self.receiver.attach(address, credit)
        self.receiver.flush()
        self.to = self.address if prefix.startswith("tickwell") else "MAMA/anything"
        self.link = self.sender.attach(self.to)
        self.next = self.receiver.message

    def encode(self, topic, fields, kind, **more):
        body = [["\0", ushort(fid), value] for fid, value in fields.items()]
        properties = {"MAMAT": ubyte(kind), **more}
        to = f"{self.url}/{self.to}"
        return Message(address=to, subject=topic, properties=properties, body=body).encode()

    def send(self, topic, fields, kind=PUBLISH, **more):
        self.sender.transfer(self.link, self.encode(topic, fields, kind, **more))
        self.sender.flush()
        # A request, or a publisher's first answer, takes effect on the receiving connection.
        self.receiver.flush()

    def request(self, topic, fields):
        inbox = f"_INBOX.{uuid.uuid4()}"
        self.send(topic, fields, REQUEST, MAMAI=inbox, MAMAR=f"{self.url}/{self.address}")
        return inbox

    def ask(self, symbol, purpose=SUBSCRIBE, content=0, source="TEST"):
        return self.request(f"_MD.{source}", {71: symbol, 60: int32(content), 61: int32(purpose)})

    def asked(self, symbol, purpose, content=0):
        """Requires this request, and gives it."""
        request = self.next()
        fields = by_fid(request.body)
        equal(list(request.properties), ["MAMAT", "MAMAI", "MAMAR"])
        equal((fields[71], fields[61], fields[60]), (symbol, purpose, content))
        equal(urlsplit(request.properties["MAMAR"]).port, AMQP_PORT)
        return request

    def reply(self, request, fields):
        self.send(request.properties["MAMAI"], fields, REPLY, MAMAS="any")

    def close(self):
        self.receiver.close()
        self.sender.close()


class Recording:
    """Plays what a real client sent, a request at a time."""

    def __init__(self, name):
        lines = (Path(__file__).parents[2] / "cases/openmama/clients.jsonl").read_text()
        self.frames = [f for f in map(json.loads, lines.splitlines()) if f["conversation"] == name]
        self.wires = {}

    def play(self, count):
        for frame in self.frames[:count]:
            if frame["connection"] not in self.wires:
                self.wires[frame["connection"]] = Wire(greet=False)
            self.wires[frame["connection"]].send(bytes.fromhex(frame["hex"]))
        del self.frames[:count]

    def request(self):
        """Plays up to the next request, and gives its inbox."""
        index = [frame["frame"] for frame in self.frames].index("transfer")
        sent = bytes.fromhex(self.frames[index]["hex"])
        self.play(index + 1)
        return sent[sent.index(b"_INBOX.") :][:43].decode()

    def attach_topic_links(self):
        """Then renews the reply link's credit, as the client does when that link is used."""
        while self.frames and self.frames[0]["frame"] in ("begin", "attach", "flow"):
            self.play(1)
        self.wires[min(self.wires)].grant(0, 0, 100)

    def next(self):
        return self.wires[min(self.wires)].message()


def with_quote(subject="TEST.IBM"):
    feed = Feed()
    feed.publish(subject, "INITIAL", 40, MamaSenderId=77, wBidPrice=1, wBidSize=300)
    feed.publish(subject, "QUOTE", 41, MamaSenderId=77, wBidPrice=100.41)
    return feed


def check_dictionary(client):
    inbox = client.request()
    fields = check(client.next(), inbox, INITIAL, OK, 0)
    equal((fields[7], fields[8], type(fields[BID])), (0, 0, float))


def recorded_subscribers_get_the_image_and_then_each_update_once():
    for name in ("cache-subscribe-with-initial", "cache-dictionary-fetch", "single-address-client"):
        feed, client = with_quote(), Recording(name)
        if name != "cache-subscribe-with-initial":
            check_dictionary(client)
        inbox = client.request()
        fields = check(client.next(), inbox, INITIAL, OK, 41)
        equal((fields[20], fields[BID], fields[238]), (77, 100.41, 300))
        client.attach_topic_links()
        for seq in (42, 43, 44):
            feed.publish("TEST.IBM", "QUOTE", seq, MamaSenderId=77, wBidPrice=seq)
            equal(check(client.next(), "TEST.IBM", QUOTE, OK, seq)[BID], seq)


def recorded_snapshots_recaps_and_unknown_symbols_are_answered():
    client = Recording("cache-not-found")
    inbox = client.request()
    check(client.next(), inbox, NOT_FOUND, 10)
    with_quote()
    for name, kinds in (
        ("cache-snapshot", [INITIAL]),
        ("cache-gap-recap", [INITIAL, RECAP, RECAP]),
    ):
        client = Recording(name)
        for kind in kinds:
            inbox = client.request()
            equal(check(client.next(), inbox, kind, OK, 41)[BID], 100.41)
    client = Recording("subscribe-destroy-close")
    client.play(len(client.frames))
    for wire in client.wires.values():
        while (frame := wire.frame())[0] != CLOSE:
            pass
        equal(frame[1], [])


def a_recorded_book_subscriber_gets_a_json_book():
    feed, client = Feed(), Recording("cache-book-subscription")
    feed.publish("TEST.IBM", "BOOK_INITIAL", 6, wPriceLevels=[LEVEL])
    feed.publish("TEST.IBM", "BOOK_UPDATE", 7, wPriceLevels=[LEVEL | {"wPlPrice": 101}])
    check_dictionary(client)
    inbox = client.request()
    levels = check(client.next(), inbox, BOOK_INITIAL, OK, 7)[LEVELS]
    equal(
        [(repr(level[PRICE]), level[654], level[655]) for level in levels],
        [("101.0", "B", 0.5), ("100.0", "B", 0.5)],
    )
    # OpenMAMDA would ignore a book update that has no number.
    feed.publish("TEST.IBM", "BOOK_UPDATE", wPriceLevels=[LEVEL])
    check(client.next(), "TEST.IBM", BOOK_UPDATE, OK, 8)


def a_book_too_deep_for_one_message_comes_in_parts():
    levels = [LEVEL | {"wPlPrice": price} for price in range(12_000, 0, -1)]
    Feed().publish("TEST.DEEP", "BOOK_INITIAL", 1, wPriceLevels=levels, wNumLevels=len(levels))
    client = Program()
    inbox = client.ask("DEEP", content=2)
    parts = [check(client.next(), inbox, BOOK_INITIAL, OK, 1) for _ in range(3)]
    equal([(part[7], part[8], part.get(651)) for part in parts], [(n, 3, None) for n in (1, 2, 3)])
    equal([level[PRICE] for part in parts for level in part[LEVELS]], list(range(12_000, 0, -1)))


def the_publisher_is_asked_once_and_again_when_it_restarts():
    publisher, clients = Program("MAMA/_MD/TEST"), [Program(prefix="tickwell") for _ in range(3)]
    inboxes = [client.ask("BRK B") for client in clients]
    publisher.reply(publisher.asked("BRK B", SUBSCRIBE), market(INITIAL, 1))
    publisher.send("TEST.BRK B", market(QUOTE, 2, 2.5))
    for client, inbox in zip(clients, inboxes, strict=True):
        check(client.next(), inbox, INITIAL, OK, 1)
        check(client.next(), "TEST.BRK B", QUOTE, OK, 2)
    state, image = Feed().get("TEST.BRK%20B")
    equal((state, image["wBidPrice"]), ("ok", 2.5))
    clients[0].ask("NEXT", content=2)
    publisher.reply(publisher.asked("NEXT", SUBSCRIBE, 2), {1: ubyte(NOT_FOUND), 2: ubyte(10)})
    equal(by_fid(clients[0].next().body)[1], NOT_FOUND)
    clients[0].close()

    publisher.close()
    check(clients[1].next(), "TEST.BRK B", MISC, POSSIBLY_STALE)
    late = Program()
    inbox = late.ask("BRK B")
    check(late.next(), inbox, INITIAL, POSSIBLY_STALE, 2)
    publisher = Program("MAMA/_MD/TEST")
    while by_fid((request := publisher.next()).body)[71] != "BRK B":
        pass
    equal(by_fid(request.body)[61], SUBSCRIBE)
    publisher.reply(request, market(INITIAL, 1))
    for client in (clients[1], late):
        check(client.next(), "TEST.BRK B", RECAP, OK, 1)


def a_gap_reaches_the_program_as_stale_status_and_then_a_recap():
    publisher, client = Program("MAMA/_MD/TEST"), Program()
    inbox = client.ask("IBM")
    publisher.reply(publisher.asked("IBM", SUBSCRIBE), market(INITIAL, 1))
    check(client.next(), inbox, INITIAL, OK, 1)
    for seq in (3, 4):
        publisher.send("TEST.IBM", market(QUOTE, seq))
    check(client.next(), "TEST.IBM", MISC, POSSIBLY_STALE)
    for seq in (3, 4):
        check(client.next(), "TEST.IBM", QUOTE, STALE, seq)
    publisher.asked("IBM", RECAP_WANTED)
    # The client would take any recap as proof that all is well.
    inbox = client.ask("IBM", RECAP_WANTED)
    check(client.next(), inbox, INITIAL, POSSIBLY_STALE, 4)
    publisher.send("TEST.IBM", market(RECAP, 4))
    publisher.send("TEST.IBM", market(QUOTE, 5))
    check(client.next(), "TEST.IBM", RECAP, OK, 4)
    check(client.next(), "TEST.IBM", QUOTE, OK, 5)
    publisher.send("TEST.IBM", {1: ubyte(DELETE)})
    check(client.next(), "TEST.IBM", DELETE, OK)


def an_initial_that_its_updates_overtook_is_followed_by_a_recap():
    publisher, second_connection, client = Program("MAMA/_MD/TEST"), Program(), Program()
    inbox = client.ask("IBM")
    request = publisher.asked("IBM", SUBSCRIBE)
    publisher.send("TEST.IBM", market(QUOTE, 2))
    second_connection.reply(request, market(INITIAL, 1))
    publisher.asked("IBM", RECAP_WANTED)
    publisher.send("TEST.IBM", market(RECAP, 2))
    equal(client.next().subject, inbox)
    while by_fid((message := client.next()).body)[1] != RECAP:
        pass
    check(message, "TEST.IBM", RECAP, OK, 2)


def a_loss_reaches_the_program_as_stale_status_and_then_a_recap():
    feed, client = with_quote(), Program(credit=1)
    inbox = client.ask("IBM")
    check(client.next(), inbox, INITIAL, OK, 41)
    for seq in range(42, 1000):
        feed.publish("TEST.IBM", "QUOTE", seq, MamaSenderId=77, wBidPrice=seq)
    client.receiver.grant(0, 1, 10_000)
    seq = 42
    while by_fid((message := client.next()).body)[1] == QUOTE:
        check(message, "TEST.IBM", QUOTE, OK, seq)
        seq += 1
    check(message, "TEST.IBM", MISC, POSSIBLY_STALE)
    equal(check(client.next(), "TEST.IBM", RECAP, OK, 999)[BID], 999)


def every_address_shape_serves_a_subscriber_that_wants_no_initial():
    feed = with_quote()
    for addresses in (["MAMA/TEST/IBM"], ["MAMA/TEST"], []):
        client = Program(*addresses, prefix="MAMA" if addresses else "tickwell")
        client.send("_MD.TEST", {71: "IBM", 60: int32(0), 61: int32(SUBSCRIBE)})
        # The answer to a later request shows that the first has taken effect.
        inbox = client.request("_MDDD.WOMBAT.DATA_DICT", {})
        equal(client.next().subject, inbox)
        feed.publish("TEST.IBM", "QUOTE", MamaSenderId=77, wBidPrice=7)
        fields = by_fid(client.next().body)
        equal((fields[1], fields[2], fields[BID]), (QUOTE, OK, 7))
        client.close()


def an_address_can_ask_for_conflation():
    feed, client = with_quote(), Program(prefix="tickwell/interval=200ms")
    inbox = client.ask("IBM")
    check(client.next(), inbox, INITIAL, OK, 41)
    quotes = ({"MdMsgType": "QUOTE", "MdSeqNum": n, "wBidPrice": n} for n in range(42, 142))
    feed.send(b"".join(pub(b"TEST.IBM", json.dumps(quote).encode()) for quote in quotes))
    seq, messages = 41, 0
    while seq < 141:
        fields = by_fid(client.next().body)
        seq, messages = seq + fields.get(22, 1), messages + 1
        equal((fields[2], fields[10], fields[BID]), (OK, seq, seq))
    assert messages < 100


def a_publisher_on_a_single_address_is_found():
    publisher, client = Program(prefix="tickwell"), Program(prefix="tickwell")
    inbox = client.ask("IBM")
    publisher.reply(publisher.asked("IBM", SUBSCRIBE), market(INITIAL, 1))
    check(client.next(), inbox, INITIAL, OK, 1)
    publisher.close()
    check(client.next(), "TEST.IBM", MISC, POSSIBLY_STALE)


def a_publisher_that_stops_listening_before_its_first_answer_leaves_it_suspect():
    publisher, client = Program(prefix="tickwell"), Program(prefix="tickwell")
    inbox = client.ask("IBM")
    request = publisher.asked("IBM", SUBSCRIBE)
    publisher.receiver.close()
    answer = publisher.encode(request.properties["MAMAI"], market(INITIAL, 1), REPLY, MAMAS="any")
    publisher.sender.transfer(publisher.link, answer)
    publisher.sender.close()
    equal(client.next().subject, inbox)
    feed, deadline = Feed(), time.monotonic() + PATIENCE
    while feed.get("TEST.IBM")[0] != "suspect":
        assert time.monotonic() < deadline


def an_image_waits_until_its_subscription_can_be_active():
    feed, client = Feed(), Program(prefix="tickwell")
    feed.publish("TEST.IBM", "INITIAL", 1)
    began = time.monotonic()
    inbox = client.ask("IBM")
    feed.publish("TEST.IBM", "QUOTE", 2)
    check(client.next(), inbox, INITIAL, OK, 1)
    assert time.monotonic() - began >= 0.02
    check(client.next(), "TEST.IBM", QUOTE, OK, 2)


def the_members_of_a_group_stay_apart():
    publisher, client = Program("MAMA/_MD/TEST"), Program(prefix="tickwell")
    client.ask("CHAIN", content=GROUP)
    publisher.asked("CHAIN", SUBSCRIBE, GROUP)
    for kind, member, seq in ((INITIAL, "A", 1), (INITIAL, "B", 1), (QUOTE, "A", 2)):
        publisher.send("TEST.CHAIN", market(kind, seq) | {MEMBER: member})
        equal(check(client.next(), "TEST.CHAIN", kind, OK, seq)[MEMBER], member)
    assert b"Tickwell-Cache: no-data" in Feed().request(b"$GET.TEST.CHAIN", b"").headers


def a_published_dictionary_wins_over_the_file_and_outlives_its_publisher():
    publisher = Program("MAMA/_MDDD/WOMBAT/DATA_DICT")
    for client in (Program(), Program()):
        inbox = client.request("_MDDD.WOMBAT.DATA_DICT", {71: "DATA_DICT", 61: int32(DICTIONARY)})
        if publisher:
            request = publisher.asked("DATA_DICT", DICTIONARY, 4)
            equal(request.subject, "_MDDD.WOMBAT.DATA_DICT")
            publisher.reply(request, {1: ubyte(INITIAL), 2: ubyte(OK), 9000: ""})
            publisher = publisher.close()
        equal(sorted(check(client.next(), inbox, INITIAL, OK)), [1, 2, 9000])


def a_source_that_is_not_cached_is_relayed():
    publisher, client = Program("MAMA/_MD/OTHER"), Program(prefix="tickwell")
    inbox = client.ask("IBM", source="OTHER")
    publisher.reply(publisher.asked("IBM", SUBSCRIBE), market(INITIAL, 1))
    check(client.next(), inbox, INITIAL, OK, 1)
    publisher.send("OTHER.IBM", market(QUOTE, 5))
    check(client.next(), "OTHER.IBM", QUOTE, OK, 5)


def basic_topics_and_inboxes_cross_to_nats_and_back():
    feed, program = Feed(), Program("MAMA/news.eu", "MAMA/a/b")
    feed.send(pub(b"news.eu", b"not a payload") + pub(b"news.eu", b"Q\0\x53\x77\xc0\x01\x09"))
    feed.send(pub(b"news.eu", b'{"wBidPrice":1}', feed.reply_subject()))
    request = program.next()
    equal((request.subject, by_fid(request.body)), ("news.eu", {BID: 1.0}))
    program.reply(request, {BID: 2.5})
    equal(feed.message().payload[:1], b"Q")
    feed.send(pub(b"a/b", b"O\1\0\x0f\x05\0\0\x09"))
    equal(by_fid(program.next().body), {5: 9})

    feed.subscribe(b"$SUB.format=json.service")
    equal(feed.message().json()["event"], "start")
    inbox = program.request("service", {BID: 3.5})
    request = feed.message()
    equal(request.json(), {"wBidPrice": 3.5})
    feed.send(pub(request.reply, b'{"wBidPrice":4.5}'))
    answer = program.next()
    equal(
        (answer.subject, answer.properties["MAMAT"], by_fid(answer.body)),
        (inbox, REPLY, {BID: 4.5}),
    )


def an_envelope_that_would_stop_a_client_goes_no_further():
    sender, receiver = Program(), Program("MAMA/news")
    sender.sender.transfer(sender.link, sender.encode("news", {BID: 1.0}, 255), settled=False)
    equal(sender.sender.until(DISPOSITION)[4].value[0].value[0], "amqp:invalid-field")
    sender.send("news", {BID: 2.0})
    equal(by_fid(receiver.next().body), {BID: 2.0})


def rights_hold_and_passwords_stay_private():
    publisher, client = Program("MAMA/_MD/TEST", user="feed"), Program(user="desk")
    inbox = client.ask("SECRET")
    check(client.next(), inbox, NOT_PERMISSIONED, 12)
    inbox = client.ask("IBM")
    request = publisher.asked("IBM", SUBSCRIBE)
    # The stock publisher logs in afresh with whatever the reply's URL holds.
    url = urlsplit(request.properties["MAMAR"])
    replier = Wire((url.username, url.password))
    answer = publisher.encode(request.properties["MAMAI"], market(INITIAL, 1), REPLY, MAMAS="")
    replier.transfer(replier.attach(url.path[1:]), answer)
    check(client.next(), inbox, INITIAL, OK, 1)
    client.send("TEST.IBM", market(QUOTE, 2, 666.0))
    publisher.send("TEST.IBM", market(QUOTE, 2, 2.5))
    equal(check(client.next(), "TEST.IBM", QUOTE, OK, 2)[BID], 2.5)
    client.receiver.attach("MAMA/_MD/TEST", 1)
    equal(client.receiver.until(DETACH)[2].value[0], "amqp:unauthorized-access")
    assert PASSWORD.encode() not in publisher.receiver.heard + client.receiver.heard


globals()[SCENARIO]()
