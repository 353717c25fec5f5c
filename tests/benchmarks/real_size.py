"""Steps a second on the models of real_models.py, beside the fastest Python side. CPU only."""

import statistics
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import lockstep_export
import torch
from lockstep_export import tuning
from real_models import MODELS, make_model
from safetensors.torch import save_file
from sides import PEERS, Job, Side, Spread, fastest, require_agreement, running, show, show_ratio, take_turns
from torch.utils.flop_counter import FlopCounterMode

RANKS = 2
MICRO_BATCHES = 8
STEPS_AN_EPOCH = 32
SAME_LOSS = 1e-4
# Sides that draw other masks stay this near.
LOSS_DRIFT = 0.02


def product_rate() -> float:
    """Operations a second of one core in a large matrix product, by the faster of MKL and oneDNN."""
    size, threads = 2048, torch.get_num_threads()
    torch.set_num_threads(1)
    matrix = torch.randn(size, size)
    seconds = []
    for product in [
        torch.mm,
        lambda *operands: torch.ops.mkldnn._linear_pointwise(*operands, None, "none", [], ""),
    ] * 10:
        start = time.perf_counter()
        product(matrix, matrix)
        seconds.append(time.perf_counter() - start)
    torch.set_num_threads(threads)
    return 2 * size**3 / min(seconds)


class Comparison:
    def __init__(self, name: str, programs: Path, folder: Path, tiny: bool) -> None:
        self.name = name
        self.program = programs / "bench_exported"
        self.folder = folder
        self.tiny = tiny
        micro_batch = MODELS[name].MICRO_BATCH
        torch.manual_seed(0)
        samples = MODELS[name].samples(micro_batch * MICRO_BATCHES * STEPS_AN_EPOCH)
        self.example = tuple(each[:micro_batch] for each in samples)
        data = folder / f"{name}.safetensors"
        save_file({str(index): each for index, each in enumerate(samples)}, data)
        self.job: Job = {
            "model": name,
            "tiny": tiny,
            "data": str(data),
            "work": "ddp",
            "ranks": RANKS,
            "device": "cpu",
            "backend": "gloo",
            "micro_batch": micro_batch,
            "micro_batches": MICRO_BATCHES,
            "lr": 1e-5,
            "weight_decay": 0.1,
            "max_grad_norm": 1.0,
        }

    def exported(self, job: Job, onednn: bool = True) -> Side:
        """With no `onednn`, the matrix products are MKL's, as the exporter has them on Intel's processors."""
        package = self.folder / f"{self.name}-{job['dropout']}-{onednn}.pt2"
        if not package.exists():
            model = make_model(self.name, job["dropout"], self.tiny)
            with nullcontext() if onednn else mock.patch.object(tuning, "onednn_is_faster", lambda: False):
                lockstep_export.export(
                    model,
                    lambda model, *batch: (model(*batch), model.WEIGHT),
                    self.example,
                    package,
                    fixed=True,
                )
        return Side(self.program, job | {"package": str(package)})

    def sides(self, dropout: bool) -> dict[str, Side]:
        job = self.job | {"dropout": dropout and MODELS[self.name].HAS_DROPOUT}
        sides = {"compiled": self.exported(job)}
        if job["dropout"] and tuning.onednn_is_faster():
            sides["compiled, on MKL"] = self.exported(job, onednn=False)
        layouts = {"": False, ", channels last": True} if self.example[0].dim() == 4 else {"": False}
        for suffix, channels_last in layouts.items():
            peer = job | {"channels_last": channels_last}
            sides[f"ddp{suffix}"] = Side(PEERS, peer)
            sides[f"torch.compile{suffix}"] = Side(PEERS, peer | {"compile": {"cpp.threads": 1}})
        return sides

    def require_same_loss(self) -> None:
        with running(self.sides(dropout=False)) as sides:
            replies = {side.name: side.work(3) for side in sides}
        print(f"\n{self.name}, no dropout: the loss of step 3")
        for name, reply in replies.items():
            print(f"  {name:42}{reply['check']:.6f}", flush=True)
        require_agreement(replies, SAME_LOSS)

    def operations_a_step(self) -> int:
        """Of the matrix products and convolutions."""
        with FlopCounterMode(display=False) as counter:
            make_model(self.name, True, self.tiny)(*self.example).backward()
        return int(counter.get_total_flops()) * MICRO_BATCHES

    def measure(self, rounds: int) -> Spread:
        self.require_same_loss()
        faults: dict[str, list[float]] = {}
        times = take_turns(
            self.sides(dropout=True), 1, rounds, 3, LOSS_DRIFT, at_start=LOSS_DRIFT, faults=faults
        )
        show(f"{self.name}: ms a step", times, 1e3)
        show(f"{self.name}: page faults a step, on all ranks", faults)
        rate = product_rate()
        least = self.operations_a_step() / (RANKS * rate)
        shares = {name: [100 * least / statistics.median(each)] for name, each in times.items()}
        show(f"{self.name}: per cent of {rate / 1e9:.0f} GFLOP/s a core, the rate of a large product", shares)
        ours = [name for name in times if name.startswith("compiled")]
        peer = fastest(times, [name for name in times if name not in ours])
        return {name: show_ratio(times, peer, name) for name in ours}["compiled"]
