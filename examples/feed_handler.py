"""A feed handler: turns an exchange's orders into books and trades, and answers recap requests.

pip install nats-py
python3 examples/feed_handler.py nats://127.0.0.1:4222 1 < examples/orders.txt

The last argument is the line: a second copy on the same input takes 2. docs/feed-handlers.md
explains each step.
"""

import asyncio
import json
import sys
from dataclasses import dataclass, field

import nats
from nats.aio.msg import Msg

Fields = dict[str, object]


@dataclass
class Order:
    side: str
    price: float
    size: int


@dataclass
class Instrument:
    """All that a recap must hold. The numbers follow from the input alone, so lines agree."""

    orders: dict[str, Order] = field(default_factory=dict)
    book_number: int = 1
    last_trade: Fields = field(default_factory=dict)
    volume: int = 0
    trade_number: int = 1

    def at(self, side: str, price: float) -> dict[str, Order]:
        """The orders of one level, oldest first."""
        return {key: o for key, o in self.orders.items() if (o.side, o.price) == (side, price)}

    def level(self, side: str, price: float, entries: list[Fields]) -> Fields:
        resting = self.at(side, price)
        return {
            "wPlSide": side,
            "wPlPrice": price,
            "wPlAction": "U" if resting else "D",
            "wPlSize": sum(order.size for order in resting.values()),
            "wPlNumEntries": len(resting),
            "wPlEntries": entries,
        }

    def book(self, kind: str) -> Fields:
        levels = []
        for side, price in sorted({(order.side, order.price) for order in self.orders.values()}):
            entries = [entry(key, "A", order) for key, order in self.at(side, price).items()]
            levels.append(self.level(side, price, entries) | {"wPlAction": "A"})
        return {"MdMsgType": kind, "MdSeqNum": self.book_number, "wPriceLevels": levels}

    def trades(self, kind: str) -> Fields:
        header: Fields = {"MdMsgType": kind, "MdSeqNum": self.trade_number}
        return header | self.last_trade | {"wTotalVolume": self.volume}

    def add(self, key: str, order: Order) -> Fields:
        self.orders[key] = order
        return self.book_update(key, "A", order)

    def reduce(self, key: str, size: int) -> Fields:
        order = self.orders[key]
        order.size -= size
        if order.size == 0:
            del self.orders[key]
        return self.book_update(key, "U" if order.size else "D", order)

    def trade(self, key: str, size: int) -> Fields:
        self.trade_number += 1
        self.volume += size
        self.last_trade = {"wTradePrice": self.orders[key].price, "wTradeVolume": size}
        return self.trades("TRADE")

    def book_update(self, key: str, action: str, order: Order) -> Fields:
        self.book_number += 1
        level = self.level(order.side, order.price, [entry(key, action, order)])
        return {"MdMsgType": "BOOK_UPDATE", "MdSeqNum": self.book_number, "wPriceLevels": [level]}


def entry(key: str, action: str, order: Order) -> Fields:
    return {"wEntryId": key, "wEntryAction": action, "wEntrySize": order.size}


async def main(url: str = "nats://127.0.0.1:4222", line: str = "1") -> None:
    client = await nats.connect(url, max_reconnect_attempts=-1)
    instruments: dict[str, Instrument] = {}
    # Held from reading an instrument until its message is sent, so that no recap comes between.
    turn = asyncio.Lock()

    async def publish(kind: str, symbol: str, fields: Fields) -> None:
        payload = json.dumps(fields | {"MamaSenderId": int(line)})
        await client.publish(f"md.DEMO.{kind}.{symbol}", payload.encode())

    async def answer(request: Msg) -> None:
        kind, _, symbol = request.subject.removeprefix("$RECAP.md.DEMO.").partition(".")
        async with turn:
            if symbol in instruments and kind == "book":
                await publish(kind, symbol, instruments[symbol].book("BOOK_RECAP"))
            elif symbol in instruments and kind == "trades":
                await publish(kind, symbol, instruments[symbol].trades("RECAP"))

    async def handle(symbol: str, *words: str) -> None:
        if symbol not in instruments:
            instruments[symbol] = Instrument()
            await publish("book", symbol, instruments[symbol].book("BOOK_INITIAL"))
            await publish("trades", symbol, instruments[symbol].trades("INITIAL"))
        instrument = instruments[symbol]
        match words:
            case ["add", key, "B" | "A" as side, price, size]:
                order = Order(side, float(price), int(size))
                await publish("book", symbol, instrument.add(key, order))
            case ["cancel", key]:
                await publish("book", symbol, instrument.reduce(key, instrument.orders[key].size))
            case ["trade", key, size]:
                await publish("trades", symbol, instrument.trade(key, int(size)))
                await publish("book", symbol, instrument.reduce(key, int(size)))
            case _:
                # Going on would serve a wrong book as good. Leaving turns it suspect.
                sys.exit(f"cannot read: {symbol} {' '.join(words)}")

    # On the connection that publishes, so that the broker knows whose subjects these are.
    await client.subscribe("$RECAP.md.DEMO.>", cb=answer)
    while text := await asyncio.to_thread(sys.stdin.readline):
        if text.strip():
            async with turn:
                await handle(*text.split())
    await client.flush()
    print("the input has ended; still answering recap requests", flush=True)
    await asyncio.Event().wait()


asyncio.run(main(*sys.argv[1:]))
