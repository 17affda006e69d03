"""Joins a feed late, and keeps a picture of its quotes and books.

pip install nats-py
python3 examples/late_joiner.py nats://127.0.0.1:4222 'md.demo.>'

Each change prints its subject's best prices, or with --json after the pattern all that is held.
"""

import asyncio
import json
import sys
from dataclasses import dataclass, field
from typing import Any

import nats
from nats.aio.msg import Msg


@dataclass
class Picture:
    fields: dict[str, dict[str, Any]] = field(default_factory=dict)
    # For each subject and side, the size at each price.
    books: dict[str, dict[str, dict[float, float]]] = field(default_factory=dict)
    suspect: set[str] = field(default_factory=set)
    # Messages were dropped, and fresh images are on their way.
    mending: bool = False

    def apply(self, message: Msg) -> None:
        subject, update, headers = message.subject, json.loads(message.data), message.headers or {}
        if update["MdMsgType"] in ("INITIAL", "BOOK_INITIAL", "DELETE"):
            self.fields[subject], self.books[subject] = {}, {"B": {}, "A": {}}
            if headers.get("Tickwell-Cache") == "suspect":
                self.suspect.add(subject)
            elif headers.get("Tickwell-Reason") != "filter":
                self.suspect.discard(subject)
        for level in update.pop("wPriceLevels", []):
            side = self.books[subject][level["wPlSide"]]
            side[level["wPlPrice"]] = level["wPlSize"]
            if level["wPlSize"] == 0:
                del side[level["wPlPrice"]]
        self.fields[subject].update(update)
        if update["MdMsgType"] == "DELETE":
            del self.fields[subject], self.books[subject]

    def hear(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "start":  # Also after each reconnection.
                self.fields, self.books, self.suspect, self.mending = {}, {}, set(), False
            case "suspect":
                self.suspect.add(event["subject"])
            case "ok":
                self.suspect.discard(event["subject"])
            case "loss" | "mended":
                self.mending = event["event"] == "loss"
            case "refused":
                sys.exit(event["reason"])

    def take(self, message: Msg) -> str | None:
        """Takes in a message or an event, and returns the subject that it is about."""
        if message.subject != "$SUB.event":
            self.apply(message)
            return message.subject
        event: dict[str, str] = json.loads(message.data)
        self.hear(event)
        return event.get("subject")

    def line(self, subject: str) -> str:
        fields, book = self.fields[subject], self.books[subject]
        bid = max(book["B"], default=fields.get("wBidPrice"))
        ask = min(book["A"], default=fields.get("wAskPrice"))
        mark = " SUSPECT" if self.mending or subject in self.suspect else ""
        return f"{subject} {bid} / {ask}{mark}"

    def whole(self, subject: str) -> str:
        book = {side: list(levels.items()) for side, levels in self.books[subject].items()}
        suspect = self.mending or subject in self.suspect
        return (
            f"{subject} {json.dumps({'suspect': suspect, 'fields': self.fields[subject], **book})}"
        )


async def main(
    url: str = "nats://127.0.0.1:4222", pattern: str = "md.demo.>", how: str = ""
) -> None:
    client = await nats.connect(url)
    # With acknowledgements a backlog waits at the broker, and the library drops nothing.
    subscription = await client.subscribe(f"$SUB.image,normal,format=json,ack=dups_ok.{pattern}")
    picture = Picture()
    async for message in subscription.messages:
        subject = picture.take(message)
        if subject in picture.fields:
            print(picture.whole(subject) if how == "--json" else picture.line(subject), flush=True)
        elif subject == message.subject:
            print(subject, "deleted", flush=True)
        else:
            print(message.data.decode(), flush=True)
        if message.reply:
            await client.publish(message.reply)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
