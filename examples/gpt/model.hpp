#pragma once

#include <lockstep/train/recompute.hpp>

#include <torch/torch.h>

#include <cstdint>
#include <string>
#include <vector>

struct GptOptions {
  std::int64_t vocabulary = 256;
  std::int64_t context = 64;
  std::int64_t width = 64;
  std::int64_t layers = 2;
  std::int64_t heads = 4;
  double dropout = 0.05;
  bool recompute = false;
};

/// On a batch of sequences, `Linear::forward` adds the bias in a second pass; this operator takes one.
inline torch::Tensor dense(const torch::nn::Linear& layer, const torch::Tensor& x) {
  return torch::linear(x, layer->weight, layer->bias);
}

/// Causal self-attention and a feed-forward network, each after a norm and around a residual.
struct BlockImpl : torch::nn::Module {
  explicit BlockImpl(const GptOptions& options)
      : heads(options.heads),
        attention_norm(register_module("attention_norm", torch::nn::LayerNorm(std::vector{options.width}))),
        qkv(register_module("qkv", torch::nn::Linear(options.width, 3 * options.width))),
        project(register_module("project", torch::nn::Linear(options.width, options.width))),
        mlp_norm(register_module("mlp_norm", torch::nn::LayerNorm(std::vector{options.width}))),
        expand(register_module("expand", torch::nn::Linear(options.width, 4 * options.width))),
        contract(register_module("contract", torch::nn::Linear(4 * options.width, options.width))),
        dropout(register_module("dropout", torch::nn::Dropout(options.dropout))) {}

  torch::Tensor forward(torch::Tensor x) {
    x = x + dropout(dense(project, attend(attention_norm(x))));
    return x + dropout(dense(contract, torch::gelu(dense(expand, mlp_norm(x)))));
  }

  torch::Tensor attend(const torch::Tensor& x) {
    const auto parts =
        dense(qkv, x).view({x.size(0), x.size(1), 3, heads, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const auto mixed =
        torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, /*is_causal=*/true);
    return mixed.transpose(1, 2).reshape(x.sizes());
  }

  std::int64_t heads;
  torch::nn::LayerNorm attention_norm;
  torch::nn::Linear qkv, project;
  torch::nn::LayerNorm mlp_norm;
  torch::nn::Linear expand, contract;
  torch::nn::Dropout dropout;
};
TORCH_MODULE(Block);

/// A decoder-only transformer whose output layer shares the token embedding.
struct GptImpl : torch::nn::Module {
  explicit GptImpl(const GptOptions& options)
      : recomputes(options.recompute),
        tokens(register_module("tokens", torch::nn::Embedding(options.vocabulary, options.width))),
        positions(register_parameter("positions", 0.02 * torch::randn({options.context, options.width}))),
        blocks(register_module("blocks", torch::nn::Sequential())),
        norm(register_module("norm", torch::nn::LayerNorm(std::vector{options.width}))) {
    torch::nn::init::normal_(tokens->weight, 0, 0.02);
    for (std::int64_t layer = 0; layer < options.layers; ++layer) blocks->push_back(Block(options));
  }

  /// From tokens [batch, time] to the next token's logits [batch, time, vocabulary].
  torch::Tensor forward(const torch::Tensor& input) {
    auto x = tokens(input) + positions.slice(0, 0, input.size(1));
    for (std::size_t layer = 0; layer < blocks->size(); ++layer) {
      const auto block = blocks->ptr<BlockImpl>(layer);
      x = recomputes ? lockstep::recompute(
                           block, [block](const auto& h) { return block->forward(h); }, x)
                     : block->forward(x);
    }
    return torch::linear(norm(x), tokens->weight);
  }

  /// The mean loss of predicting each token of `windows` [batch, time + 1] from those before it.
  torch::Tensor loss(const torch::Tensor& windows) {
    const auto logits = forward(windows.slice(1, 0, -1));
    return torch::cross_entropy_loss(logits.flatten(0, 1), windows.slice(1, 1).flatten());
  }

  bool recomputes;
  torch::nn::Embedding tokens;
  torch::Tensor positions;
  torch::nn::Sequential blocks;
  torch::nn::LayerNorm norm;
};
TORCH_MODULE(Gpt);
