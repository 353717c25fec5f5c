"""Each patch of PyTorch's private names is tried with and without, so its test fails once PyTorch moves."""

import unittest
import warnings
from contextlib import nullcontext
from unittest import mock

import torch
from lockstep_export import ExportError, compiling, patches
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan
from uncompiled import export_uncompiled, interpret, takes


def mean_square(model, x):
    return model(x).square().mean(), len(x)


def compile_training(function, trace, threads):
    return (compiling.compile_trace if function.role == "training" else interpret)(function, trace, threads)


class Patches(unittest.TestCase):
    def check(self, patch, model, example, loss=mean_square, rows=(1, 64), compile=interpret):
        def takes_all():
            try:
                graph = export_uncompiled(model, loss, (example,), compile, fixed=range(1, example.dim()))
            except ExportError:
                return False
            return all(
                takes(graph["training"], [example[:1].expand(each, *example.shape[1:])]) for each in rows
            )

        self.assertTrue(takes_all())
        with mock.patch.object(patches, patch.__name__, nullcontext):
            self.assertFalse(takes_all())

    def test_len_keeps_the_batch_size_open(self):
        self.check(patches.symbolic_len, nn.Linear(2, 2), torch.ones(3, 2))

    def test_a_convolution_takes_any_batch(self):
        with mock.patch.object(patches, "general_kernels", nullcontext):
            self.check(patches.convolutions_of_any_batch, nn.Conv2d(1, 2, 3), torch.ones(3, 1, 8, 8))

    def test_a_sum_takes_any_length(self):
        with mock.patch.object(patches, "general_kernels", nullcontext):
            self.check(
                patches.sums_of_any_length,
                nn.Linear(2, 2),
                torch.ones(3, 2),
                rows=[10**6],
                compile=compile_training,
            )

    def test_a_shortcut_for_small_products_limits_nothing(self):
        model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1))
        self.check(patches.general_kernels, model, torch.ones(3, 2), compile=compile_training)

    def test_writing_to_a_slice_needs_no_shortcuts(self):
        def loss(model, x):
            shifted = torch.zeros_like(x)
            shifted[1:] = x[:-1]
            return mean_square(model, shifted)

        model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1))
        self.check(
            patches.slices_by_example, model, torch.ones(3, 2), loss, rows=[64], compile=compile_training
        )

    def test_a_trace_takes_no_shortcut_for_the_examples_sizes(self):
        def loss(model, x):
            return model(x)[:, :1].t().contiguous()[:, :40].mean(), len(x)

        self.check(patches.general_kernels, nn.Linear(2, 2), torch.ones(3, 2), loss)

    def test_experts_take_fp32(self):
        def loss(model, x):
            ends = (x.size(0) * torch.tensor([1, 2]) // 2).int()
            return torch._grouped_mm(x, model.weight.view(2, 4, 4), ends).square().mean(), len(x)

        self.check(patches.grouped_products_in_fp32, nn.Linear(4, 8, bias=False), torch.ones(3, 4), loss)

    def test_a_scripted_function_takes_any_size(self):
        from torch.jit._script import script

        def flattened(x):
            return x.reshape(x.size(0) * 2)

        with warnings.catch_warnings(action="ignore"):
            scripted = script(flattened)
        self.check(
            patches.scripts_as_python,
            nn.Linear(2, 2),
            torch.ones(3, 2),
            lambda model, x: (scripted(model(x)).mean(), 1),
        )

    def test_a_scan_takes_any_batch(self):
        def loss(model, x):
            return associative_scan(lambda a, b: a * b, model(x), 1, combine_mode="generic").mean(), len(x)

        self.check(patches.scans_as_loops, nn.Linear(2, 2), torch.ones(3, 4, 2), loss)

    def test_code_can_learn_that_it_is_compiled(self):
        def loss(model, x):
            if not torch.compiler.is_compiling():
                hash(x.shape)
            return mean_square(model, x)

        self.check(patches.announced_compilation, nn.Linear(2, 2), torch.ones(3, 2), loss)


if __name__ == "__main__":
    unittest.main(buffer=True)
