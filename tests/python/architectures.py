"""Common architectures, tiny and random, each written as its users write it: default configs, the model's own loss."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

VOCAB = 64
ENCODER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = dict(ENCODER, vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=2)
DECODER = dict(TEXT, num_key_value_heads=1, head_dim=8)
SEQ2SEQ = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
}
IMAGE = (1, 2, 3)  # Left free, the default, these axes make Swin's trace take two minutes.
SPECIAL = {
    "vocab_size": VOCAB,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}


class Case(NamedTuple):
    model: nn.Module
    loss: Callable
    batch: Callable  # (rows, length) -> the loss's arguments
    fixed: bool | tuple = False


CASES: dict[str, Callable[[], Case]] = {}


def case(build):
    CASES[build.__name__] = build
    return build


def hf(kind, **config):
    import transformers

    model_class = getattr(transformers, kind)
    return model_class(model_class.config_class(**config))


def import_torchvision():
    """Its wheel's operators load only beside PyTorch's CUDA wheel. No model here uses them, but the import names two."""
    sys.path.append(f"{sys.prefix}/architectures")
    try:
        import torchvision
    except RuntimeError:
        for name in [each for each in sys.modules if each.startswith("torchvision")]:
            del sys.modules[name]
        for name in ("nms", "qnms"):
            torch.library.define(
                f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            )
        import torchvision  # noqa: F401


# Batches


def text(rows, length):
    mask = (torch.arange(length) < torch.randint(length // 2, length + 1, (rows, 1))).long()
    mask[0] = 1
    mask[1:2, -1] = 0
    return torch.randint(3, VOCAB, (rows, length)) * mask, mask


def labelled_tokens(rows, length):
    ids, mask = text(rows, length)
    return ids, mask, ids.masked_fill(mask == 0, -100)


def labelled_text(rows, length):
    return *text(rows, length), torch.randint(3, (rows,))


def text_pairs(rows, length):
    return *text(rows, length), labelled_tokens(rows, length - 3)[2]


def images(rows, length):
    return torch.randn(rows, 3, 32, 32), torch.randint(3, (rows,))


def larger_images(rows, length):
    """These networks would shrink a smaller one to a point, on which BatchNorm cannot train alone."""
    return torch.randn(rows, 3, 64, 64), torch.randint(3, (rows,))


def sequences(rows, length):
    return torch.randn(rows, length, 4), torch.randint(3, (rows,))


# Losses


def token_loss(model, input_ids, attention_mask, labels):
    return model(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss, (
        labels != -100
    ).sum()


def causal_loss(model, input_ids, attention_mask, labels):
    return model(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss, (
        labels[:, 1:] != -100
    ).sum()


def pixel_loss(model, pixel_values, labels):
    return model(pixel_values=pixel_values, labels=labels).loss, len(labels)


def class_loss(model, x, y):
    return F.cross_entropy(model(x), y), len(y)


def mse_loss(model, x, y):
    return F.mse_loss(model(x), y), len(y)


# Transformers


def causal(kind, **config):
    return Case(hf(kind, **config), causal_loss, labelled_tokens)


def classifier(kind, **config):
    return Case(hf(kind, num_labels=3, **config), token_loss, labelled_text)


MODERN = dict(TEXT, cls_token_id=1, sep_token_id=2, local_attention=8)
CASES |= {
    "bert": lambda: Case(hf("BertForMaskedLM", **TEXT), token_loss, labelled_tokens),
    "roberta": lambda: classifier("RobertaForSequenceClassification", **TEXT),
    "modernbert": lambda: Case(hf("ModernBertForMaskedLM", **MODERN), token_loss, labelled_tokens),
    "distilbert": lambda: classifier(
        "DistilBertForSequenceClassification", vocab_size=VOCAB, dim=16, hidden_dim=32, n_layers=2, n_heads=2
    ),
    "deberta": lambda: classifier(
        "DebertaV2ForSequenceClassification",
        **TEXT,
        pooler_hidden_size=16,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
    ),
    "gpt2": lambda: causal("GPT2LMHeadModel", n_embd=16, n_layer=2, n_head=2, **SPECIAL),
    "opt": lambda: causal("OPTForCausalLM", **TEXT, ffn_dim=32, word_embed_proj_dim=16),
    "llama": lambda: causal("LlamaForCausalLM", **DECODER),
    "llama_reward": lambda: classifier("LlamaForSequenceClassification", **DECODER),
    "qwen2": lambda: causal("Qwen2ForCausalLM", **DECODER),
    "qwen3": lambda: causal("Qwen3ForCausalLM", **DECODER),
    "gemma3": lambda: causal("Gemma3ForCausalLM", **DECODER, sliding_window=16),
    "mistral": lambda: causal("MistralForCausalLM", **DECODER, sliding_window=16),
    "mixtral": lambda: causal(
        "MixtralForCausalLM", **DECODER, num_local_experts=4, output_router_logits=True
    ),
    "mamba": lambda: causal(
        "MambaForCausalLM", vocab_size=VOCAB, hidden_size=16, state_size=4, num_hidden_layers=1
    ),
    "t5": lambda: Case(
        hf("T5ForConditionalGeneration", d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, **SPECIAL),
        token_loss,
        text_pairs,
    ),
    "bart": lambda: Case(hf("BartForConditionalGeneration", **SEQ2SEQ, **SPECIAL), token_loss, text_pairs),
    "vit": lambda: Case(
        hf("ViTForImageClassification", **ENCODER, image_size=32, patch_size=8, num_labels=3),
        pixel_loss,
        images,
        IMAGE,
    ),
    "swin": lambda: Case(
        hf(
            "SwinForImageClassification",
            image_size=32,
            embed_dim=8,
            depths=[2, 1],
            num_heads=[1, 2],
            window_size=4,
            num_labels=3,
        ),
        pixel_loss,
        images,
        IMAGE,
    ),
}


@case
def whisper():
    def loss(model, input_features, labels):
        return model(input_features=input_features, labels=labels).loss, (labels != -100).sum()

    model = hf(
        "WhisperForConditionalGeneration", **SEQ2SEQ, **SPECIAL, num_mel_bins=8, max_source_positions=10
    )
    return Case(
        model, loss, lambda rows, length: (torch.randn(rows, 8, 20), labelled_tokens(rows, length)[2])
    )


@case
def wav2vec2():
    def loss(model, input_values, attention_mask, labels):
        return model(input_values, attention_mask=attention_mask, labels=labels).loss, len(labels)

    def batch(rows, length):
        wave = torch.randn(rows, length * 40)
        return wave, torch.ones_like(wave).long(), labelled_tokens(rows, length // 2)[2]

    front = {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [8, 3], "num_conv_pos_embeddings": 4}
    model = hf("Wav2Vec2ForCTC", **TEXT, **front, num_conv_pos_embedding_groups=2, ctc_loss_reduction="mean")
    return Case(model, loss, batch)


@case
def clip():
    def loss(model, input_ids, attention_mask, pixel_values):
        output = model(
            input_ids=input_ids, attention_mask=attention_mask, pixel_values=pixel_values, return_loss=True
        )
        return output.loss, len(input_ids)

    model = hf(
        "CLIPModel",
        text_config=TEXT,
        vision_config=dict(ENCODER, image_size=32, patch_size=8),
        projection_dim=8,
    )
    return Case(model, loss, lambda rows, length: (*text(rows, length), images(rows, length)[0]))


@case
def detr():
    from transformers import ResNetConfig

    def loss(model, pixel_values, classes, boxes):
        labels = [{"class_labels": c, "boxes": b} for c, b in zip(classes, boxes, strict=True)]
        return model(pixel_values=pixel_values, labels=labels).loss, len(classes)

    def batch(rows, length):
        return images(rows, length)[0], torch.randint(3, (rows, 2)), 0.2 + 0.3 * torch.rand(rows, 2, 4)

    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    return Case(
        hf("DetrForObjectDetection", **SEQ2SEQ, backbone_config=backbone, num_queries=4, num_labels=3),
        loss,
        batch,
        IMAGE,
    )


@case
def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    return Case(get_peft_model(hf("LlamaForCausalLM", **DECODER), config), causal_loss, labelled_tokens)


@case
def checkpointing():
    model = hf("LlamaForCausalLM", **DECODER)
    model.gradient_checkpointing_enable()
    return Case(model, causal_loss, labelled_tokens)


# Vision


@case
def resnet():
    import timm

    return Case(timm.create_model("test_resnet", num_classes=3), class_loss, larger_images, IMAGE)


@case
def efficientnet():
    import timm

    return Case(
        timm.create_model("test_efficientnet", num_classes=3, drop_path_rate=0.2),
        class_loss,
        larger_images,
        IMAGE,
    )


@case
def convnext():
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    blocks = [CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)]
    return Case(ConvNeXt(blocks, stochastic_depth_prob=0.2, num_classes=3), class_loss, images, IMAGE)


@case
def unet():
    from diffusers import DDPMScheduler, UNet2DModel

    scheduler = DDPMScheduler()

    def loss(model, x):
        noise, t = torch.randn_like(x), torch.randint(1000, (x.shape[0],))
        return F.mse_loss(model(scheduler.add_noise(x, noise, t), t).sample, noise), len(x)

    blocks = {
        "down_block_types": ["DownBlock2D"] * 2,
        "up_block_types": ["UpBlock2D"] * 2,
        "block_out_channels": [8, 8],
    }
    model = UNet2DModel(8, layers_per_block=1, norm_num_groups=2, **blocks)
    return Case(model, loss, lambda rows, length: (torch.randn(rows, 3, 8, 8),), IMAGE)


@case
def conv3d():
    layers = (
        nn.Conv3d(2, 4, 3),
        nn.BatchNorm3d(4),
        nn.ReLU(),
        nn.MaxPool3d(2),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
    )
    model = nn.Sequential(*layers, nn.Linear(4, 3))
    return Case(
        model,
        class_loss,
        lambda rows, length: (torch.randn(rows, 2, 8, 8, 8), torch.randint(3, (rows,))),
        (*IMAGE, 4),
    )


# torch.nn, and science


def recurrent(kind):
    def loss(model, x, y):
        return F.cross_entropy(model.head(model.rnn(x)[0][:, -1]), y), len(y)

    return Case(
        nn.ModuleDict({"rnn": kind(4, 8, batch_first=True), "head": nn.Linear(8, 3)}), loss, sequences
    )


CASES |= {"lstm": lambda: recurrent(nn.LSTM), "gru": lambda: recurrent(nn.GRU)}


@case
def lstm_packed():
    def loss(model, x, lengths, y):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return F.cross_entropy(model.head(model.rnn(packed)[1][0][-1]), y), len(y)

    def batch(rows, length):
        x, y = sequences(rows, length)
        return x, text(rows, length)[1].sum(1), y

    return Case(recurrent(nn.LSTM).model, loss, batch)


@case
def transformer():
    def loss(model, source, mask, target):
        causal = nn.Transformer.generate_square_subsequent_mask(target.size(1))
        padding = mask == 0
        hidden = model.body(
            model.embed(source),
            model.embed(target),
            tgt_mask=causal,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        return F.cross_entropy(model.head(hidden).flatten(0, 1), target.flatten()), target.numel()

    body = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
    model = nn.ModuleDict({"embed": nn.Embedding(VOCAB, 16), "body": body, "head": nn.Linear(16, VOCAB)})
    return Case(model, loss, lambda rows, length: (*text(rows, length), text(rows, length - 3)[0]))


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(0.1 * torch.randn(4, 4, 3, dtype=torch.cfloat))
        self.skip = nn.Conv1d(4, 4, 1)

    def forward(self, x):
        spectrum = torch.fft.rfft(x)
        kept = torch.zeros_like(spectrum)
        kept[..., :3] = torch.einsum("bix,iox->box", spectrum[..., :3], self.weight)
        return F.gelu(torch.fft.irfft(kept, n=x.size(-1)) + self.skip(x))


def fields(rows, length):
    return torch.randn(rows, 4, length), torch.randn(rows, 4, length)


@case
def fno():
    return Case(Fourier(), mse_loss, fields)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def heat_residual(model, x):
    u = model(x.requires_grad_())
    (du,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (ddu,) = torch.autograd.grad(du[:, 0].sum(), x, create_graph=True)
    return (du[:, 1] - ddu[:, 0]).square().mean() + (u - x[:, :1].sin()).square().mean(), len(x)


def points(rows, length):
    return (torch.randn(rows, 2),)


@case
def pinn():
    return Case(mlp(2, 1), heat_residual, points)


@case
def gnn():
    def loss(model, x, edges, y):
        messages = model[0](x)[edges[0]]
        summed = torch.zeros(x.size(0), 8).index_add(0, edges[1], messages)
        return F.cross_entropy(model[1](summed), y), len(y)

    def batch(rows, length):
        return torch.randn(rows * 2, 4), torch.randint(rows * 2, (2, length)), torch.randint(3, (rows * 2,))

    return Case(nn.ModuleList([mlp(4, 8), mlp(8, 3)]), loss, batch)


@case
def embeddingbag():
    def loss(model, ids, offsets, y):
        return F.cross_entropy(model[1](model[0](ids, offsets)), y), len(y)

    def batch(rows, length):
        return torch.randint(VOCAB, (rows * length,)), torch.arange(rows) * length, torch.randint(3, (rows,))

    return Case(nn.ModuleList([nn.EmbeddingBag(VOCAB, 8), nn.Linear(8, 3)]), loss, batch)


@case
def vae():
    def loss(model, x):
        mean, log_scale = model[0](x).chunk(2, 1)
        posterior = torch.distributions.Normal(mean, log_scale.exp())
        divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0.0, 1.0))
        return F.mse_loss(model[1](posterior.rsample()), x) + divergence.mean(), len(x)

    return Case(nn.ModuleList([mlp(2, 4), mlp(2, 2)]), loss, points)


@case
def gan():
    """Only the first output has gradients, so the two losses become one, with the critic frozen in the second."""

    def loss(model, x):
        generator, critic = model
        fake = generator(torch.randn(len(x), 4))
        frozen = {name: each.detach() for name, each in critic.named_parameters()}
        critic_loss = F.softplus(-critic(x)).mean() + F.softplus(critic(fake.detach())).mean()
        return critic_loss + F.softplus(-torch.func.functional_call(critic, frozen, fake)).mean(), len(x)

    return Case(nn.ModuleList([mlp(4, 2), mlp(2, 1)]), loss, points)


@case
def masked_loss():
    """`x[mask]`, as in most hand-written losses for tagging, segmentation and missing data."""

    def loss(model, x, y):
        known = y > 0
        return F.mse_loss(model(x)[known], y[known]), known.sum()

    return Case(mlp(4, 4), loss, lambda rows, length: (torch.randn(rows, 4), torch.randn(rows, 4)))
