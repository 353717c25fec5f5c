"""What each layer's headers add to the compilation of a user's file."""

import json
import os
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from sides import BenchmarkError

HEADERS = Path(__file__).resolve().parents[2] / "include" / "lockstep"
TORCH_FREE_LAYERS = ["core", "plan"]
LAYERS = [*TORCH_FREE_LAYERS, "random", "comm", "data", "train", "checkpoint", "report", "run"]
OPT_IN = {"hdf5_shards.hpp", "flags.hpp"}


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

    def seconds(self, text: str, *flags: str) -> float:
        """Processor time, which other processes disturb less than they do the clock."""
        with tempfile.NamedTemporaryFile("w", suffix=".cpp") as source:
            source.write(text)
            source.flush()
            command = ["timeout", "900", *self.command, *flags, source.name]
            with subprocess.Popen(command, cwd=self.directory) as process:
                _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            raise BenchmarkError(f"{shlex.join(command)} failed on:\n{text}")
        return usage.ru_utime + usage.ru_stime


def includes(layers: list[str]) -> str:
    headers = (header for layer in layers for header in sorted((HEADERS / layer).glob("*.hpp")))
    return "".join(f'#include "{header}"\n' for header in headers if header.name not in OPT_IN)


def compile_times(database: Path, folder: Path, rounds: int) -> dict[str, list[float]]:
    """Seconds by case. LibTorch's header is precompiled, or its noise would drown what a layer adds."""
    compiler = Compiler(database)
    base, torch = folder / "base.hpp", "#include <torch/torch.h>\n"
    parse = "-fsyntax-only"
    times = {"torch/torch.h alone": [compiler.seconds(torch, parse)]}
    for layer in TORCH_FREE_LAYERS:
        times[f"{layer}/ alone"] = [compiler.seconds(includes([layer]), parse) for _ in range(3 * rounds)]

    base.write_text(torch)
    compiler.seconds(torch, "-x", "c++-header", "-o", f"{base}.gch")
    texts = [includes(LAYERS[:count]) for count in range(len(LAYERS) + 1)]
    with ThreadPoolExecutor(2) as pool:
        for _ in range(rounds):
            totals = list(pool.map(lambda text: compiler.seconds(text, parse, "-include", str(base)), texts))
            for layer, (before, after) in zip(LAYERS, pairwise(totals), strict=True):
                times.setdefault(f"{layer}/ adds", []).append(after - before)
            times.setdefault("all layers add", []).append(totals[-1] - totals[0])
    return times
