"""What one graph computes: as plain PyTorch runs it on the real model, and as a function of tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .errors import ExportError, at, first_line, place_of
from .inputs import Call
from .modes import switch_mode
from .state import Snapshot

Role = Literal["training", "evaluation", "prediction"]


class Results(NamedTuple):
    outputs: dict[str, Tensor]  # Those of a loss begin with "loss" and "weight".
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]

    def flat(self) -> tuple[Tensor, ...]:
        return (*self.outputs.values(), *self.gradients.values(), *self.buffers.values())


def device_of(model: nn.Module) -> torch.device:
    """Refuses a model whose weights no graph can train."""
    trainable = [each for each in model.parameters() if each.requires_grad]
    if not trainable:
        raise ExportError("the model has no parameter that needs a gradient; thaw those to be trained")
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if weight.device != trainable[0].device or weight.device.type not in ("cpu", "cuda"):
            raise ExportError(f"{name} is on {weight.device}; put the model on the CPU or on one GPU")
        if nn.parameter.is_lazy(weight):
            raise ExportError(f"{name} is not initialised; run the model once before the export")
        if weight.layout != torch.strided:
            raise ExportError(f"{name} is sparse; keep it dense, or as its indices and values")
    return trainable[0].device


class Owner(nn.Module):  # type: ignore[misc, unused-ignore]
    """Lets `functional_call` replace a model's weights for the length of any function."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class StandIns(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Replaces weights that the code holds elsewhere than in their modules, as in a list for a penalty."""

    def __init__(self, by_id: dict[int, Tensor]) -> None:
        super().__init__()
        self.by_id = by_id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            Tensor, lambda each: self.by_id.get(id(each), each), (args, kwargs or {})
        )
        return func(*args, **kwargs)


class ModelFunction:
    """A graph's inputs are the distinct parameters, the distinct buffers, and the batch."""

    def __init__(
        self, model: nn.Module, call: Call, role: Role, autocast: torch.dtype | None, snapshot: Snapshot
    ) -> None:
        self.model = model
        self.call = call
        self.role = role
        self.autocast = autocast
        self.snapshot = snapshot
        self.keep_eval: list[nn.Module] = []
        self.example = [each.example for each in call.inputs]
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.buffers: dict[str, Tensor] = dict(model.named_buffers())
        self.weights = self.parameters | self.buffers
        self.device = device_of(model)
        self.device_index = self.device.index if self.device.type == "cuda" else -1

    def reset(self) -> None:
        """Puts all state back to the start of the export, with the model in this graph's mode."""
        self.snapshot.restore()
        switch_mode(self.model, self.role == "training", self.keep_eval)

    def reset_weights(self) -> None:
        for each in self.weights.values():
            self.snapshot.restore_values(id(each))
        for name, buffer in self.buffers.items():
            owner, _, last = name.rpartition(".")
            setattr(self.model.get_submodule(owner), last, buffer)

    def move_weights(self) -> None:
        """Changes them as training would. At their first values, such as zeros, they can hide a fault."""
        for each in self.parameters.values():
            if each.requires_grad:
                size = float(each.data.abs().mean()) or 1.0
                each.data.add_(torch.randn_like(each.data), alpha=0.02 * size)

    def inputs(self, batch: Sequence[Tensor]) -> list[Tensor]:
        buffers = [self.model.get_buffer(name).clone() for name in self.buffers]
        return [each.detach().contiguous() for each in (*self.parameters.values(), *buffers, *batch)]

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device_index].manual_seed(seed)

    def plain(self, batch: Sequence[Tensor], seed: int = 0) -> Results:
        """One forward and backward of the real model, which keeps whatever they change in it."""
        for _, tensor, _ in self.snapshot.tensors.values():
            if tensor.is_leaf:
                tensor.grad = None
        self.seed(seed)
        try:
            outputs = self.run(batch, Tensor.backward)
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(
                f"the {self.role} pass fails in plain PyTorch{at(place_of(error))}: {first_line(error)}; "
                "make it run on the example first"
            ) from error
        buffers = {name: self.model.get_buffer(name).clone() for name in self.buffers}
        return self.results(outputs, self.parameters, buffers)

    def functional(self, *inputs: Tensor) -> Results:
        """The same from `inputs` alone, which it does not change."""
        given = dict(zip(self.weights, inputs, strict=False))
        parameters = {name: stand_in(given[name], each) for name, each in self.parameters.items()}
        weights = parameters | {name: given[name].clone() for name in self.buffers}
        # Afterwards, this holds any buffer that forward has assigned.
        state = {f"model.{name}": each for name, each in weights.items()}

        # Tensor.backward would turn off the function modes, which a recomputed forward needs too.
        def backward(loss: Tensor) -> None:
            torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])

        with StandIns({id(self.weights[name]): each for name, each in weights.items()}):
            outputs = torch.func.functional_call(
                Owner(self.model), state, (lambda: self.run(inputs[len(given) :], backward),)
            )
        return self.results(outputs, parameters, {name: state[f"model.{name}"] for name in self.buffers})

    def run(self, batch: Sequence[Tensor], backward: Callable[[Tensor], object]) -> dict[str, Tensor]:
        # Also outside training, since a loss may take derivatives itself.
        with torch.enable_grad():
            with torch.autocast(self.device.type, self.autocast, bool(self.autocast), cache_enabled=False):
                returned = self.call(self.model, [each.clone() for each in batch])
            if self.role == "prediction":
                return predicted_outputs(returned)
            outputs = loss_outputs(returned, self.device)
            if self.role == "training":
                if not outputs["loss"].requires_grad:
                    raise ExportError(
                        "the loss depends on no trainable parameter; look for detach() or no_grad()"
                    )
                backward(outputs["loss"])
            return outputs

    def results(
        self, outputs: dict[str, Tensor], parameters: dict[str, Tensor], buffers: dict[str, Tensor]
    ) -> Results:
        gradients = {name: each.grad for name, each in parameters.items() if each.grad is not None}
        for name, gradient in gradients.items():
            if gradient.is_sparse:
                raise ExportError(f"{name} has a sparse gradient; make its layer with sparse=False")
        for name, buffer in buffers.items():
            _, _, first = self.snapshot.tensors[id(self.buffers[name])]
            if buffer.shape != first.shape or buffer.dtype != first.dtype:
                raise ExportError(
                    f"forward changes the shape or dtype of {name}; give it its final form first"
                )
        groups = (outputs, gradients, buffers)
        return Results(*({name: each.detach().contiguous() for name, each in one.items()} for one in groups))


