"""One rank of a Python side, at its best settings. bench.py starts it; sides.py has the protocol."""

import ctypes
import ctypes.util
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from gpt import Gpt
from real_models import make_model
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

Job = dict[str, Any]
# Yields once when it is ready, then after each unit of work, with a function that gives the check value.
Work = Iterator[Callable[[], float]]

RANK = int(os.environ["RANK"])
DDP_OPTIONS: dict[str, Any] = {"gradient_as_bucket_view": True, "broadcast_buffers": False}


def model_of(job: Job) -> torch.nn.Module:
    if "model" in job:
        return make_model(job["model"], job["dropout"], job["tiny"])
    model = Gpt(job["context"], job["width"], job["layers"])
    if "weights" in job:
        model.load_state_dict(load_file(job["weights"]))
    return model


class Training:
    """The data is cut up and on the device beforehand, so that no loader slows a peer down."""

    def __init__(self, job: Job) -> None:
        ranks, total = job["ranks"], job["micro_batches"]
        device = torch.device("cpu")
        if job["device"] == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        store = f"file://{job['requests']}/store"
        dist.init_process_group(job["backend"], init_method=store, rank=RANK, world_size=ranks)

        data = load_file(job["data"])
        tensors = [data[name].to(device) for name in sorted(data)]
        self.model = model_of(job)
        self.parameters = list(self.model.to(device).parameters())
        groups = [
            {"params": [each for each in self.parameters if each.dim() >= 2]},
            {"params": [each for each in self.parameters if each.dim() < 2], "weight_decay": 0},
        ]
        options = {"lr": job["lr"], "weight_decay": job["weight_decay"], "fused": True}
        if job.get("shard_optimizer"):
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self.optimizer: Any = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, **options)
        else:
            self.optimizer = torch.optim.AdamW(groups, **options)

        if job.get("channels_last"):
            self.model.to(memory_format=torch.channels_last)
            tensors[0] = tensors[0].contiguous(memory_format=torch.channels_last)
        batches = list(zip(*(each.split(job["micro_batch"]) for each in tensors), strict=True))
        own = total // ranks
        self.steps = cycle([batches[first : first + own] for first in range(RANK * own, len(batches), total)])
        self.losses = [torch.zeros(())] * own

    def mean_loss(self) -> float:
        loss = torch.stack(self.losses).mean()
        dist.all_reduce(loss)
        return float(loss / dist.get_world_size())


def compile_model(model: torch.nn.Module, job: Job) -> None:
    """One graph of fixed shapes, called from C++ code, with the vector kernels that lockstep_export gets."""
    if sleef := ctypes.util.find_library("sleef"):
        ctypes.CDLL(sleef, ctypes.RTLD_GLOBAL)
    torch._dynamo.config.optimize_ddp = False
    options: dict[str, Any] = {
        "cpp.vec_isa_ok": True,
        "cpp_wrapper": job["device"] == "cpu",
        **job["compile"],
    }
    model.compile(fullgraph=True, dynamic=False, options=options)


def ddp(job: Job) -> Work:
    training = Training(job)
    if job.get("compile"):
        compile_model(training.model, job)
    model = DistributedDataParallel(training.model, **DDP_OPTIONS)
    yield training.mean_loss
    for step in training.steps:
        for index, batch in enumerate(step):
            with model.no_sync() if index + 1 < len(step) else nullcontext():
                loss = model(*batch)
                (loss / len(step)).backward()
            training.losses[index] = loss.detach()
        torch.nn.utils.clip_grad_norm_(training.parameters, job["max_grad_norm"], foreach=True)
        training.optimizer.step()
        training.optimizer.zero_grad()
        yield training.mean_loss


def accelerate(job: Job) -> Work:
    # Imported here, so that it adds nothing to the start and the memory of plain DDP.
    from accelerate import Accelerator, DistributedDataParallelKwargs

    training = Training(job)
    accelerator = Accelerator(
        cpu=job["device"] == "cpu",
        gradient_accumulation_steps=len(training.losses),
        kwargs_handlers=[DistributedDataParallelKwargs(**DDP_OPTIONS)],
    )
    model, optimizer = accelerator.prepare(training.model, training.optimizer)
    yield training.mean_loss
    for step in training.steps:
        for index, batch in enumerate(step):
            with accelerator.accumulate(model):
                loss = model(*batch)
                accelerator.backward(loss)
            training.losses[index] = loss.detach()
        accelerator.clip_grad_norm_(training.parameters, job["max_grad_norm"])
        optimizer.step()
        optimizer.zero_grad()
        yield training.mean_loss


def loader(job: Job) -> Work:
    dataset = TensorDataset(torch.rand(job["samples"], 1, 28, 28), torch.arange(job["samples"]))
    workers = job["workers"]
    batches = DataLoader(
        dataset, job["batch"], shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    total = 0
    while True:
        yield total.__float__
        total = sum(int(labels.sum()) for _, labels in batches)


def sampler(job: Job) -> Work:
    dataset: Any = range(job["samples"])
    indices: DistributedSampler[int] = DistributedSampler(dataset, num_replicas=job["replicas"], rank=0)
    drawn = 0
    while True:
        yield drawn.__float__
        drawn = len(list(indices))


def resume(job: Job) -> Work:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    dataset = TensorDataset(torch.arange(job["samples"]))
    size = 0
    while True:
        yield size.__float__
        batches = accelerator.prepare(DataLoader(dataset, job["batch"], shuffle=True))
        (first,) = next(iter(accelerator.skip_first_batches(batches, job["skip"])))
        size = len(first)


def main() -> None:
    job = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    work = {each.__name__: each for each in (ddp, accelerate, loader, sampler, resume)}[job["work"]](job)
    check = next(work)
    with Path(job["requests"], str(RANK)).open() as requests:
        for request in requests:
            start = time.perf_counter()
            for _ in range(int(request)):
                check = next(work)
            if job.get("device") == "cuda":
                torch.cuda.synchronize()
            reply = {"seconds": time.perf_counter() - start, "check": check()}
            if RANK == 0:
                print(json.dumps(reply), flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
