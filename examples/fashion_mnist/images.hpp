// The four files of Fashion-MNIST, and the augmentation of its training images.
#pragma once

#include <lockstep/lockstep.hpp>

#include <torch/torch.h>
#include <zlib.h>

#include <algorithm>
#include <memory>

#include "idx.hpp"

constexpr std::int64_t image_side = 28;
constexpr std::int64_t class_count = 10;

/// Downloads differ in case, in a dot for a dash, and in whether they are unpacked.
inline std::filesystem::path find_file(const std::filesystem::path& folder, const std::string& name) {
  const auto dotted = std::string(name).replace(name.find("-idx"), 1, ".");
  for (const auto& file : lockstep::list_files(folder)) {
    auto found = file.filename().string();
    for (char& c : found) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    if (found.ends_with(".gz")) found.resize(found.size() - 3);
    if (found == name || found == dotted) return file;
  }
  throw lockstep::FileError(fmt::format("{} has no {} or {}.gz; give --data the folder of the four IDX files",
                                        folder.string(), name, name));
}

/// zlib passes a file that is not gzipped through as it is.
inline std::string read_unzipped(const std::filesystem::path& path) {
  constexpr std::size_t limit = std::size_t{1} << 30;
  const auto failure = [&](std::string_view cause) {
    return lockstep::FileError(fmt::format("cannot read {}: {}", path.string(), cause));
  };
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw failure(std::generic_category().message(errno));
  std::string bytes;
  char chunk[1 << 16];
  for (int count = 0; (count = gzread(file.get(), chunk, sizeof chunk)) > 0;) {
    bytes.append(chunk, static_cast<std::size_t>(count));
    if (bytes.size() > limit) throw failure("it holds more than 1 GiB");
  }
  int status = Z_OK;
  gzerror(file.get(), &status);
  if (status != Z_OK) throw failure(fmt::format("it is damaged or cut short after {} bytes", bytes.size()));
  return bytes;
}

inline torch::Tensor read_idx(const std::filesystem::path& path, std::size_t dimensions) {
  const auto bytes = read_unzipped(path);
  const auto idx = parse_idx(bytes, dimensions, path.string());
  auto tensor = torch::empty(idx.shape, torch::kUInt8);
  std::ranges::copy(idx.values, tensor.data_ptr<std::uint8_t>());
  return tensor;
}

/// Images of bytes and their labels. `part` is "train" or "t10k".
inline std::pair<torch::Tensor, torch::Tensor> read_part(const std::filesystem::path& folder,
                                                         const std::string& part) {
  const auto images_file = find_file(folder, part + "-images-idx3-ubyte");
  const auto labels_file = find_file(folder, part + "-labels-idx1-ubyte");
  const auto images = read_idx(images_file, 3);
  const auto labels = read_idx(labels_file, 1).to(torch::kLong);
  if (!images.sizes().equals({labels.size(0), image_side, image_side})) {
    throw lockstep::FileError(
        fmt::format("{} has shape {}; expected a 28 x 28 image for each of the {} labels",
                    images_file.string(), c10::str(images.sizes()), labels.size(0)));
  }
  if (const auto highest = labels.max().item<std::int64_t>(); highest >= class_count) {
    throw lockstep::FileError(fmt::format("{}: label {} is {}; expected 0 to 9", labels_file.string(),
                                          labels.argmax().item<std::int64_t>(), highest));
  }
  return {images, labels};
}

/// Shifts each image by up to a pixel and mirrors half of them, anew in every epoch.
class AugmentedImages {
 public:
  explicit AugmentedImages(const std::pair<torch::Tensor, torch::Tensor>& part)
      : padded_(torch::constant_pad_nd(part.first, {1, 1, 1, 1})), labels_(part.second) {}

  std::int64_t size() const { return labels_.size(0); }

  std::pair<torch::Tensor, torch::Tensor> get(std::int64_t index, at::Generator& generator) const {
    const auto choice = torch::randint(3 * 3 * 2, {}, generator).item<std::int64_t>();
    const auto image = padded_[index].narrow(0, choice % 3, image_side).narrow(1, choice / 3 % 3, image_side);
    return {choice < 9 ? image : image.flip(1), labels_[index]};
  }

 private:
  torch::Tensor padded_;
  torch::Tensor labels_;
};
