"""Measures lockstep beside Python DDP, Accelerate and bare LibTorch, on one compute thread for each rank.

Every figure is a median with its quartiles. A missed goal is reported, and is no failure; sides that
reach different losses are one. Python's sampler needs about 5 GB of memory.
"""

import argparse
import itertools
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import lockstep_export
import torch
from compile_times import COMPILED, PLAIN, compile_times
from gpt import Gpt, loss_and_tokens, random_walks
from network import Network
from real_size import Comparison
from safetensors.torch import load_file, save_file
from sides import (
    PEERS,
    TIME_LIMIT,
    BenchmarkError,
    Job,
    Series,
    Side,
    Spread,
    fastest,
    running,
    show,
    show_ratio,
    take_turns,
)

CORES = len(os.sched_getaffinity(0))
GOALS = {
    "small_vs_ddp": (">=", 1.6),
    "medium_vs_ddp": (">=", 1.3),
    "large_vs_ddp": (">=", 1.05),
    "compiled_small_vs_python": (">=", 3),
    "compiled_medium_vs_python": (">=", 1.8),
    "compiled_large_vs_python": (">=", 1.15),
    "gpt2_vs_python": (">=", 1.35),
    "resnet_vs_python": (">=", 1.15),
    "overhead_vs_bare": ("<=", 1.02),
    "exact_vs_fast": ("<=", 1.05),
    "loader_vs_torch": (">=", 10),
    "sampler_vs_torch": (">=", 50),
    "rss_vs_ddp": ("<=", 0.6),
    "compile_time": ("<=", 1.4),
    "sharded_bytes_a_parameter": ("<=", 11),
    "sharded_rss_vs_zero": ("<=", 0.75),
    "sharded_vs_whole": ("<=", 1),
    "checkpoint_peak": ("<=", 1.05),
    "recomputed_activations": ("<=", 0.35),
    "fingerprints_vs_none": ("<=", 1.05),
    "rescue_vs_none": ("<=", 1.01),
    "network_bytes_vs_ring": ("<=", 1.1),
}
# Rounding may move two right runs apart over hundreds of steps. The warm-up is allowed a thousandth of it.
LOSS_DRIFT = 0.02


@dataclass(frozen=True)
class Size:
    name: str
    width: int
    layers: int
    micro_batch: int
    context: int
    burst: int  # Steps in a turn.
    micro_batches: int = 8


