"""Writes a weak function that returns 0 for each symbol of CUDA, cuBLAS and NCCL that PyTorch or Triton may call.

usage: stubs.py OUTPUT DRIVER LIBRARIES...

DRIVER is the toolkit's stub of libcuda, whose names are taken whole. Of the LIBRARIES, those that they lack are.
"""

import re
import subprocess
import sys
from pathlib import Path

REPLACED = re.compile(r"(__cuda|cuda[A-Z]|cu[A-Z]|cublas|nccl)\w*")
# These need no GPU.
KEPT = re.compile(
    r"(cuda|nccl)GetError(String|Name)|(nccl|cublas(Lt)?)GetVersion.*|cublasGetStatus.*|cuFile.*"
)


def symbols(which, *libraries):
    listing = subprocess.check_output(["nm", "--dynamic", "--just-symbols", which, *libraries], text=True)
    return {line.partition("@")[0] for line in listing.split()}


if __name__ == "__main__":
    output, driver, *libraries = sys.argv[1:]
    names = symbols("--defined-only", driver) | symbols("--undefined-only", *libraries)
    wanted = sorted(name for name in names if REPLACED.fullmatch(name) and not KEPT.fullmatch(name))
    Path(output).write_text(
        "".join(f'extern "C" [[gnu::weak]] int {name}() {{ return 0; }}\n' for name in wanted)
    )
