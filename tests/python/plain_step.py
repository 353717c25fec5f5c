"""One step as lockstep defines it, in plain PyTorch."""

import torch


def buffers_of(model):
    return {name: each.clone() for name, each in model.named_buffers()}


def set_buffers(model, values):
    for name, value in values.items():
        owner, _, last = name.rpartition(".")
        setattr(model.get_submodule(owner), last, value.clone())


def step_loss(model, loss, micro_batches, step):
    """The micro-batches' weighted mean. The buffers take that of their changes."""
    before = buffers_of(model)
    sums, weights, buffers = [], [], []
    for index, micro_batch in enumerate(micro_batches):
        set_buffers(model, before)
        torch.manual_seed(100 * step + index)
        mean, weight, *_ = loss(model, *(each.clone() for each in micro_batch))
        sums.append(mean * weight)
        weights.append(weight)
        buffers.append(buffers_of(model))
    means = {
        name: sum(each[name] * weight for each, weight in zip(buffers, weights, strict=True)) / sum(weights)
        for name, value in buffers[0].items()
        if value.is_floating_point() and not all(each[name].equal(value) for each in buffers)
    }
    set_buffers(model, buffers[0] | means)
    return sum(sums) / sum(weights)
