"""What each layer's headers add to the compilation of a user's file."""

import json
import resource
import shlex
import subprocess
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

    def seconds(self, source: Path, text: str, *flags: str) -> float:
        """Processor time, which other processes disturb less than they do the clock."""
        source.write_text(text)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([*self.command, *flags, str(source)], cwd=self.directory, check=True, timeout=900)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def includes(layers: list[str]) -> str:
    headers = (header for layer in layers for header in sorted((HEADERS / layer).glob("*.hpp")))
    return "".join(f'#include "{header}"\n' for header in headers if header.name not in OPT_IN)


def compile_times(database: Path, folder: Path, rounds: int) -> dict[str, list[float]]:
    """Seconds by case. LibTorch's header is precompiled, or its noise would drown what a layer adds."""
    compiler = Compiler(database)
    source, base = folder / "user.cpp", folder / "base.hpp"
    torch = "#include <torch/torch.h>\n"
    times = {"torch/torch.h alone": [compiler.seconds(source, torch, "-fsyntax-only")]}
    compiler.seconds(base, torch, "-x", "c++-header", "-o", f"{base}.gch")
    for _ in range(rounds):
        for layer in 3 * TORCH_FREE_LAYERS:
            alone = compiler.seconds(source, includes([layer]), "-fsyntax-only")
            times.setdefault(f"{layer}/ alone", []).append(alone)
        on_torch = ("-fsyntax-only", "-include", str(base))
        nothing = before = compiler.seconds(source, "", *on_torch)
        for count, layer in enumerate(LAYERS, 1):
            after = compiler.seconds(source, includes(LAYERS[:count]), *on_torch)
            times.setdefault(f"{layer}/ adds", []).append(after - before)
            before = after
        times.setdefault("all layers add", []).append(before - nothing)
    return times
