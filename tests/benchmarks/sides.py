"""Runs the sides of a comparison in turns, so that a noisy machine slows all of them alike.

A side is a program that gets its job as JSON. Each of its ranks reads numbers from the named pipe
`<job["requests"]>/<rank>` and does that many units of work, and rank 0 answers with a line of JSON: the
"seconds" that took, and a "check" value, such as the loss, on which all sides must agree.
"""

import json
import math
import os
import re
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

Job = dict[str, Any]
Reply = dict[str, float]
Series = dict[str, list[float]]

PEERS = Path(__file__).with_name("peers.py")
TIME_LIMIT = 300
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONDONTWRITEBYTECODE": "1",
}


# Python's sides keep freed memory, as lockstep's do by themselves.
PEER_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class BenchmarkError(Exception):
    pass


@dataclass(frozen=True)
class Place:
    """Where a rank runs: the words before its command, and its variables."""

    prefix: list[str]
    variables: dict[str, str]


@dataclass(frozen=True)
class Side:
    program: Path
    job: Job
    places: Sequence[Place] = ()  # With none, the ranks are on this host.
    is_timed: bool = False  # Else a peer has the default allocator, which takes the least memory.


class Running:
    def __init__(self, name: str, side: Side, stack: ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lockstep-bench-")))
        self.name = name
        self.errors = folder / "errors"
        self.requests: list[int] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        stack.callback(self.stop)

        ranks = side.job.get("ranks", 1)
        for rank in range(ranks):
            os.mkfifo(folder / str(rank))
            self.requests.append(os.open(folder / str(rank), os.O_RDWR))
        job = json.dumps({**side.job, "requests": str(folder)})
        self.started = time.perf_counter()
        if side.program != PEERS:
            # With no places, it starts its other ranks itself.
            for each in side.places or [Place([], {})]:
                self.start([*each.prefix, str(side.program), job], each.variables)
            return
        for rank in range(ranks):
            place = {"RANK": rank}
            if ranks > 1:
                local = rank % side.job["gpus"] if side.job["device"] == "cuda" else rank
                place |= {"LOCAL_RANK": local, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            variables = {key: str(value) for key, value in place.items()}
            self.start(
                [sys.executable, str(PEERS), job], variables | (PEER_ALLOCATOR if side.is_timed else {})
            )

    def start(self, command: list[str], place: dict[str, str]) -> None:
        with self.errors.open("ab") as errors:
            process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={**os.environ, **ENVIRONMENT, **place},
            )
        self.processes.append(process)

    def work(self, units: int) -> Reply:
        for requests in self.requests:
            os.write(requests, f"{units}\n".encode())
        output = self.processes[0].stdout
        deadline = time.monotonic() + TIME_LIMIT
        while output and time.monotonic() < deadline and all(each.poll() is None for each in self.processes):
            if select.select([output], [], [], 1)[0] and (line := output.readline()).startswith(b"{"):
                reply: Reply = json.loads(line)
                return reply
        raise BenchmarkError(f"{self.name} gave no answer. It said:\n{self.errors.read_text()[-4000:]}")

    def ranks(self) -> list[Path]:
        """Their folders in /proc, and that of any launcher."""
        ids = "|".join(str(process.pid) for process in self.processes)
        folders = []
        for path in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError):  # Another process may just have ended.
                if re.search(rf"^P?Pid:\s+({ids})$", path.read_text(), re.MULTILINE):
                    folders.append(path.parent)
        return folders

    def peak_memory(self) -> float:
        """In bytes, of the rank that has needed most."""
        statuses = [(folder / "status").read_text() for folder in self.ranks()]
        return 1024 * max(float(status.partition("VmHWM:")[2].split()[0]) for status in statuses)

    def page_faults(self) -> int:
        return sum(
            int((folder / "stat").read_text().rpartition(")")[2].split()[7]) for folder in self.ranks()
        )

    def stop(self) -> None:
        for requests in self.requests:
            os.close(requests)
        for process in self.processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            if process.returncode is None:
                process.kill()
                process.wait()


@contextmanager
def running(sides: Mapping[str, Side]) -> Iterator[list[Running]]:
    with ExitStack() as stack:
        yield [Running(name, side, stack) for name, side in sides.items()]


def require_agreement(replies: Mapping[str, Reply], tolerance: float) -> None:
    checks = {name: math.nan if reply["check"] is None else reply["check"] for name, reply in replies.items()}
    first = next(iter(checks.values()))
    if not all(math.isclose(check, first, rel_tol=tolerance) for check in checks.values()):
        raise BenchmarkError(f"the sides do not compute the same; their losses or counts are {checks}")


def take_turns(
    sides: Mapping[str, Side],
    units: int,
    rounds: int,
    warm_up: int,
    drift: float = 0,
    field: str = "seconds",
    at_start: float | None = None,
    faults: Series | None = None,
) -> Series:
    """Each side's seconds for a unit, or another field of its reply, round by round.

    The check values may move apart by `drift`, and in the warm-up by a thousandth of that, or by `at_start`.
    A warm-up of 0 units only waits for the start. `faults` gets each turn's page faults.
    """
    values: Series = {name: [] for name in sides}
    with running({name: replace(side, is_timed=True) for name, side in sides.items()}) as order:
        require_agreement({side.name: side.work(warm_up) for side in order}, at_start or drift / 1000)
        for _ in range(rounds):
            replies = {}
            for side in order:
                before = 0 if faults is None else side.page_faults()
                reply = replies[side.name] = side.work(units)
                values[side.name].append(reply[field] / units if field == "seconds" else reply[field])
                if faults is not None:
                    faults.setdefault(side.name, []).append(side.page_faults() - before)
            require_agreement(replies, drift)
            order.append(order.pop(0))
    return values


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @staticmethod
    def of(values: Iterable[float], scale: float = 1) -> "Spread":
        """The median and the quartiles."""
        scaled = [value * scale for value in values]
        low, median, high = statistics.quantiles(
            scaled * 2 if len(scaled) == 1 else scaled, method="inclusive"
        )
        return Spread(median, low, high)

    @staticmethod
    def of_ratios(above: list[float], below: list[float]) -> "Spread":
        """Round by round, so that a change in the machine's speed cancels."""
        return Spread.of(one / other for one, other in zip(above, below, strict=True))

    def __str__(self) -> str:
        return f"{self.median:9.4g}  ({self.low:.4g} to {self.high:.4g})"


def show(title: str, series: Mapping[str, list[float]], scale: float = 1) -> None:
    print(f"\n{title}")
    for name, values in series.items():
        print(f"  {name:42}{Spread.of(values, scale)}", flush=True)


def show_ratio(series: Series, above: str, below: str) -> Spread:
    ratio = Spread.of_ratios(series[above], series[below])
    print(f"  {above + ' / ' + below:42}{ratio}", flush=True)
    return ratio


def fastest(series: Series, names: list[str]) -> str:
    return min(names, key=lambda name: statistics.median(series[name]))
