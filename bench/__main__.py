"""Runs Tickwell and its peers in turns, and writes the figures into docs/performance.md."""

import argparse
import datetime
import importlib
import json
import os
import pkgutil
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from . import cases as case_package
from . import report
from .case import Case
from .lab import ROOT, Lab, nats_server_program
from .report import Result
from .wire import DiscardError, SkipError

PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/performance.svg"
RESULTS = ROOT / "docs/performance.json"
RESULTS_VERSION = 1
# Beside the build, because the system's temporary folder may be memory, where a sync is free.
SCRATCH = ROOT / "target/bench"


@dataclass(frozen=True)
class Plan:
    binary: Path
    loadgen: Path
    released: Path | None
    seconds: int
    rounds: int | None


def discover() -> list[Case]:
    names = sorted(module.name for module in pkgutil.iter_modules(case_package.__path__))
    modules = [importlib.import_module(f"{case_package.__name__}.{name}") for name in names]
    return [case for module in modules for case in module.CASES]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python3 -m bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="CASE", help="names or globs; without any, all but the soak")
    add("--list", action="store_true", help="list the cases")
    add("--binary", type=Path, help="the tickwell to measure; without it, a release build")
    add("--loadgen", type=Path, help="loadgen's binary; without it, a release build")
    add("--released", type=Path, help="Tickwell 0.1.0, for the cases that are measured beside it")
    add("--targets", action="store_true", help="only the cases that have a target")
    add("--seconds", type=positive, default=2, help="length of one run's load (default: 2)")
    add("--rounds", type=positive, help="runs of each server; without it, the case's own number")
    add("--trial", action="store_true", help="print the figures, and leave docs/ as it is")
    return parser


def build(package: str, program: str) -> Path:
    command = ["cargo", "build", "--release", "--locked", "--target-dir=target", "-p", package]
    if subprocess.call(command, cwd=ROOT):
        sys.exit(f"cannot build {package}")
    return ROOT / "target/release" / program


def setting(binary: Path) -> str:
    """The date, the machine and the versions."""

    def version(program: str | Path) -> str:
        text = subprocess.check_output([program, "--version"], text=True)
        return str(re.findall(r"\d+\.\d+\.\d+", text)[0])

    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d}, {len(os.sched_getaffinity(0))} cores of "
        f"{models[0] if models else os.uname().machine}, Tickwell {version(binary)}, "
        f"nats-server {version(nats_server_program())}, Redis {version('redis-server')}"
    )


def measure(case: Case, plan: Plan) -> Result:
    result = Result(setting=setting(plan.binary), seconds=plan.seconds, runs={}, discarded=[])
    skipped: dict[str, str] = {}
    for number in range(plan.rounds or case.rounds):
        # Every other round goes backwards, so that no server always follows the same one.
        for name, run in list(case.runs.items())[:: -1 if number % 2 else 1]:
            began = time.monotonic()
            try:
                with ExitStack() as cleanup:
                    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=SCRATCH)))
                    lab = Lab(
                        plan.binary, plan.loadgen, plan.seconds, folder, cleanup, plan.released
                    )
                    figures = run(lab)
            except SkipError as reason:
                skipped[name] = str(reason)
                outcome = f"skipped, as {reason}"
            except (DiscardError, OSError, subprocess.TimeoutExpired) as error:
                result["discarded"].append(name)
                outcome = f"DISCARDED: {error}"
            else:
                result["runs"].setdefault(name, []).append(
                    {metric: round(value, 4) for metric, value in figures.items()}
                )
                outcome = " ".join(f"{key}={report.number(n)}" for key, n in figures.items())
            took = time.monotonic() - began
            print(f"{case.name}, {name} ({took:.0f} s): {outcome}", file=sys.stderr)
    if skipped:
        result["skipped"] = skipped
    return result


def publish(cases: list[Case], fresh: dict[str, Result]) -> None:
    """Writes the page from these results and the kept ones of the other cases."""
    kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    fresh = {name: each for name, each in fresh.items() if each["runs"] or each["discarded"]}
    results = (kept["cases"] if kept.get("version") == RESULTS_VERSION else {}) | fresh
    cases = [case for case in cases if case.name in results]
    stored = {case.name: results[case.name] for case in cases}
    RESULTS.write_text(json.dumps({"version": RESULTS_VERSION, "cases": stored}, indent=1) + "\n")
    CHART.write_text(report.chart(cases, results), "utf-8")
    chart = f"![Tickwell beside its peers]({CHART.name})\n\n"
    tables = report.headlines(cases, results) + chart + report.markdown(cases, results)
    PAGE.write_text(report.splice(PAGE.read_text("utf-8"), tables), "utf-8")


def choose(cases: list[Case], names: list[str]) -> list[Case]:
    for name in names:
        if not any(fnmatch(case.name, name) for case in cases):
            sys.exit(f"no case is named {name}; see --list")
    if not names:
        return [case for case in cases if case.by_default]
    return [case for case in cases if any(fnmatch(case.name, name) for name in names)]


def main() -> int:
    arguments, cases = parser().parse_args(), discover()
    if arguments.list:
        print("\n".join(f"{case.name:24}{case.rows[0].title}" for case in cases))
        return 0
    chosen = choose(cases, arguments.names)
    if arguments.targets:
        chosen = [case for case in chosen if any(row.has_target() for row in case.rows)]
    # As an exception, so that the servers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    SCRATCH.mkdir(parents=True, exist_ok=True)
    binary = arguments.binary or build("tickwell", "tickwell")
    loadgen = arguments.loadgen or build("tickwell-loadgen", "loadgen")
    released = arguments.released and arguments.released.resolve()
    plan = Plan(binary.resolve(), loadgen.resolve(), released, arguments.seconds, arguments.rounds)
    results: dict[str, Result] = {}
    for case in chosen:
        results[case.name] = measure(case, plan)
        if not arguments.trial:
            publish(cases, results)
    print(report.markdown(chosen, results))
    return int(any(result["discarded"] for result in results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except FileNotFoundError as missing:
        sys.exit(f"{missing.filename} is missing; docs/benchmarks.md lists what is needed")
    except KeyboardInterrupt:
        sys.exit(130)