def stand_in(value: Tensor, parameter: Tensor) -> Tensor:
    tensor = value.detach().requires_grad_(parameter.requires_grad)
    if parameter.requires_grad:
        for hook in (parameter._backward_hooks or {}).values():
            tensor.register_hook(hook)
    return tensor


def named_values(returned: Any, first: int = 0) -> dict[str, Any]:
    """A mapping or a named tuple gives its own names. Any other value is named after its position."""
    if isinstance(returned, Mapping):
        return dict(returned)
    if hasattr(returned, "_asdict"):
        return dict(returned._asdict())
    named: dict[str, Any] = {}
    for index, each in enumerate(returned if isinstance(returned, tuple | list) else [returned], first):
        named |= each if isinstance(each, Mapping) else {f"output{index}": each}
    return named


def predicted_outputs(returned: Any) -> dict[str, Tensor]:
    """Leaves out what is no tensor, such as the cache in a Transformers output."""
    outputs = {name: each for name, each in named_values(returned).items() if isinstance(each, Tensor)}
    if not outputs:
        raise ExportError(
            f"predict returns a {type(returned).__name__}; return a tensor, or a tuple or dictionary of them"
        )
    return outputs


def loss_outputs(returned: Any, device: torch.device) -> dict[str, Tensor]:
    if isinstance(returned, Mapping) and {"loss", "weight"} <= returned.keys():
        returned = returned["loss"], returned["weight"], returned
    if not isinstance(returned, tuple | list) or len(returned) < 2:
        raise ExportError(
            f"loss returns a {type(returned).__name__}; return a tuple of the mean loss and the number of "
            "samples or tokens that it covers"
        )
    loss, weight, *rest = returned
    others = (
        dict(zip(returned._fields[2:], rest, strict=True))
        if hasattr(returned, "_fields")
        else named_values(rest, 2)
    )
    others = {name: each for name, each in others.items() if name not in ("loss", "weight")}
    if isinstance(weight, int | float | torch.SymInt | torch.SymFloat):
        weight = torch.full((), weight, dtype=torch.float64, device=device)
    for name, value in ({"loss": loss, "weight": weight} | others).items():
        if not isinstance(value, Tensor):
            raise ExportError(
                f"loss returns a {type(value).__name__} as its {name}; only the weight may be other than a tensor"
            )
    for name, value in (("mean loss", loss), ("weight", weight)):
        if value.numel() != 1:
            raise ExportError(f"the {name} has the shape {list(value.shape)}; reduce it to one number")
    wide_loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
    return {"loss": wide_loss, "weight": weight.reshape(()).to(torch.float64), **others}
