"""Two models of real size, from Transformers, with random weights and data that are the same at every call."""

import torch
from torch import Tensor, nn

VOCABULARY = 50257
TOKENS = 128
CLASSES = 10
PIXELS = 128


class Gpt2(nn.Module):  # type: ignore[misc, unused-ignore]
    MICRO_BATCH = 1
    WEIGHT = MICRO_BATCH * (TOKENS - 1)
    HAS_DROPOUT = True

    def __init__(self, dropout: bool, tiny: bool) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        rates = {} if dropout else {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        sizes = {"n_layer": 1, "n_embd": 24} if tiny else {"n_layer": 6}
        self.net = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, use_cache=False, **sizes, **rates))
        self.net.loss_type = "ForCausalLM"  # Else it logs, which torch.compile cannot trace.

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(tokens, labels=tokens).loss

    @staticmethod
    def samples(count: int) -> tuple[Tensor, ...]:
        return (torch.randint(VOCABULARY, (count, TOKENS)),)


class ResNet18(nn.Module):  # type: ignore[misc, unused-ignore]
    MICRO_BATCH = 8
    WEIGHT = MICRO_BATCH
    HAS_DROPOUT = False

    def __init__(self, dropout: bool, tiny: bool) -> None:
        from transformers import ResNetConfig, ResNetForImageClassification

        super().__init__()
        widths = [8] if tiny else [64, 128, 256, 512]
        self.net = ResNetForImageClassification(
            ResNetConfig(
                layer_type="basic", depths=[2] * len(widths), hidden_sizes=widths, num_labels=CLASSES
            )
        )

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.net(images, labels=labels).loss

    @staticmethod
    def samples(count: int) -> tuple[Tensor, ...]:
        return torch.randn(count, 3, PIXELS, PIXELS), torch.randint(CLASSES, (count,))


MODELS: dict[str, type[Gpt2 | ResNet18]] = {"gpt2": Gpt2, "resnet": ResNet18}


def make_model(name: str, dropout: bool, tiny: bool) -> nn.Module:
    """Its forward returns the mean loss of a micro-batch, which covers WEIGHT tokens or samples."""
    torch.manual_seed(0)
    return MODELS[name](dropout, tiny).train()
