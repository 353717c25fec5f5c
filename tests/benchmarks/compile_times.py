"""Whole compile times of a user's file, beside a bare LibTorch loop."""

import json
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sides import BenchmarkError

TOP = Path(__file__).resolve().parents[2]
PLAIN = "bare LibTorch loop"
COMPILED = "minimal, lockstep::compiled"
HEADER_ONLY = "minimal, header-only"


class Compiler:
    """The build's own compiler, with the flags that decide what the headers mean."""

    def __init__(self, database: Path) -> None:
        entries = json.loads(database.read_text()) if database.exists() else []
        entry = next((each for each in entries if each["file"].endswith("benchmarks/train.cpp")), None)
        if entry is None:
            raise BenchmarkError(
                f"{database} has no command for train.cpp; set CMAKE_EXPORT_COMPILE_COMMANDS"
            )
        words = iter(entry.get("arguments") or shlex.split(entry["command"]))
        self.directory = entry["directory"]
        self.command = [next(words)]
        for word in words:
            if word in ("-isystem", "-I", "-D"):
                self.command += [word, next(words)]
            elif word.startswith(("-I", "-D", "-isystem", "-idirafter", "-std", "--sysroot", "-pthread")):
                self.command.append(word)

    def seconds(self, source: Path, compiled: bool) -> float:
        """Processor time, which other processes disturb less than they do the clock."""
        mode = "-DLOCKSTEP_COMPILED" if compiled else "-ULOCKSTEP_COMPILED"
        command = ["timeout", "900", *self.command, mode, "-O2", "-c", str(source), "-o", os.devnull]
        with subprocess.Popen(command, cwd=self.directory) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            raise BenchmarkError(f"{shlex.join(command)} failed")
        return usage.ru_utime + usage.ru_stime


def compile_times(database: Path, rounds: int) -> dict[str, list[float]]:
    """Seconds by case, with no precompiled header. Cases that are compared start together."""
    compiler = Compiler(database)
    minimal = TOP / "examples/minimal/minimal.cpp"
    cases = {
        PLAIN: (TOP / "tests/benchmarks/bare_loop.cpp", False),
        COMPILED: (minimal, True),
        HEADER_ONLY: (minimal, False),
        **{f"src/{source.name}": (source, True) for source in sorted((TOP / "src").glob("*.cpp"))},
    }
    times: dict[str, list[float]] = {}
    with ThreadPoolExecutor(2) as pool:
        for names in [*rounds * [[PLAIN, COMPILED]], list(cases)[2:]]:
            for name, seconds in zip(
                names, pool.map(lambda name: compiler.seconds(*cases[name]), names), strict=True
            ):
                times.setdefault(name, []).append(seconds)
    return times
