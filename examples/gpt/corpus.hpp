#pragma once

#include <lockstep/data/in_memory.hpp>
#include <lockstep/data/text_lines.hpp>

#include <torch/torch.h>

#include <filesystem>
#include <string>

/// Windows of `context + 1` bytes from all the text, with blank lines left out.
inline lockstep::InMemory<torch::Tensor> windows_of(const lockstep::TextLines& lines, std::int64_t context) {
  std::string text;
  for (std::int64_t index = 0; index < lines.size(); ++index) text += lines.get(index) + '\n';
  if (std::ssize(text) <= context) {
    throw lockstep::FileError(
        fmt::format("--data holds {} bytes of text; give more than the context, {}", text.size(), context));
  }
  const auto bytes = torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte).clone();
  return lockstep::InMemory(bytes.unfold(0, context + 1, context));
}

/// Whether `path` is, or holds, files of tokens rather than of text.
inline bool holds_tokens(const std::filesystem::path& path) {
  for (const auto& file : lockstep::list_files(path)) {
    auto extension = file.extension().string();
    for (char& letter : extension)
      letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    if (extension == ".bin" || extension == ".npy") return true;
  }
  return false;
}
