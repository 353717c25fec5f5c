"""The faster kernels are called, and limit no size. The exporter itself compares their results with PyTorch's."""

import unittest
from pathlib import Path
from unittest import mock

import torch
from lockstep_export import compiling, tuning
from torch import nn
from torch.nn import functional
from uncompiled import export_uncompiled, interpret, takes


def compile_training(function, trace, threads):
    return (compiling.compile_trace if function.role == "training" else interpret)(function, trace, threads)


def code_of(graph):
    return "".join(Path(each).read_text() for each in graph.files if each.endswith("wrapper.cpp"))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, 256, padding_idx=0)
        self.hidden = nn.Linear(256, 256)

    def forward(self, tokens):
        logits = functional.linear(self.hidden(self.table(tokens)).tanh(), self.table.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()), tokens.numel()


class Tuning(unittest.TestCase):
    def test_convolutions_of_both_layouts_keep_the_masks_of_dropout(self):
        model = nn.Sequential(
            *(
                nn.Conv2d(3, 8, 3, padding=1),
                nn.Dropout(0.3),
                nn.MaxPool2d(2),
                nn.BatchNorm2d(8),
                nn.Dropout2d(0.3),
            ),
            *(nn.Conv2d(8, 64, 3, stride=2), nn.Tanh(), nn.Conv2d(64, 128, 3, padding=1, stride=(1, 2))),
        )
        images = torch.randn(3, 3, 12, 12)
        graph = export_uncompiled(
            model,
            lambda model, x: (model(x).square().mean(), len(x)),
            (images,),
            compile_training,
            fixed=(1, 2, 3),
        )["training"]
        self.assertIn("convolution_backward_by_product", graph.trace.graph.code)
        self.assertIn("aoti_torch_cpu_max_pool2d_with_indices", code_of(graph))
        for rows in (1, 64):
            self.assertTrue(takes(graph, [torch.ones(rows, 3, 12, 12)]))

    def test_a_tied_table_and_large_products_take_any_rows_and_keep_the_digest(self):
        model, example = Tied(), (torch.randint(4, (3, 5)),)
        with mock.patch.object(tuning, "onednn_is_faster", lambda: True):
            graph = export_uncompiled(model, Tied.forward, example, compile_training)["training"]
        self.assertIn("add_rows", graph.trace.graph.code)
        self.assertIn("_linear_pointwise", code_of(graph))
        for shape in ((1, 2), (64, 200)):
            self.assertTrue(takes(graph, [torch.ones(shape, dtype=torch.int64)]))
        # A resume compares the digest, also on a machine that chooses other kernels.
        self.assertEqual(graph.digest, export_uncompiled(model, Tied.forward, example)["training"].digest)


if __name__ == "__main__":
    unittest.main()
