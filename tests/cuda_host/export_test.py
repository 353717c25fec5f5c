"""Exports for CUDA on the null runtime, where no numbers can be compared. usage: export_test.py PACKAGE"""

import re
import sys
import unittest
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import lockstep_export
import torch
from lockstep_export import compiling, patches
from lockstep_export.checking import Checker
from torch import nn
from torch.nn import functional
from uncompiled import export_uncompiled, interpret, takes


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(64, 3 * 64)

    def forward(self, x, mask):
        noise = torch.randn_like(x) + torch.rand(x.shape, device=x.device)
        noise += torch.randint(3, x.shape, device=x.device) * torch.randperm(64, device=x.device)
        heads = self.projection(x + noise).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        seen = None if mask is None else mask[:, None, None, :] & mask[:, None, :, None]
        return functional.scaled_dot_product_attention(*heads, attn_mask=seen)


def masked_loss(model, x, mask):
    return model(x, mask).float().square().mean(), len(x)


def batch(length):
    return [torch.ones(3, length, 64).cuda(), torch.ones(3, length, dtype=torch.bool).cuda()]


def attention_in(graph):
    return {node.target.__name__ for node in graph.trace.graph.graph.nodes if "attention" in str(node.target)}


def export_compiled(length, by_example):
    """The training graph. Where Inductor cannot do without the example's sizes, it compiles `by_example`."""

    def plainly(trace, inputs):
        return torch._inductor.aot_compile(trace.graph, inputs)

    def compile_training(function, trace, threads):
        if function.role != "training":
            return interpret(function, trace, threads)
        with mock.patch.object(compiling, "aot_compile", plainly) if by_example else nullcontext():
            files, run = compiling.compile_trace(function, trace, threads)
        return SimpleNamespace(paths=files, run=run), run

    return export_uncompiled(Noisy().cuda(), masked_loss, batch(length), compile_training)["training"]


def draws_on_the_loaders_gpu(graph):
    (source,) = (Path(each).read_text() for each in graph.files.paths if str(each).endswith("wrapper.cpp"))
    (call,) = re.findall(r"aoti_torch_cuda_rand\(.*", source)
    return "this->device_idx_" in call


def takes_any_length(graph):
    batches = [batch(length) for length in (7, 8, 12, 16)]
    try:
        return all(takes(graph, each) and graph.files.run(graph.function.inputs(each)) for each in batches)
    except RuntimeError:  # The kernels' host code checks the mask's strides.
        return False


@mock.patch.object(lockstep_export, "probe", mock.Mock())
@mock.patch.object(Checker, "require_match", mock.Mock())
@mock.patch.object(Checker, "difference", mock.Mock(return_value=""))
class Export(unittest.TestCase):
    def test_attention_in_bf16_is_of_a_kind_that_obeys_full_determinism(self):
        for loss in (masked_loss, lambda model, x, _: masked_loss(model, x, None)):
            graphs = export_uncompiled(Noisy().cuda(), loss, batch(12), autocast=torch.bfloat16)
            forward, backward = sorted(attention_in(graphs["training"]))
            self.assertRegex(forward, "_scaled_dot_product_(flash|efficient)_attention.default")
            self.assertEqual(backward, forward.replace(".", "_backward."))
        self.assertFalse(torch.are_deterministic_algorithms_enabled())
        self.assertTrue(torch.backends.cuda.cudnn_sdp_enabled())

    def test_a_package_is_written_for_the_tests_in_cpp(self):
        lockstep_export.export(Noisy().cuda(), masked_loss, batch(12), PACKAGE, autocast=torch.bfloat16)
        self.assertTrue(PACKAGE.exists())

    def test_a_mask_may_have_any_length_and_noise_is_drawn_on_the_loaders_gpu(self):
        for graph in (export_compiled(12, by_example=False), export_compiled(16, by_example=True)):
            self.assertTrue(takes_any_length(graph))
            self.assertTrue(draws_on_the_loaders_gpu(graph))

    def test_both_need_their_patches(self):
        with mock.patch.multiple(patches, masks_of_any_length=nullcontext, device_of_the_loader=nullcontext):
            graphs = export_compiled(12, by_example=False), export_compiled(16, by_example=True)
        self.assertFalse(all(map(takes_any_length, graphs)))
        self.assertFalse(any(map(draws_on_the_loaders_gpu, graphs)))

    def test_the_check_tries_a_length_that_8_divides_and_one_that_it_does_not(self):
        sizes = export_uncompiled(Noisy().cuda(), masked_loss, batch(12))["training"].sizes
        self.assertLessEqual({8, 11}, {other[0].size(1) for _, _, other in sizes.other_batches()})


if __name__ == "__main__":
    PACKAGE = Path(sys.argv.pop(1))
    unittest.main(buffer=True)
