"""Checks which headers may include which, and that the tests mirror them. See docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
INCLUDE = TOP / "include/lockstep"
LAYERS = [
    "core",
    "plan",
    "report",
    "model",
    "random",
    "comm",
    "data",
    "train",
    "checkpoint",
    "run",
    "python",
    "lockstep.hpp",
]
WITHOUT_TORCH = {"core", "plan", "report"}
WITHOUT_JSON = {"plan", "model", "random", "comm", "data", "train"}

# For each header, the paths that it includes. The library's own are relative to INCLUDE and start with "lockstep/".
Includes = dict[str, list[str]]


def includes_of(path: Path) -> list[str]:
    return re.findall(r'^#include [<"](.+?)[>"]', path.read_text(), re.MULTILINE)


def own(paths: list[str]) -> list[str]:
    return [path.removeprefix("lockstep/") for path in paths if path.startswith("lockstep/")]


def layer_of(header: str) -> str:
    return header.split("/")[0]


def layer_faults(includes: Includes) -> Iterator[str]:
    for header, paths in includes.items():
        if layer_of(header) not in LAYERS:
            yield f"{header} is in none of the layers"
            continue
        below = LAYERS[: LAYERS.index(layer_of(header)) + 1]
        for other in own(paths):
            if layer_of(other) not in below:
                yield f"{header} includes {other}, which is in a higher layer"
            if other.endswith("_inl.hpp") and other.replace("_inl", "") != header:
                yield f"{header} includes {other}, which only its own header and src/ may"
        if layer_of(header) in WITHOUT_TORCH and any(re.match("(torch|ATen|c10)/", path) for path in paths):
            yield f"{header} includes LibTorch"


def reach_faults(includes: Includes) -> Iterator[str]:
    @cache
    def reach(start: str) -> set[str]:
        found: set[str] = set()
        waiting = [start]
        while waiting:
            header = waiting.pop()
            # A file of definitions includes the header that has included it.
            new = set(own(includes.get(header, []))) - found - {header.replace("_inl", "")}
            found |= new
            waiting += new
        return found

    for header in includes:
        if header in reach(header) and not header.endswith("_inl.hpp"):
            yield f"{header} is included by what it includes"
        needed = (path for other in {header, *reach(header)} for path in includes.get(other, []))
        if layer_of(header) in WITHOUT_JSON and any(path.startswith("nlohmann/") for path in needed):
            yield f"{header} reaches nlohmann/json, which lockstep::torch does not have"


def compiled_faults(includes: Includes) -> Iterator[str]:
    compiled = [header for source in (TOP / "src").glob("*.cpp") for header in own(includes_of(source))]
    for header in includes:
        if header.endswith("_inl.hpp") and compiled.count(header) != 1:
            yield f"{header} must be included by exactly one file of src/"


def mirror_faults(includes: Includes) -> Iterator[str]:
    for test in sorted(TOP.glob("tests/*/*_test.cpp")):
        layer, name = test.parent.name, test.name.replace("_test.cpp", ".hpp")
        if layer in LAYERS and not {f"{layer}/{name}", f"{layer}/detail/{name}"} & includes.keys():
            yield f"{test.relative_to(TOP)} is named after no header; rename it, or move it to tests/scenarios/"


def main() -> None:
    includes = {str(path.relative_to(INCLUDE)): includes_of(path) for path in sorted(INCLUDE.rglob("*.hpp"))}
    checks = (layer_faults, reach_faults, compiled_faults, mirror_faults)
    sys.exit("\n".join(fault for check in checks for fault in check(includes)) or 0)


if __name__ == "__main__":
    main()
