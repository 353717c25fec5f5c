"""Ordinary Python that a graph cannot simply record. Each idiom trains as in plain PyTorch, or is refused."""

import itertools
import math
import random
import unittest

import numpy
import torch
from lockstep_export import ExportError
from torch import nn
from torch.utils.checkpoint import checkpoint
from uncompiled import export_uncompiled, takes

STEPS = 0


def network(*middle):
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Tanh(), nn.Linear(4, 4))


def mean_square(model, x):
    return model(x).square().mean(), len(x)


def scaled_by(factor):
    return lambda model, x: (model(x).square().mean() * factor(), len(x))


def state_of(model):
    return (
        [(name, each.tolist()) for name, each in model.state_dict().items()],
        [(each.requires_grad, id(each.grad)) for each in model.parameters()],
        [{name: id(value) for name, value in vars(part).items()} for part in model.modules()],
        (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    )


class Idioms(unittest.TestCase):
    def export(self, model, loss=mean_square, **options):
        example = (torch.randn(3, 4),)
        before = state_of(model)
        try:
            return export_uncompiled(model, loss, example, **options)["training"]
        finally:
            self.assertEqual(state_of(model), before)

    def check_right(self, model, loss=mean_square, modes=nn.Module.train, least_rows=1, **options):
        """Compares with backward(), at other weights, rows and seeds than the export saw."""
        graph = self.export(model, loss, **options)
        modes(model)
        for seed, rows in enumerate((least_rows, 5, 70), 10):
            for each in model.parameters():
                each.data.normal_()
            x = torch.randn(rows, 4)
            self.assertTrue(takes(graph, [x]))
            torch.manual_seed(seed)
            found = graph.trace.graph(
                *(each.detach().clone() for each in (*model.parameters(), *model.buffers(), x))
            )
            model.zero_grad()
            torch.manual_seed(seed)
            mean, _ = loss(model, x)
            mean.backward()
            gradients = [each.grad for each in model.parameters() if each.grad is not None]
            torch.testing.assert_close([found[0], *found[2 : 2 + len(gradients)]], [mean, *gradients])
        return graph

    def check_refused(self, pattern, model, loss=mean_square):
        with self.assertRaisesRegex(ExportError, pattern):
            self.export(model, loss)


class Gradients(Idioms):
    def test_a_recomputation_has_the_masks_and_weights_of_its_forward(self):
        for reentrant in (False, True):

            def loss(model, x, reentrant=reentrant):
                hidden = checkpoint(model[1:], model[0](x), use_reentrant=reentrant)
                return nn.functional.dropout(hidden, 0.5).square().mean(), len(x)

            self.check_right(network(nn.Dropout(0.5), nn.Linear(4, 4), nn.Dropout(0.5)), loss)

    def test_a_recurrent_network_keeps_the_dropout_between_its_layers(self):
        def loss(model, x):
            outputs, state = model(torch.stack([x, x * x], 1))
            return outputs.mean() + state[0].square().mean(), len(x)

        # PyTorch 2.10 cannot trace this LSTM for one row.
        for kind in (nn.LSTM, nn.GRU):
            self.check_right(
                kind(4, 4, 2, batch_first=True, dropout=0.5, bidirectional=True), loss, least_rows=2
            )

    def test_a_hook_on_a_weight_is_applied(self):
        model = network()
        rows = torch.tensor([[1.0], [0], [0], [1]])
        model[0].weight.register_hook(lambda gradient: gradient * rows)
        self.check_right(model)
        model[0].weight.register_post_accumulate_grad_hook(lambda weight: None)
        self.check_refused(r"0.weight has a hook at \S+idioms_test.py:\d+.*register_hook", model)

    def test_a_penalty_over_a_list_of_parameters_has_a_gradient(self):
        model = network()
        decayed = [model[0].weight, model[2].weight]
        self.check_right(
            model, lambda model, x: (model(x).mean() + sum(each.norm() for each in decayed), len(x))
        )

    def test_a_view_of_a_weight_that_was_made_beforehand_is_refused(self):
        model = network()
        row = model[0].weight.detach()[0]
        self.check_refused(r"row.sum.*a view of 0.weight", model, scaled_by(lambda: row.sum()))

    def test_a_constraint_on_a_weight_is_refused_though_it_does_not_bind_yet(self):
        def assigned(model, x):
            model[0].weight.data = model[0].weight.data.clamp(-5, 5)
            return mean_square(model, x)

        def in_place(model, x):
            model[0].weight.data.clamp_(-5, 5)
            return mean_square(model, x)

        for loss in (assigned, in_place):
            self.check_refused("changes the parameter 0.weight", network(), loss)

    def test_a_tensor_that_learns_outside_the_model_is_refused(self):
        scale = torch.ones((), requires_grad=True)
        self.check_refused(
            r"idioms_test.py:\d+.*neither trained nor saved", network(), scaled_by(lambda: scale)
        )
        self.assertIsNone(scale.grad)

    def test_a_teacher_outside_the_model_is_a_constant(self):
        teacher = network()

        def loss(model, x):
            with torch.no_grad():
                target = teacher(x)
            return nn.functional.mse_loss(model(x), target), len(x)

        self.check_right(network(), loss)


class Sizes(Idioms):
    def test_masks_in_another_layout_are_no_fault(self):
        def loss(model, x):
            hidden = model(x[:, None] * torch.arange(5.0)[:, None])
            turned = hidden.transpose(1, 2) if len(x) > 1 else hidden.transpose(1, 2).contiguous()
            return nn.functional.dropout(turned, 0.5).square().mean(), len(x)

        self.assertEqual(self.export(network(), loss).sizes.summary(), "x [a, 4]")

    def test_a_size_that_is_rounded_from_a_float_can_be_checked(self):
        def loss(model, x):
            assert math.ceil(len(x) / 4) != 5
            return mean_square(model, x)

        graph = self.export(network(), loss)
        self.assertEqual(
            [rows for rows in range(1, 30) if not takes(graph, [torch.ones(rows, 4)])], [17, 18, 19, 20]
        )


class Modes(Idioms):
    def test_a_pretrained_part_in_eval_mode_is_refused_until_the_user_chooses(self):
        model = network(network(nn.Dropout(0.5)).eval(), nn.Dropout(0.5))
        self.check_refused(r"1 is in eval mode.*model.train\(\).*keep_eval=\['1'\]", model)
        self.check_right(model, modes=lambda model: None, keep_eval=["1"])
        self.check_right(model, keep_eval=[])

    def test_eval_mode_that_changes_nothing_is_no_question(self):
        self.check_right(network(network().eval()))

    def test_a_loaded_model_with_new_adapters_trains_whole(self):
        loaded = network(nn.Dropout(0.5)).eval()
        loaded.append(nn.Dropout(0.1))
        self.check_right(nn.Sequential(loaded))

    def test_one_layer_in_eval_mode_stays_so(self):
        self.check_right(network(nn.BatchNorm1d(4).eval(), nn.Dropout(0.5)), modes=lambda model: None)

    def test_an_eval_that_merges_weights_is_refused(self):
        class Merging(nn.Linear):
            def train(self, mode=True):
                if not mode:
                    self.weight.data += self.bias
                return super().train(mode)

        self.check_refused(r"eval\(\) changes a tensor.*self.bias", network(Merging(4, 4)))


class Calling(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        vars(self).update(attributes, function=function)

    def forward(self, x):
        return self.function(self, x)


class PythonState(Idioms):
    def test_a_counter_is_refused_though_it_shows_only_later(self):
        def late(self, x):
            self.calls += 1
            return x * 2 if self.calls > 1000 else x

        def count():
            global STEPS
            STEPS += 1
            return 1.0

        self.check_refused(
            r"model.1.calls changes.*`self.calls \+= 1`.*as a tensor", network(Calling(late, calls=0))
        )
        self.check_refused(r"STEPS changes.*`STEPS \+= 1`", network(), scaled_by(count))
        self.assertEqual(STEPS, 0)
        hidden = itertools.count(1)
        self.check_refused(
            r"two calls.*differ at \S+idioms_test.py", network(), scaled_by(lambda: next(hidden))
        )

    def test_other_random_numbers_are_refused_though_they_seldom_matter(self):
        own, numpys, torchs = random.Random(), numpy.random.default_rng(), torch.Generator()
        for name, draw in (
            ("Python's random", lambda: 1.0 + (random.random() < 1e-9)),
            ("NumPy's random", lambda: 1.0 + (numpy.random.rand() < 1e-9)),
            ("a generator with no seed", lambda: 1.0 + (numpy.random.default_rng().random() < 1e-9)),
            ("a generator with no seed", lambda: 1.0 + (random.Random().random() < 1e-9)),
            ("own", lambda: 1.0 + (own.random() < 1e-9)),
            ("numpys", lambda: 1.0 + (numpys.random() < 1e-9)),
            ("torchs", lambda: 1.0 + (torch.rand((), generator=torchs) < 1e-9)),
        ):
            self.check_refused(rf"draws from {name} at .*1e-9.*torch.rand", network(), scaled_by(draw))

    def test_a_seed_that_the_loss_sets_is_refused(self):
        def noise():
            torch.manual_seed(0)
            return torch.rand(())

        self.check_refused("seeds that the code sets", network(), scaled_by(noise))

    def test_a_running_tensor_that_is_no_buffer_is_refused(self):
        def centre(self, x):
            self.mean = 0.999 * self.mean + 0.001 * x.detach().mean()
            return x - self.mean

        self.check_refused(
            "model.1.mean is read.*register_buffer", network(Calling(centre, mean=torch.zeros(())))
        )

    def test_a_memory_of_the_last_call_is_refused(self):
        def remember(self, x):
            last, self.last = self.last, x.detach().mean()
            return x if last is None else x - last

        self.check_refused("two calls.*x - last", network(Calling(remember, last=None)))

    def test_caches_and_notes_are_harmless(self):
        def cached(self, x):
            if self.table is None:
                self.table = torch.arange(4.0)
            self.seen.append(x.detach())
            self.latest = x
            return x + self.table

        model = network(Calling(cached, table=None, seen=[]), nn.utils.spectral_norm(nn.Linear(4, 4)))
        self.check_right(model)
        self.assertEqual(len(model[1].seen), 3)

    def test_what_a_method_changes_in_a_librarys_object_is_put_back(self):
        class Task:
            def __init__(self):
                self.noise = torch.distributions.Normal(torch.zeros(4), 1)

            def loss(self, model, x):
                self.noise.loc = self.noise.loc + 0
                return mean_square(model, x + self.noise.loc)

        task = Task()
        first = task.noise.loc
        self.export(network(), task.loss)
        self.assertIs(task.noise.loc, first)

    def test_numpy_is_refused(self):
        self.check_refused(
            r"idioms_test.py:\d+.*NumPy",
            network(),
            lambda model, x: mean_square(model, torch.tensor(x.numpy() * 2)),
        )


class Branches(Idioms):
    def test_a_check_of_values_is_asserted_in_the_graph(self):
        def checked(self, x):
            if not x.isfinite().all():
                raise ValueError
            return x

        model = network(Calling(checked))
        graph = self.check_right(model)
        with self.assertRaisesRegex(RuntimeError, r"idioms_test.py:\d+ takes another branch"):
            graph.trace.graph(*(each.detach() for each in model.parameters()), torch.full((3, 4), torch.nan))

    def test_a_branch_that_only_reports_is_left_out(self):
        def noisy(self, x):
            if x.sum() > 0:
                print("above")
            return x

        self.check_right(network(Calling(noisy)))

    def test_a_branch_that_can_go_both_ways_is_refused(self):
        def dropped(self, x):
            return x * 0 if torch.rand([]) < self.rate else x

        def selected(self, x):
            rows = (x[:, 0] > x[:, 0].min()).nonzero()
            return x[rows[:, 0]] if rows.size(0) > 0 else x

        self.check_right(network(Calling(dropped, rate=0.0), nn.Dropout(0.5)))
        self.check_refused(r"self.rate.*either way.*torch.where", network(Calling(dropped, rate=1e-6)))
        self.check_refused(
            r"x.sum\(\).*either way", network(Calling(lambda self, x: -x if x.sum() > 99 else x))
        )
        self.check_refused(r"rows.size\(0\) > 0.*values", network(Calling(selected)))

    def test_a_branch_on_the_rows_limits_them_only_if_it_matters(self):
        self.check_right(network(Calling(lambda self, x: x.contiguous() if len(x) >= 64 else x)))
        one, two = torch.ones(4), torch.full((4,), 2.0)
        for function in (
            lambda self, x: x * 2 if len(x) >= 64 else x,
            lambda self, x: x * (two if len(x) >= 64 else one),
            lambda self, x: (x, x * 2)[bool(len(x) >= 64)],
            lambda self, x: nn.functional.gelu(x, approximate="tanh" if len(x) >= 64 else "none"),
        ):
            self.assertEqual(
                self.export(network(Calling(function))).sizes.summary(), "x [a, 4], where a <= 63"
            )


if __name__ == "__main__":
    unittest.main(buffer=True)
