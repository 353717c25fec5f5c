"""The exporter's arguments: what it takes, what it prints, and what it refuses."""

import contextlib
import io
import tempfile
import unittest
from collections import UserDict, namedtuple
from pathlib import Path

import torch
from lockstep_export import ExportError, export, save_rows
from safetensors.torch import load_file
from torch import nn
from uncompiled import export_uncompiled, require_right, takes


def mean_square(model, x):
    return model(x).square().mean(), len(x)


def masked(model, x, mask):
    return (model(x).square().mean(-1) * mask).sum() / mask.sum(), mask.sum()


def encoded():
    """As a tokenizer's result is no dict."""
    return UserDict(mask=torch.ones(3, 5), x=torch.randn(3, 5, 2))


def names_of(graph):
    return [each.name for each in graph.function.call.inputs]


class Arguments(unittest.TestCase):
    def test_a_dictionary_goes_to_the_loss_as_that_takes_it(self):
        for loss, names in (
            (masked, ["x", "mask"]),
            (lambda model, **batch: masked(model, **batch), ["mask", "x"]),
            (lambda model, batch: masked(model, **batch), ["mask", "x"]),
        ):
            self.assertEqual(names_of(export_uncompiled(nn.Linear(2, 2), loss, encoded())["training"]), names)

    def test_outputs_keep_their_names(self):
        Named = namedtuple("Named", "mean count first")
        for returned, names in (
            (lambda mean, x: (mean, 3, x, {"first": x[0]}), ["output2", "first"]),
            (lambda mean, x: {"first": x[0], "weight": 3, "loss": mean}, ["first"]),
            (lambda mean, x: Named(mean, 3, x[0]), ["first"]),
        ):

            def loss(model, x, returned=returned):
                return returned(model(x).mean(), x * 2)

            graphs = export_uncompiled(nn.Linear(2, 2), loss, (torch.ones(3, 2),))
            self.assertEqual(graphs["evaluation"].trace.outputs, ["loss", "weight", *names])

    def test_a_prediction_takes_only_the_inputs_that_it_names(self):
        graphs = export_uncompiled(
            nn.Linear(2, 2), masked, encoded(), predict=lambda model, x: {"y": model(x), "cache": None}
        )
        self.assertEqual(names_of(graphs["prediction"]), ["x"])
        self.assertEqual(graphs["prediction"].trace.outputs, ["y"])

    def test_a_scheduled_number_is_an_input(self):
        def loss(model, x, beta):
            return beta * model(x).mean(), len(x)

        graph = export_uncompiled(nn.Linear(2, 2), loss, (torch.ones(3, 2), torch.tensor(1.0)))["training"]
        require_right(graph, [torch.ones(1, 2), torch.tensor(0.25)])

    def test_each_input_has_fixed_axes_of_its_own(self):
        def loss(model, x, y):
            return model(x).mean() + y.mean(), len(x)

        example = torch.ones(3, 5, 2), torch.ones(3, 4)
        for fixed in ({"y": [-1]}, {1: [1]}):
            graph = export_uncompiled(nn.Linear(2, 2), loss, example, fixed=fixed)["training"]
            self.assertTrue(takes(graph, [torch.ones(7, 9, 2), torch.ones(7, 4)]))
            self.assertFalse(takes(graph, [torch.ones(7, 9, 2), torch.ones(7, 5)]))

    def test_lengths_that_are_equal_only_in_the_example_stay_free(self):
        def loss(model, source, target):
            scores = model(source) @ target.transpose(1, 2)
            return scores.flatten(1).softmax(1)[:, 0].mean(), len(source)

        graph = export_uncompiled(nn.Linear(2, 2), loss, (torch.randn(3, 5, 2), torch.randn(3, 5, 2)))[
            "training"
        ]
        require_right(graph, [torch.randn(1, 4, 2), torch.randn(1, 9, 2)])

    def test_the_rules_that_remain_are_printed(self):
        def loss(model, x, mask):
            assert x.size(1) < 100
            return masked(model, x, mask)

        with contextlib.redirect_stdout(io.StringIO()) as printed:
            export_uncompiled(nn.Linear(2, 2), loss, encoded())
        self.assertEqual(
            printed.getvalue(),
            "model.pt2, for training and evaluation, takes x [a, b, 2], mask [a, b], where b <= 99\n",
        )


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

    def test_a_wrong_loss(self):
        self.check("returns a Tensor; return a tuple", loss=lambda model, x: model(x).mean())
        self.check(r"shape \[3, 2\]", loss=lambda model, x: (model(x), 3))
        self.check("NoneType as its loss", loss=lambda model, x: (None, 3))
        self.check("detach", loss=lambda model, x: (model(x).mean().detach(), 3))
        self.check("loss is nan", example=(torch.full((3, 2), torch.nan),))
        self.check(r"plain PyTorch at \S+exporter_test.py:\d+.*shapes", example=(torch.ones(3, 5),))

    def test_a_wrong_model(self):
        tokens = (torch.ones(3, dtype=torch.long),)
        self.check("thaw", nn.Linear(2, 2).requires_grad_(False))
        self.check("not initialised", nn.LazyLinear(2))
        self.check("sparse=False", nn.Embedding(4, 2, sparse=True), example=tokens)
        self.check("changes the parameter weight", nn.Embedding(4, 2, max_norm=1), example=tokens)

    def test_wrong_options(self):
        self.check("example is a Tensor", example=torch.ones(3, 2))
        self.check("x is a list.*return_tensors", example={"x": [[1, 2]]})
        self.check(r"does not fit.*\['x', 'mask'\]", example=encoded())
        self.check("predict takes.*'x'", predict=lambda model, image: model(image))
        self.check("fixed names 'y'", fixed={"y": True})
        self.check("fixed is 1", fixed=1)
        self.check("dictionary of those by input", fixed=[[1], []])
        self.check("keep_eval has norm", keep_eval=["norm"])
        self.check("float16; give torch.bfloat16", autocast=torch.float16)
        self.check("threads is 0", threads=0)

    def test_a_folder_for_a_path(self):
        with tempfile.TemporaryDirectory() as folder, self.assertRaisesRegex(ExportError, "cannot write"):
            export(nn.Linear(2, 2), mean_square, (torch.ones(3, 2),), folder)


class Rows(unittest.TestCase):
    def saved(self, columns, **options):
        with tempfile.TemporaryDirectory() as folder:
            save_rows(columns, Path(folder, "rows"), **options)
            return {name: each.tolist() for name, each in load_file(Path(folder, "rows")).items()}

    def test_unequal_rows_go_end_to_end(self):
        self.assertEqual(
            self.saved({"labels": [[1, 2], [], [3]], "kind": [4, 5, 6]}),
            {"labels": [1, 2, 3], "labels.lengths": [2, 0, 1], "labels.padding": -100, "kind": [4, 5, 6]},
        )

    def test_what_is_unclear_is_refused(self):
        for pattern, columns, padding in (
            ("padding=", {"ids": [[1, 2], [3]]}, {"ids": None}),
            ("no column", {"ids": [[1, 2], [3]]}, {"id": 0}),
            ("same number", {"ids": [1, 2], "kind": [1]}, None),
            ("more than their first size", {"ids": [[[1]], [[1, 2]]]}, {"ids": 0}),
        ):
            with self.assertRaisesRegex(ExportError, pattern):
                self.saved(columns, padding=padding)


if __name__ == "__main__":
    unittest.main(buffer=True)
