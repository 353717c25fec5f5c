"""Exports each architecture, and checks it on other numbers of rows and other lengths than its example's.

With --program, train_exported trains the file, on 1 and on 2 ranks, and plain PyTorch does the same.
Without, the graphs are only traced.
"""

import argparse
import contextlib
import io
import json
import multiprocessing.connection
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import lockstep_export
import torch
from architectures import CASES, import_torchvision
from plain_step import step_loss
from safetensors.torch import save_file
from uncompiled import export_uncompiled, require_right

# Rows and length. Three steps take two each, and an evaluation takes all.
SIZES = [(1, 12), (2, 9), (5, 21), (1, 17), (40, 8), (3, 32)]
RECURRENT = {"lstm", "gru", "mamba"}
REFUSED = {
    "wav2vec2": r"NumPy's random at \S+modeling_wav2vec2.py:\d+.*configuration",
    "detr": r"loss_for_object_detection.py:\d+.*beforehand",
    "lstm_packed": r"architectures.py:\d+.*packed.*mask",
}
RATE, TOLERANCE, MOST_SECONDS = 0.05, 1e-4, 1200


def python_losses(case, batches):
    optimizer = torch.optim.SGD(case.model.train().parameters(), RATE)
    losses = []
    for step in range(1, len(batches) // 2 + 1):
        total = step_loss(case.model, case.loss, batches[2 * step - 2 : 2 * step], step)
        total.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())
    return [*losses, step_loss(case.model.eval(), case.loss, batches, 0).item()]


def check_training(case, example, batches, program):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lockstep_export.export(case.model, case.loss, example, folder / "model.pt2", fixed=case.fixed)
        for index, batch in enumerate(batches):
            save_file(
                {str(at): each.contiguous() for at, each in enumerate(batch)}, folder / f"{index}.safetensors"
            )
        results = []
        for ranks in ("1", "2"):
            subprocess.run([program, folder, ranks], check=True, timeout=120)
            results.append(json.loads((folder / "result.json").read_text()))
    assert results[0] == results[1], f"1 and 2 ranks differ: {results}"
    ours, theirs = results[0]["losses"], python_losses(case, batches)
    errors = [abs(one - other) for one, other in zip(ours, theirs, strict=True)]
    assert all(each < TOLERANCE for each in errors), f"C++ has {ours}, and Python {theirs}"
    return f"within {max(errors):.0e} of Python; "


def check(name, program):
    torch.manual_seed(0)
    case = CASES[name]()
    example = case.batch(3, 12)
    batches = [list(case.batch(rows, 12 if name in RECURRENT else length)) for rows, length in SIZES]
    printed, verdict = io.StringIO(), ""
    try:
        with contextlib.redirect_stdout(printed):
            if program:
                verdict = check_training(case, example, batches, program)
            else:
                for graph in export_uncompiled(case.model, case.loss, example, fixed=case.fixed).values():
                    for batch in batches:
                        require_right(graph, batch)
    except lockstep_export.ExportError as error:
        if name not in REFUSED or not re.search(REFUSED[name], str(error)):
            raise
        return f"refused: {error}"
    finally:
        rules = " / ".join(line.partition(" takes ")[2] for line in printed.getvalue().splitlines())
    assert name not in REFUSED, "it was expected to be refused"
    return verdict + rules


def report(name, program):
    start = time.monotonic()
    try:
        print(f"{name:14} {check(name, program)} ({time.monotonic() - start:.0f} s)", flush=True)
    except Exception:
        print(f"{name:14} FAILED", flush=True)
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--program", type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"no such model: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    import_torchvision()
    import transformers.modeling_utils

    transformers.logging.set_verbosity_error()

    # A process for each, so that a crash is one model's failure. Forks share the slow imports.
    waiting, running, failed = list(arguments.names or CASES), {}, []
    while waiting or running:
        if waiting and len(running) < arguments.jobs:
            name = waiting.pop(0)
            process = multiprocessing.get_context("fork").Process(
                target=report, args=(name, arguments.program)
            )
            process.start()
            running[process.sentinel] = name, process
            continue
        ended = multiprocessing.connection.wait(running, MOST_SECONDS)
        for sentinel in ended or list(running):
            name, process = running.pop(sentinel)
            process.join(10)
            process.kill()
            failed += [name] if process.exitcode != 0 else []
    sys.exit(f"failed: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
