"""A worker that turns each order into three fills in one transaction, until the broker dies."""

from client import QUEUE, Session, message
from harness import SCENARIO


def work():
    session = Session(transacted=True)
    consumer = session.consumer(QUEUE, prefetch=20)
    fills = session.producer(("queue", "fills"))
    print("working", flush=True)
    while True:
        order = consumer.next().body
        for _ in range(3):
            session.transfer(fills, message(order), session.in_transaction())
        session.commit()


globals()[SCENARIO]()
