"""The audit file, filters, a queue's workers and two lines, each at ten times the size."""

from bench import quotes
from bench.case import CPU, Case, Figures, Row
from bench.cases import queues, views
from bench.cases.growth import SECTION
from bench.lab import Lab
from bench.loads import Run, loadgen
from bench.wire import pub, require

EACH = "ns CPU per message"
COPIES_AT_ONCE = 500


def audit_setting(lab: Lab) -> str:
    return f"audit.file = '{lab.folder / 'audit.jsonl'}'"


def audited_subscriptions(count: int) -> Run:
    def run(lab: Lab) -> Figures:
        broker = lab.tickwell(audit_setting(lab))
        client = lab.connect(broker)
        before = broker.cpu_ns()
        client.send(b"".join(b"SUB md.S%d %d\r\n" % (n, n) for n in range(count)))
        client.send(b"".join(b"UNSUB %d\r\n" % n for n in range(count)))
        client.flush()
        # A login is answered once all lines before its own are written.
        lab.connect(broker)
        cpu = (broker.cpu_ns() - before) / count
        written = (lab.folder / "audit.jsonl").read_bytes().count(b'"event":"unsubscribe"')
        require(written == count, f"the file has {written} of {count} subscriptions")
        return {"cpu": cpu}

    return run


def two_lines(subjects: int) -> Run:
    def run(lab: Lab) -> Figures:
        broker = lab.tickwell("cache.md.arbitrate = 'sequence'")
        names, turns = quotes.subjects(subjects), 200_000 // subjects
        frames = [
            pub(name, quotes.encode(quotes.update(number, turn) if turn else quotes.image(number)))
            for turn in range(turns + 1)
            for number, name in enumerate(names)
        ]
        lines = [lab.connect(broker), lab.connect(broker)]

        def send(part: list[bytes]) -> None:
            for start in range(0, len(part), COPIES_AT_ONCE):
                for line in lines:
                    line.send(b"".join(part[start : start + COPIES_AT_ONCE]))
                for line in lines:
                    line.flush()

        send(frames[:subjects])
        before = broker.cpu_ns()
        send(frames[subjects:])
        cpu = (broker.cpu_ns() - before) / (turns * subjects)
        numbers = {image.json()["MdSeqNum"] for image in quotes.get_all(lines[0], names)}
        require(numbers == {turns + 1}, "an update is missing")
        return {"cpu": cpu}

    return run


def workers(count: int) -> Run:
    return lambda lab: queues.work_on(lab, lab.tickwell(), count)


def tenfold(name: str, title: str, unit: str, runs: dict[str, Run], note: str = "") -> Case:
    large, small = runs
    row = Row(f"{title}: {large}", "cpu", unit, large, base=small)
    return Case(name, SECTION, runs, [row], rounds=2, note=note)


CASES = [
    tenfold(
        "audit-subscriptions",
        "Subscribing and leaving, with an audit file",
        "ns CPU per subscription",
        {"100,000": audited_subscriptions(100_000), "10,000": audited_subscriptions(10_000)},
    ),
    tenfold(
        "two-lines",
        "Quotes on two lines",
        "ns CPU for both copies",
        {"20,000 subjects": two_lines(20_000), "2,000 subjects": two_lines(2000)},
    ),
    tenfold(
        "many-filters",
        "Quotes past `where`",
        EACH,
        {
            "1,000 expressions": views.filtered(views.touched),
            "100 expressions": views.filtered(views.touched, 100),
        },
    ),
    tenfold("many-workers", "A queue", EACH, {"40 workers": workers(40), "4 workers": workers(4)}),
    Case(
        "audit",
        "Connections and access",
        {
            "Tickwell": loadgen(lambda lab: lab.tickwell(audit_setting(lab)), feed="equities"),
            "none": loadgen(Lab.tickwell, feed="equities"),
        },
        [Row("Equities, 1→1, with an audit file", "cpu", CPU, base="none")],
    ),
]
