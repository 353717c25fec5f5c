"""The model of examples/gpt/model.hpp, operator for operator and name for name, without dropout."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 256
HEADS = 4


class Block(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.project(self.attend(self.attention_norm(x)))
        x = x + self.contract(functional.gelu(self.expand(self.mlp_norm(x))))
        return x

    def attend(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            self.qkv(x).view(x.size(0), x.size(1), 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind()
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return mixed.transpose(1, 2).reshape(x.shape)


class Gpt(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.tokens.weight, 0, 0.02)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss of predicting each token of `windows` [batch, time + 1] from those before it."""
        inputs = windows[:, :-1]
        x = self.tokens(inputs) + self.positions[: inputs.size(1)]
        logits = functional.linear(self.norm(self.blocks(x)), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def loss_and_tokens(model: nn.Module, windows: torch.Tensor) -> tuple[torch.Tensor, int]:
    return model(windows), windows[:, 1:].numel()


def random_walks(count: int, context: int) -> torch.Tensor:
    """Windows that a model can learn from, and whose loss stays well above zero."""
    moves = torch.randint(4, (count, context + 1)).cumsum(1)
    return (torch.randint(VOCABULARY, (count, 1)) + moves) % VOCABULARY
