"""What the console costs the broker, and how quickly it searches."""

import json
import os
import time

from bench import quotes
from bench.case import CPU, Case, Figures, Row
from bench.lab import Lab, Process, wait_for
from bench.loads import Run, figures, quote_options
from bench.wire import HOST, require

SECTION = "The console"
CHROMIUM = (
    "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-sync "
    "--disable-background-networking --disable-component-update --no-proxy-server "
    "--remote-debugging-port=0 --user-data-dir=browser"
)


def is_watched(broker: Process) -> bool:
    return b'"console"' in broker.http("/api/v1/sessions")


def open_console(lab: Lab, broker: Process) -> None:
    flags = [f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    page = f"http://{HOST}:{broker.ports['http']}/#market/md.S0"
    # Stopped and not killed, so that it ends its own helpers.
    lab.cleanup.callback(lab.spawn(*CHROMIUM.split(), *flags, page).stop)
    wait_for("the console's subscription", lambda: is_watched(broker))
    # The browser's start would otherwise take a core from the load.
    time.sleep(2)


def quotes_with_console(is_open: bool) -> Run:
    def run(lab: Lab) -> Figures:
        broker = lab.tickwell()
        if is_open:
            open_console(lab, broker)
        report = lab.loadgen(broker, **quote_options(10_000))
        require(is_watched(broker) == is_open, "the console lost its subscription")
        quotes.verify(lab, broker, report["sent"], 10_000)
        return figures(report)

    return run


def search(lab: Lab) -> Figures:
    broker, subjects = lab.tickwell(), 1_000_000
    lab.loadgen(broker, **quote_options(subjects), count=subjects, secs=120)
    slowest = 0.0
    matches = {"": subjects, "contains=s99999": 11, "pattern=md.*": subjects, "suspect=true": 0}
    for query, total in matches.items():
        began = time.monotonic()
        page = json.loads(broker.http(f"/api/v1/images?{query}"))
        slowest = max(slowest, time.monotonic() - began)
        require(page["total"] == total, f"{query} found {page['total']}")
    return {"search": slowest * 1000}


CASES = [
    Case(
        "console",
        SECTION,
        {"Tickwell": quotes_with_console(True), "closed": quotes_with_console(False)},
        [Row("Quotes with the console open", "cpu", CPU, base="closed", at_most=1.05)],
        note="Chromium shows the market view, and watches one of the 10,000 subjects.",
    ),
    Case(
        "search",
        SECTION,
        {"Tickwell": search},
        [Row("Search of 1,000,000 subjects", "search", "ms", at_most=1000)],
        rounds=1,
        note="the slowest of four: everything, by text, by pattern and the suspect ones.",
    ),
]
