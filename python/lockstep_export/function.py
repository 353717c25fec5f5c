"""A model and its loss as one function of tensors, which eager PyTorch runs and the tracer records."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .errors import ExportError

Loss = Callable[..., Sequence[Any]]


class Results(NamedTuple):
    outputs: list[Tensor]  # The loss, its weight, and whatever else the user returns.
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]

    def flat(self) -> tuple[Tensor, ...]:
        return (*self.outputs, *self.gradients.values(), *self.buffers.values())


class WithLoss(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model = model
        self.loss = (loss,)  # A loss that is a module must not become a part.

    def forward(self, *batch: Tensor) -> Any:
        return self.loss[0](self.model, *batch)


class ModelFunction:
    """Its inputs are the distinct parameters, the distinct buffers, and the batch. It changes none."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        example: Sequence[Tensor],
        autocast: torch.dtype | None,
        training: bool,
    ) -> None:
        self.model = model
        self.with_loss = WithLoss(model, loss)
        self.autocast = autocast
        self.training = training
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.buffers: dict[str, Tensor] = dict(model.named_buffers())
        self.weights = self.parameters | self.buffers
        self.trainable = [name for name, each in self.parameters.items() if each.requires_grad]
        if not self.trainable:
            raise ExportError("the model has no parameter that needs a gradient; thaw those to be trained")
        self.device = self.parameters[self.trainable[0]].device
        self.device_index = self.device.index if self.device.type == "cuda" else -1
        for name, weight in self.weights.items():
            if weight.device != self.device or weight.device.type not in ("cpu", "cuda"):
                raise ExportError(f"{name} is on {weight.device}; put the model on the CPU or on one GPU")
            if nn.parameter.is_lazy(weight):
                raise ExportError(f"{name} is not initialised; run the model once before the export")
        if not isinstance(example, tuple | list) or {isinstance(each, Tensor) for each in example} != {True}:
            raise ExportError(f"example is a {type(example).__name__}; give a tuple that holds only tensors")
        self.example = [each.detach().to(self.device).contiguous() for each in example]

    def inputs(self, batch: Sequence[Tensor]) -> list[Tensor]:
        return [each.detach().contiguous() for each in (*self.weights.values(), *batch)]

    def __call__(self, *inputs: Tensor) -> Results:
        given = dict(zip(self.weights, inputs, strict=False))
        trainable = {name: given[name].detach().requires_grad_() for name in self.trainable if self.training}
        buffers = {name: given[name].clone() for name in self.buffers}
        # Afterwards, this holds any buffer that forward has assigned.
        state = {f"model.{name}": each for name, each in (given | trainable | buffers).items()}
        batch = tuple(each.clone() for each in inputs[len(given) :])
        with self.modes(), torch.set_grad_enabled(self.training):
            with torch.autocast(self.device.type, self.autocast, bool(self.autocast), cache_enabled=False):
                outputs = self.as_tensors(torch.func.functional_call(self.with_loss, state, batch))
            gradients = self.differentiate(outputs[0], trainable) if self.training else {}
        buffers = {name: state[f"model.{name}"].detach() for name in self.buffers}
        for name, buffer in buffers.items():
            if buffer.shape != given[name].shape or buffer.dtype != given[name].dtype:
                raise ExportError(
                    f"forward changes the shape or dtype of {name}; give it its final form first"
                )
        return Results([each.detach() for each in outputs], gradients, buffers)

    @contextmanager
    def modes(self) -> Iterator[None]:
        """A model in training mode is taken as it is, so that parts which the user put in eval mode stay so."""
        before = [(part, part.training) for part in self.model.modules()]
        if not (self.training and self.model.training):
            self.model.train(self.training)
        try:
            yield
        finally:
            for part, training in before:
                part.training = training

    def as_tensors(self, returned: Any) -> list[Tensor]:
        if not isinstance(returned, tuple | list) or len(returned) < 2:
            raise ExportError(
                f"loss returns a {type(returned).__name__}; return a tuple of the mean loss and the number of "
                "samples or tokens that it covers"
            )
        loss, weight, *others = returned
        if not isinstance(weight, Tensor):
            weight = torch.full((), weight, dtype=torch.float64, device=self.device)
        if not all(isinstance(each, Tensor) for each in (loss, *others)):
            raise ExportError("loss returns something other than a tensor; only the weight may be a number")
        for name, value in (("mean loss", loss), ("weight", weight)):
            if value.numel() != 1:
                raise ExportError(f"the {name} has the shape {list(value.shape)}; reduce it to one number")
        wide_loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
        return [wide_loss, weight.reshape(()).to(torch.float64), *others]

    @staticmethod
    def differentiate(loss: Tensor, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        if not loss.requires_grad:
            raise ExportError("the loss depends on no trainable parameter; look for detach() or no_grad()")
        gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
        used = {name: each for name, each in zip(parameters, gradients, strict=True) if each is not None}
        for name, gradient in used.items():
            if gradient.is_sparse:
                raise ExportError(f"{name} has a sparse gradient; make its layer with sparse=False")
        return {name: gradient.contiguous() for name, gradient in used.items()}
