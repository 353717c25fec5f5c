"""What the exporter refuses, and what its patches of PyTorch achieve."""

import tempfile
import unittest
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from lockstep_export import ExportError, compiling, export, tracing
from lockstep_export.function import ModelFunction
from torch import nn


def mean_square(model, x):
    return model(x).square().mean(), len(x)


def branching(model, x):
    if x.sum() > 0:
        x = -x
    return mean_square(model, x)


def through_numpy(model, x):
    return mean_square(model, torch.from_numpy(x.numpy() * 2))


class Refusals(unittest.TestCase):
    def check(self, pattern, model=None, loss=mean_square, example=None, **options):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.pt2")
            path.write_text("earlier")
            model = model or nn.Linear(2, 2)
            generator = torch.get_rng_state()
            with self.assertRaisesRegex(ExportError, pattern):
                export(model, loss, (torch.ones(3, 2),) if example is None else example, path, **options)
            self.assertEqual(path.read_text(), "earlier")
            self.assertTrue(generator.equal(torch.get_rng_state()))

    def test_a_model_that_cannot_be_traced(self):
        self.check(r"exporter_test.py:\d+, `if x.sum\(\) > 0:`.*torch.where", loss=branching)
        self.check(r"exporter_test.py:\d+.*NumPy", loss=through_numpy)

    def test_a_wrong_loss(self):
        self.check("returns a Tensor; return a tuple", loss=lambda model, x: model(x).mean())
        self.check(r"shape \[3, 2\]", loss=lambda model, x: (model(x), 3))
        self.check("detach", loss=lambda model, x: (model(x).mean().detach(), 3))
        self.check("loss is nan", example=(torch.full((3, 2), torch.nan),))

    def test_a_wrong_model(self):
        tokens = (torch.ones(3, dtype=torch.long),)
        self.check("thaw", nn.Linear(2, 2).requires_grad_(False))
        self.check("not initialised", nn.LazyLinear(2))
        self.check("sparse=False", nn.Embedding(4, 2, sparse=True), example=tokens)
        self.check("changes the parameter weight", nn.Embedding(4, 2, max_norm=1), example=tokens)

    def test_wrong_options(self):
        self.check("example is a Tensor", example=torch.ones(3, 2))
        self.check("float16; give torch.bfloat16", autocast=torch.float16)
        self.check("threads is 0", threads=0)

    def test_a_folder_for_a_path(self):
        with tempfile.TemporaryDirectory() as folder, self.assertRaisesRegex(ExportError, "cannot write"):
            export(nn.Linear(2, 2), mean_square, (torch.ones(3, 2),), folder)


def traced(model, example):
    function = ModelFunction(model, mean_square, (example,), None, True)
    return tracing.trace(function, [example], fixed=range(1, example.dim()))


def allows(trace, size):
    """Whether the guards of a trace admit a batch of this size."""
    batch = trace.batch[0].size(0).node.expr
    guards = [guard.expr.subs(batch, size) for guard in trace.shape_env.guards]
    return not batch.is_Integer and all(guards)


class Patches(unittest.TestCase):
    """Each case also runs without its patch, so it fails once PyTorch no longer needs it."""

    def test_len_keeps_the_batch_size_open(self):
        self.assertTrue(allows(traced(nn.Linear(2, 2), torch.ones(3, 2)), 7))
        with mock.patch.object(tracing, "symbolic_len", len):
            self.assertFalse(allows(traced(nn.Linear(2, 2), torch.ones(3, 2)), 7))

    def test_a_convolution_takes_any_batch(self):
        for patch, expected in ((compiling.convolutions_of_any_batch, True), (nullcontext, False)):
            with patch():
                self.assertEqual(allows(traced(nn.Conv2d(1, 2, 3), torch.ones(3, 1, 8, 8)), 64), expected)

    def test_a_sum_takes_any_length(self):
        for patch, expected in ((compiling.sums_of_any_length, True), (nullcontext, False)):
            example = torch.ones(3, 2)
            function = ModelFunction(nn.Linear(2, 2), mean_square, (example,), None, True)
            trace = tracing.trace(function, [example], fixed=[1])
            with compiling.compiler_settings(example.device, 1), patch(trace):
                torch._inductor.aot_compile(trace.graph, tuple(function.inputs([example])))
            self.assertEqual(allows(trace, 10**6), expected)


if __name__ == "__main__":
    unittest.main()
