"""One run's servers, clients and scratch folder, all on loopback and all gone when it ends."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from .wire import HOST, PATIENCE, Nats, SkipError, Stream, require

ROOT = Path(__file__).resolve().parent.parent
RECORDED_FEED = ROOT.parent / "shared/data/kraken-coinbase.feed.jsonl.gz"
MIB = 1 << 20

T = TypeVar("T")
Report = dict[str, Any]
"""What loadgen prints."""


def wait_for(what: str, probe: Callable[[], T | None], patience: float = PATIENCE) -> T:
    """Asks `probe` until it gives something true."""
    deadline = time.monotonic() + patience
    while not (found := probe()):
        require(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(0.005)
    return found


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def recorded_feed() -> Path:
    if not RECORDED_FEED.exists():
        raise SkipError(f"../{RECORDED_FEED.relative_to(ROOT.parent)} is absent")
    return RECORDED_FEED


def nats_server_program() -> str:
    """Debian installs it where an ordinary user's PATH does not look."""
    return shutil.which("nats-server") or "/usr/sbin/nats-server"


@dataclass
class Process:
    """A child process. For a server, `port` is its client port and `ports` has Tickwell's three."""

    child: subprocess.Popen[bytes]
    log_file: Path
    port: int = 0
    ports: dict[str, int] = field(default_factory=dict)

    @property
    def pid(self) -> int:
        return self.child.pid

    @property
    def url(self) -> str:
        return f"nats://{HOST}:{self.port}"

    def log(self) -> str:
        """Standard output and standard error so far."""
        return self.log_file.read_text(errors="replace")

    def wait_for_log(self, pattern: str, patience: float = PATIENCE) -> re.Match[str]:
        def probe() -> re.Match[str] | None:
            ended = self.child.poll() is not None
            found = re.search(pattern, self.log())
            require(found or not ended, f"{self.child.args!r} ended: {self.log()[-500:]}")
            return found

        return wait_for(repr(pattern), probe, patience)

    def cpu_ns(self) -> int:
        """User and system time of all its threads. The id is that of clock_getcpuclockid(3)."""
        return time.clock_gettime_ns(~self.pid << 3 | 2)

    def rss_mib(self) -> float:
        return self._status_kib("VmRSS") / 1024

    def peak_mib(self) -> float:
        return self._status_kib("VmHWM") / 1024

    def forget_peak(self) -> None:
        """Makes `peak_mib` start again from what is resident now."""
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")

    def open_files(self) -> int:
        return sum(1 for _ in Path(f"/proc/{self.pid}/fd").iterdir())

    def http(self, path: str) -> bytes:
        """GET from Tickwell's HTTP listener."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{HOST}:{self.ports['http']}{path}", timeout=PATIENCE) as reply:
            return bytes(reply.read())

    def metric(self, name: str) -> float:
        """The sum of a metric's samples on Tickwell's /metrics."""
        samples = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.http("/metrics").decode(), re.M)
        require(samples, f"/metrics has no {name}")
        return sum(map(float, samples))

    def stop(self) -> None:
        """Sends SIGTERM, and waits for the end."""
        self.child.terminate()
        self.child.wait(PATIENCE)

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()

    def _status_kib(self, name: str) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{name}:")[2].split()[0])


@dataclass
class Lab:
    """What a run works with. `seconds` is how long it should keep up its load."""

    binary: Path
    loadgen_binary: Path
    seconds: int
    folder: Path
    cleanup: ExitStack
    released_binary: Path | None = None
    _files: int = 0

    def released(self) -> "Lab":
        """The same, but its `tickwell` is the released one."""
        if not self.released_binary:
            raise SkipError("`--released` was not given")
        folder = self.folder / "released"
        folder.mkdir()
        return replace(self, binary=self.released_binary, folder=folder)

    def write(self, suffix: str, text: str = "") -> Path:
        """A new file in the scratch folder."""
        self._files += 1
        path = self.folder / f"{self._files}{suffix}"
        path.write_text(text)
        return path

    def spawn(self, *command: object) -> Process:
        """Starts a program in the scratch folder. It is killed when the run ends."""
        log_file = self.write(".log")
        own = ("TICKWELL_", "WOMBAT_PATH")
        with log_file.open("wb") as log:
            child = subprocess.Popen(
                [str(word) for word in command],
                cwd=self.folder,
                env={name: text for name, text in os.environ.items() if not name.startswith(own)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        process = Process(child, log_file)
        self.cleanup.callback(process.kill)
        return process

    def output(self, *command: object) -> str:
        """Runs a program, which must succeed, to its end."""
        process = self.spawn(*command)
        require(process.child.wait(10 * PATIENCE) == 0, f"{command[0]}: {process.log()[-500:]}")
        return process.log()

    def tickwell(
        self, toml: str = "", *flags: object, data: str = "data", shell: str = ""
    ) -> Process:
        """A broker on free ports. Starting another with the same `data` folder is a restart.

        `shell` is a command that sets the scene and then runs the broker with `exec "$@"`.
        """
        config = self.write(".toml", toml)
        sets = [f"--set=listen.{name}={HOST}:0" for name in ("nats", "amqp", "http")]
        sets.append(f"--set=data_dir={self.folder / data}")
        through = ["sh", "-c", shell, "sh"] if shell else []
        server = self.spawn(*through, self.binary, "serve", "--config", config, *sets, *flags)
        ready = server.wait_for_log(r"tickwell ready(.*)\n", 10 * PATIENCE)[1]
        server.ports = {name: int(port) for name, port in re.findall(r"(\w+)=\S+:(\d+)", ready)}
        server.port = server.ports["nats"]
        return server

    def nats_server(self, config: str = "", *flags: object) -> Process:
        """For JetStream, pass the flags `-js -sd .`."""
        file = ["-c", self.write(".conf", config)] if config else []
        server = self.spawn(nats_server_program(), "-a", HOST, "-p", -1, *file, *flags)
        server.port = int(server.wait_for_log(r"client connections on \S+:(\d+)\n")[1])
        server.wait_for_log("Server is ready")
        return server

    def redis(self) -> Process:
        """A Redis server that keeps nothing on disk."""
        port = free_port()
        server = self.spawn("redis-server", "--bind", HOST, "--port", port, "--save", "")
        server.port = port
        server.wait_for_log("Ready to accept connections")
        return server

    def connect(self, server: Process, **options: Any) -> Nats:
        """A NATS connection, with the options of `Nats`."""
        client = Nats(server.port, **options)
        self.cleanup.callback(client.close)
        return client

    def stream(self, port: int) -> Stream:
        """A bare connection."""
        stream = Stream(port)
        self.cleanup.callback(stream.close)
        return stream

    def relay(self) -> Process:
        """What stands in for a server to show the least that one could cost."""
        relay = self.spawn(self.loadgen_binary, "relay")
        relay.port = int(relay.wait_for_log(r"port (\d+)\n")[1])
        return relay

    def start_loadgen(self, server: Process, **options: object) -> Process:
        """`stall_secs=5` is `loadgen run --stall-secs 5`, and `check_cache=True` a bare flag."""
        flags = {"port": server.port, "pid": server.pid, "secs": self.seconds, **options}
        words = [
            "--" + name.replace("_", "-") + ("" if value is True else f"={value}")
            for name, value in flags.items()
        ]
        return self.spawn(self.loadgen_binary, "run", *words)

    def loadgen(self, server: Process, **options: object) -> Report:
        """Runs loadgen to its end, and discards the run unless every delivery was right."""
        return checked(self.start_loadgen(server, **options))


def checked(loadgen: Process) -> Report:
    """The report of a loadgen that stops by itself."""
    require(loadgen.child.wait() == 0, loadgen.log())
    report: Report = json.loads(loadgen.log().splitlines()[-1])
    return report
