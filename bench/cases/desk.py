"""A desk's traffic: order books, varying fields, and a subscription for each symbol."""

from bench.case import CPU, Case, Figures, Row
from bench.lab import Lab, recorded_feed
from bench.loads import Run, figures


def desk(name: str, title: str, target: float, note: str, **load: object) -> Case:
    """Tickwell merges too, and its cache is checked. nats-server's subscribers are plain."""

    def on(server_name: str) -> Run:
        def run(lab: Lab) -> Figures:
            options = dict(load)
            if options["feed"] == "recorded":
                options["file"] = recorded_feed()
            if server_name == "Tickwell":
                return figures(lab.loadgen(lab.tickwell(), **options, check_cache=True))
            options.pop("options", None)
            return figures(lab.loadgen(lab.nats_server(), **options))

        return run

    runs = {server_name: on(server_name) for server_name in ("Tickwell", "nats-server")}
    row = Row(title, "cpu", CPU, peer="nats-server", target=target)
    return Case(name, "Targets", runs, [row], note=note)


WATCHLISTS = {"feed": "equities", "subs": 40, "watch": 250, "options": "image"}

CASES = [
    desk(
        "desk-recorded",
        "The recorded Kraken and Coinbase feed, 1→1",
        2,
        "30 s of both exchanges, flat out and repeated. In all `desk` cases Tickwell also merges, "
        "and `$GET` must then show each subject's last message as `ok`. nats-server only forwards, "
        "to plain subscribers.",
        feed="recorded",
    ),
    desk(
        "desk-orders",
        "Order-by-order books, 1→1",
        2,
        "100 JSON books of about 500 orders. Each update adds, changes or removes one.",
        feed="orders",
    ),
    desk(
        "desk-equities",
        "Equities, 1→1",
        3,
        "8,000 symbols on three sources, picked by Zipf's law. An image has 38 fields, in another "
        "order than the updates. Nine updates in ten are quotes of 4 to 9 fields, and the rest are "
        "trades of 8 to 12. The images come again after each million updates.",
        feed="equities",
    ),
    desk(
        "desk-images",
        "Equities, 10 `image` subscribers to all",
        4,
        "",
        feed="equities",
        subs=10,
        options="image",
    ),
    desk(
        "desk-watchlists",
        "Equities, 40 watchlists of 250 symbols",
        3,
        "each connection has a `$SUB.image` subscription for each of its symbols, picked evenly.",
        **WATCHLISTS,
    ),
    desk(
        "desk-busy-watchlists",
        "Equities, 40 watchlists of 250 busy symbols",
        3,
        "the same, but the busier a symbol is, the more connections watch it.",
        **WATCHLISTS,
        pick="busy",
    ),
]
