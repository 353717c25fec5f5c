"""What the exporter refuses, and how it says so. None of this reaches the compiler."""

import tempfile
import unittest
from pathlib import Path

import torch
from lockstep_export import ExportError, export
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


if __name__ == "__main__":
    unittest.main()