SMALL = Size("small", width=32, layers=2, micro_batch=2, context=16, burst=20)
MEDIUM = Size("medium", width=64, layers=4, micro_batch=4, context=32, burst=5)
LARGE = Size("large", width=256, layers=4, micro_batch=4, context=64, burst=1)
HUGE = Size("50M", width=512, layers=16, micro_batch=1, context=8, burst=1, micro_batches=32)
TENFOLD = [
    replace(SMALL, name="10x parameters", width=112, burst=4),
    replace(SMALL, name="10x tensors", width=12, layers=23, burst=2),
    replace(SMALL, name="10x micro-batches", micro_batches=80, burst=2),
]


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.programs: Path = arguments.programs
        self.smoke: bool = arguments.smoke
        self.pairs: int = arguments.pairs or (1 if self.smoke else 20)
        self.few_pairs = min(self.pairs, max(3, self.pairs // 7))  # For what takes seconds each time.
        self.only: list[str] | None = arguments.only
        self.folder = folder
        self.results: dict[str, Spread] = {}
        gpus = torch.cuda.device_count() if arguments.device == "cuda" else 0
        if arguments.device == "cuda" and gpus == 0:
            raise BenchmarkError("the device is cuda, but there is no GPU")
        # NCCL takes one rank for each GPU, so two ranks share a single GPU over Gloo.
        self.hardware = {"device": arguments.device, "gpus": gpus, "backend": "nccl" if gpus > 1 else "gloo"}

    def wants(self, key: str) -> bool:
        return self.only is None or key in self.only

    def training_job(self, size: Size) -> tuple[str, Job]:
        """A description, and the job with the files that all sides start from."""
        torch.manual_seed(0)
        weights = Gpt(size.context, size.width, size.layers).state_dict()
        windows = random_walks(256 * size.micro_batches * size.micro_batch, size.context)
        files = {name: str(self.folder / f"{name}.safetensors") for name in ("weights", "data")}
        save_file(weights, files["weights"])
        save_file({"windows": windows}, files["data"])
        optimizer = {"lr": 1e-3, "weight_decay": 0.1, "max_grad_norm": 1.0}
        parameters = sum(tensor.numel() for tensor in weights.values())
        description = f"{size.name} GPT ({parameters:,} parameters in {len(weights)} tensors)"
        return description, {**asdict(size), **files, **optimizer, **self.hardware, "ranks": 2}

    def package(self, job: Job) -> str:
        path = self.folder / f"{job['name']}.pt2"
        if not path.exists():
            model = Gpt(job["context"], job["width"], job["layers"])
            model.load_state_dict(load_file(job["weights"]))
            example = (random_walks(job["micro_batch"], job["context"]),)
            lockstep_export.export(model.to(job["device"]), loss_and_tokens, example, path, fixed=True)
        return str(path)

    def trainers(self, job: Job, names: list[str]) -> dict[str, Side]:
        program = self.programs / "bench_train"
        sides = {
            "lockstep": Side(program, {**job, "work": "run"}),
            "exact": Side(program, {**job, "work": "run", "full_determinism": True}),
            "fingerprints": Side(
                program,
                {
                    **job,
                    "work": "run",
                    "full_determinism": True,
                    "fingerprints": str(self.folder / "digests"),
                },
            ),
            "one rank": Side(program, {**job, "work": "run", "ranks": 1}),
            "bare": Side(program, {**job, "work": "bare", "ranks": 1}),
            "ddp": Side(PEERS, {**job, "work": "ddp"}),
            "accelerate": Side(PEERS, {**job, "work": "accelerate"}),
            "torch.compile": Side(PEERS, {**job, "work": "ddp", "compile": {"cpp.threads": 1}}),
        }
        if "directory" in names:
            unused = {"checkpoints": tempfile.mkdtemp(dir=self.folder), "saves": False}
            sides["directory"] = Side(program, {**job, "work": "run", **unused})
        if "compiled" in names:
            sides["compiled"] = Side(program, {**job, "work": "run", "package": self.package(job)})
        return {name: sides[name] for name in names}

    def step_times(self, size: Size, names: list[str], pairs: int, starts: int = 1) -> Series:
        """A process keeps the luck of its memory layout, so a close comparison needs several `starts`."""
        description, job = self.training_job(size)
        burst = 1 if self.smoke else size.burst * (1 if self.hardware["device"] == "cpu" else 4)
        times: Series = {name: [] for name in names}
        for _ in range(starts):
            for name, values in take_turns(self.trainers(job, names), burst, pairs, 4, LOSS_DRIFT).items():
                times[name] += values
        show(f"{description}: ms a step", times, 1e3)
        return times

    def training(self) -> None:
        exact = []
        for size in (SMALL, MEDIUM, LARGE):
            eager_key, compiled_key = f"{size.name}_vs_ddp", f"compiled_{size.name}_vs_python"
            peers = ["ddp", "accelerate"] if self.wants(eager_key) or self.wants(compiled_key) else []
            compiled = ["compiled", "torch.compile"] if self.wants(compiled_key) else []
            others = [*peers, *compiled, *(["exact"] if self.wants("exact_vs_fast") else [])]
            if not others:
                continue
            times = self.step_times(size, ["lockstep", *others], self.pairs, self.few_pairs)
            if peers:
                self.results[eager_key] = show_ratio(times, fastest(times, peers), "lockstep")
            if compiled:
                show_ratio(times, "torch.compile", "lockstep")
                self.results[compiled_key] = show_ratio(
                    times, fastest(times, [*peers, "torch.compile"]), "compiled"
                )
            if "exact" in times:
                exact.append(show_ratio(times, "exact", "lockstep"))
        if exact:
            self.results["exact_vs_fast"] = max(exact, key=lambda ratio: ratio.median)

    def real_size(self) -> None:
        for name in ("gpt2", "resnet"):
            if self.wants(key := f"{name}_vs_python"):
                comparison = Comparison(name, self.programs, self.folder, self.smoke)
                self.results[key] = comparison.measure((self.pairs + 1) // 2)

    def overhead(self) -> None:
        times = self.step_times(replace(SMALL, burst=5), ["one rank", "bare"], 2 * self.pairs, self.few_pairs)
        self.results["overhead_vs_bare"] = show_ratio(times, "one rank", "bare")

    def fingerprints(self) -> None:
        times = self.step_times(MEDIUM, ["fingerprints", "exact"], 2 * self.pairs)
        self.results["fingerprints_vs_none"] = show_ratio(times, "fingerprints", "exact")

    def rescue(self) -> None:
        times = self.step_times(
            replace(SMALL, burst=5), ["directory", "lockstep"], 5 * self.pairs, 2 * self.few_pairs
        )
        self.results["rescue_vs_none"] = show_ratio(times, "directory", "lockstep")

    def start_and_memory(self) -> None:
        description, job = self.training_job(SMALL)
        seconds: Series = {}
        memory: Series = {}
        for _ in range(self.few_pairs):
            for name, side in self.trainers(job, ["lockstep", "ddp", "accelerate"]).items():
                with running({name: side}) as (alone,):
                    alone.work(1)
                    seconds.setdefault(name, []).append(time.perf_counter() - alone.started)
                    alone.work(1 if self.smoke else 30)
                    memory.setdefault(name, []).append(alone.peak_memory())
        show(f"{description}: seconds from the launch to the end of the first step", seconds)
        show(f"{description}: peak resident MiB of a rank", memory, 2**-20)
        self.results["rss_vs_ddp"] = show_ratio(memory, "lockstep", "ddp")

    def peak(self, size: Size, side: str = "exact", steps: int = 2, **options: object) -> float:
        """Of a rank, in bytes. No file of weights is read, since that would leave its mark on the heap."""
        job = self.training_job(replace(size, width=32) if self.smoke else size)[1] | options
        del job["weights"]
        with running(self.trainers(job, [side])) as (alone,):
            alone.work(steps)
            return alone.peak_memory()

    def sharded_memory(self) -> None:
        lean: Job = {"ranks": 4, "max_ranks": 4, "shard_optimizer": True}
        saving = {**lean, "checkpoints": str(self.folder / "huge")}
        peaks = {
            "without full_determinism": self.peak(HUGE, "lockstep", ranks=4),
            "exact": self.peak(HUGE, ranks=4),
            "exact, max_ranks": self.peak(HUGE, ranks=4, max_ranks=4),
            "sharded": self.peak(HUGE, **lean),
            "sharded, half the layers": self.peak(replace(HUGE, layers=HUGE.layers // 2), **lean),
            "sharded, with a save": self.peak(HUGE, **saving),
            "sharded, resumed": self.peak(HUGE, **saving),
            "ZeroRedundancyOptimizer": self.peak(HUGE, "ddp", **lean),
        }
        show(
            "50M GPT on 4 ranks: peak resident MiB of a rank",
            {name: [each] for name, each in peaks.items()},
            2**-20,
        )
        parameters = (
            HUGE.layers // 2 * sum(each.numel() for each in Gpt(1, HUGE.width, 1).blocks.parameters())
        )
        ours = peaks["sharded"]
        self.results["sharded_bytes_a_parameter"] = Spread.of(
            [(ours - peaks["sharded, half the layers"]) / parameters]
        )
        self.results["sharded_rss_vs_zero"] = Spread.of([ours / peaks["ZeroRedundancyOptimizer"]])
        self.results["checkpoint_peak"] = Spread.of(
            [max(peaks["sharded, with a save"], peaks["sharded, resumed"]) / ours]
        )

    def sharded_time(self) -> None:
        description, job = self.training_job(
            replace(HUGE, micro_batches=2, width=32 if self.smoke else HUGE.width)
        )
        sides = {
            "sharded": self.trainers(job | {"shard_optimizer": True}, ["exact"])["exact"],
            **self.trainers(job, ["lockstep", "exact"]),
        }
        times = take_turns(sides, 1, self.pairs, 2, LOSS_DRIFT)
        show(f"{description}, one short sample for each rank: ms a step", times, 1000)
        self.results["sharded_vs_whole"] = show_ratio(times, "sharded", "exact")

    def network(self) -> None:
        description, job = self.training_job(replace(LARGE, context=8, micro_batches=16))
        gradient_bytes = sum(each.nbytes for each in load_file(job["weights"]).values())
        ways = {"plain": ("lockstep", False), "exact": ("exact", False), "exact, sharded": ("exact", True)}
        ratios: Series = {}
        for hosts, (way, (name, shards)) in itertools.product((2, 4), ways.items()):
            ranks, steps = 2 * hosts, 1 if self.smoke else 4
            side = self.trainers(job | {"ranks": ranks, "shard_optimizer": shards}, [name])[name]
            with ExitStack() as stack:
                network = Network(hosts, stack)
                (job_on_hosts,) = stack.enter_context(running({way: replace(side, places=network.places(2))}))
                job_on_hosts.work(2)
                before = network.bytes_sent()
                job_on_hosts.work(steps)
                most = max(map(operator.sub, network.bytes_sent(), before)) / steps
            ratios[f"{hosts} hosts, {way}"] = [most / (2 * gradient_bytes * (ranks - 1) / ranks)]
        show(f"{description}, 2 ranks on each host: bytes that the busiest host sends, over a ring's", ratios)
        worst = max(ratio for name, (ratio,) in ratios.items() if "exact" in name)
        self.results["network_bytes_vs_ring"] = Spread.of([worst])

    def activations(self) -> None:
        size = Size("12-layer", width=256, layers=12, micro_batch=8, context=256, burst=1, micro_batches=1)
        rest = self.peak(replace(size, micro_batch=1, context=2), ranks=1)
        peaks = {
            name: [self.peak(size, ranks=1, recompute=name == "recomputed") - rest]
            for name in ("kept", "recomputed")
        }
        show("12-layer GPT, 8 samples of 256 tokens: MiB of activations", peaks, 2**-20)
        self.results["recomputed_activations"] = show_ratio(peaks, "recomputed", "kept")

    def loader(self) -> None:
        job: Job = {"work": "loader", "samples": 1000 if self.smoke else 30_000, "batch": 128}
        counts = [count for count in (0, 1, 2, 4, 8) if count <= CORES]
        program = self.programs / "bench_data"
        ours = {f"lockstep, {count} workers": Side(program, {**job, "workers": count}) for count in counts}
        peers = {f"torch, {count} workers": Side(PEERS, {**job, "workers": count}) for count in counts}
        times = take_turns({**ours, **peers}, 1, self.pairs, 1)
        rates = {name: [job["samples"] / seconds for seconds in values] for name, values in times.items()}
        show(
            "28x28 float images in batches of 128, beside DataLoader: thousand samples a second", rates, 1e-3
        )
        self.results["loader_vs_torch"] = show_ratio(
            times, fastest(times, list(peers)), fastest(times, list(ours))
        )

    def sampler(self) -> None:
        job = {"work": "sampler", "samples": 10**5 if self.smoke else 10**8, "replicas": 8}
        sides = {"lockstep": Side(self.programs / "bench_sampler", job), "torch": Side(PEERS, job)}
        times = take_turns(sides, 1, self.few_pairs, 0)
        show(f"One of 8 ranks draws its epoch of {job['samples']:,} samples: seconds", times)
        self.results["sampler_vs_torch"] = show_ratio(times, "torch", "lockstep")

    def resume(self) -> None:
        samples = 10**5 if self.smoke else 10**7
        job = {"work": "resume", "samples": samples, "batch": 100, "skip": samples // 100 * 9 // 10}
        sides = {"lockstep": Side(self.programs / "bench_data", job), "accelerate": Side(PEERS, job)}
        times = take_turns(sides, 1, self.few_pairs, 0)
        show(f"The first batch after a resume 90% into {samples:,} shuffled samples: ms", times, 1e3)
        show_ratio(times, "accelerate", "lockstep")

    def checkpoint_pause(self) -> None:
        description, job = self.training_job(LARGE)
        job = {**job, "work": "run"}
        sides = {
            name: Side(
                self.programs / "bench_train",
                {**job, "checkpoints": str(self.folder / name), "background": name == "background"},
            )
            for name in ("foreground", "background")
        }
        pauses = take_turns(sides, 2, 2 * self.few_pairs, 2, LOSS_DRIFT, field="pause")
        show(f"{description}: ms that a checkpoint holds up the loop", pauses, 1e3)

    def scaling(self) -> None:
        names = ["bare", "one rank", "lockstep", "exact"]
        medians = {}
        for size in (replace(SMALL, burst=10), *TENFOLD):
            times = self.step_times(size, names, 3 * self.few_pairs)
            show_ratio(times, "one rank", "bare")
            medians[size.name] = {name: statistics.median(times[name]) for name in names}
        print(f"\nStep time over the small GPT's\n  {'':20}" + "".join(f"{name:>10}" for name in names))
        for size in TENFOLD:
            growth = (medians[size.name][name] / medians[SMALL.name][name] for name in names)
            print(f"  {size.name:20}" + "".join(f"{factor:10.2f}" for factor in growth))

    def fast_paths(self) -> None:
        print("\nSpeed of each hand-written fast path", flush=True)
        subprocess.run([self.programs / "bench_fast_paths"], check=True, timeout=TIME_LIMIT)

    def compile_time(self) -> None:
        times = compile_times(self.programs.parent / "compile_commands.json", self.few_pairs)
        show("Processor seconds to compile a file at -O2", times)
        self.results["compile_time"] = show_ratio(times, COMPILED, PLAIN)

    def report(self) -> None:
        print()
        for key, (relation, goal) in GOALS.items():
            if ratio := self.results.get(key):
                met = ratio.median >= goal if relation == ">=" else ratio.median <= goal
                print(f"{key:27}{ratio!s:34} goal {relation} {goal:<5} {'met' if met else 'MISSED'}")


MEASURES: dict[Callable[[Benchmark], None], list[str]] = {
    Benchmark.training: [key for key in GOALS if key.startswith("compiled_")]
    + ["exact_vs_fast", "small_vs_ddp", "medium_vs_ddp", "large_vs_ddp"],
    Benchmark.real_size: ["gpt2_vs_python", "resnet_vs_python"],
    Benchmark.overhead: ["overhead_vs_bare"],
    Benchmark.start_and_memory: ["rss_vs_ddp", "first_step"],
    Benchmark.sharded_memory: ["sharded_bytes_a_parameter", "sharded_rss_vs_zero", "checkpoint_peak"],
    Benchmark.fingerprints: ["fingerprints_vs_none"],
    Benchmark.sharded_time: ["sharded_vs_whole"],
    Benchmark.rescue: ["rescue_vs_none"],
    Benchmark.network: ["network_bytes_vs_ring"],
    Benchmark.activations: ["recomputed_activations"],
    Benchmark.loader: ["loader_vs_torch"],
    Benchmark.sampler: ["sampler_vs_torch"],
    Benchmark.resume: ["resume"],
    Benchmark.checkpoint_pause: ["checkpoint_pause"],
    Benchmark.scaling: ["scaling"],
    Benchmark.fast_paths: ["fast_paths"],
    Benchmark.compile_time: ["compile_time"],
}


def parse_arguments() -> argparse.Namespace:
    keys = [key for keys in MEASURES.values() for key in keys]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder with the bench_* programs")
    parser.add_argument("--json", type=Path, help="write one object with the median ratio for each goal")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where the models train")
    parser.add_argument("--pairs", type=int, help="turns of each side (20); the slow measures take fewer")
    parser.add_argument("--only", nargs="+", choices=keys, metavar="KEY", help=f"some of: {', '.join(keys)}")
    parser.add_argument("--smoke", action="store_true", help="tiny amounts of work, to see that it runs")
    arguments = parser.parse_args()
    if arguments.pairs is not None and arguments.pairs < 1:
        parser.error(f"--pairs is {arguments.pairs}; give 1 or more")
    arguments.programs = arguments.programs.resolve()
    if not arguments.programs.is_dir():
        parser.error(f"--programs is {arguments.programs}, which is no folder; build first")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    print(f"Device {arguments.device}, {CORES} cores, Python's torch {torch.__version__}.")
    if arguments.smoke:
        print("This is a smoke test: its figures mean nothing.")
    print("'compiled' is lockstep with the model from lockstep_export.")
    print("Two ranks, but for 'one rank' and 'bare'. 'exact' is lockstep with full_determinism.")
    # Beside the build, as the system's temporary folder may be in memory, where checkpoints cost nothing.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.programs) as folder:
        benchmark = Benchmark(arguments, Path(folder))
        for measure, keys in MEASURES.items():
            if any(benchmark.wants(key) for key in keys):
                measure(benchmark)
    benchmark.report()
    if arguments.json:
        medians = {key: benchmark.results[key].median for key in GOALS if key in benchmark.results}
        arguments.json.write_text(json.dumps(medians, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, FileNotFoundError) as error:
        sys.exit(f"bench: {error}")
