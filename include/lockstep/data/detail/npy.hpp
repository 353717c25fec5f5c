#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

inline constexpr std::string_view npy_magic = "\x93NUMPY";
/// The longest header that is read, with its magic and length.
inline constexpr std::int64_t npy_header_limit = 4096;

struct NpyHeader {
  std::string type;  ///< The element type as NumPy spells it: "<u2".
  bool fortran_order = false;
  std::vector<std::int64_t> shape;
  std::int64_t elements = 1;
  std::int64_t data_offset = 0;
};

/// Reads the Python dictionary at the start of a .npy file, in formats 1 to 3.
class NpyParser {
 public:
  /// `bytes` are the file's first, up to the limit; `name` is for messages.
  NpyParser(std::string_view bytes, std::string_view name) : bytes_(bytes), name_(name) {}

  NpyHeader parse() {
    expect(bytes_.starts_with(npy_magic) && bytes_.size() >= 12, "NumPy's signature");
    at_ = npy_magic.size();
    const auto version = byte(at_);
    expect(version >= 1 && version <= 3, "a format version from 1 to 3");
    at_ += 2;
    const std::size_t width = version == 1 ? 2 : 4;
    std::size_t length = 0;
    for (std::size_t i = 0; i < width; ++i) length |= byte(at_ + i) << (8 * i);
    expect(length <= bytes_.size() - at_ - width, "a header that is whole and under 4096 bytes");
    at_ += width;
    bytes_ = bytes_.substr(0, at_ + length);
    header_.data_offset = std::ssize(bytes_);

    expect(accept("{"), "'{'");
    while (!accept("}")) {
      read_entry();
      accept(",");
    }
    expect(!header_.type.empty() && has_shape_, "'descr' and 'shape' before the end");
    return header_;
  }

 private:
  void read_entry() {
    const auto key = read_string("a key");
    expect(accept(":"), "':'");
    if (key == "descr") {
      header_.type = read_string("a plain element type");
    } else if (key == "fortran_order") {
      header_.fortran_order = accept("True");
      expect(header_.fortran_order || accept("False"), "True or False");
    } else {
      expect(key == "shape" && !has_shape_ && accept("("), "'descr', 'fortran_order' or one 'shape'");
      has_shape_ = true;
      while (!accept(")")) read_dimension();
    }
  }

  void read_dimension() {
    const auto digits = bytes_.substr(at_, bytes_.find_first_not_of("0123456789", at_) - at_);
    const auto size = parse_integer<std::int64_t>(digits).value_or(-1);
    expect(size >= 0, "a dimension");
    expect(size == 0 || header_.elements <= std::numeric_limits<std::int64_t>::max() / size,
           "fewer than 2^63 elements");
    at_ += digits.size();
    header_.shape.push_back(size);
    header_.elements *= size;
    accept("L");  // Python 2 marks long integers.
    accept(",");
  }

  std::string_view read_string(std::string_view meaning) {
    expect(accept("'") || accept("\""), meaning);
    const auto end = bytes_.find(bytes_[at_ - 1], at_);
    expect(end != std::string_view::npos, "a closing quote");
    const auto text = bytes_.substr(at_, end - at_);
    at_ = end + 1;
    return text;
  }

  bool accept(std::string_view token) {
    while (at_ < bytes_.size() && (bytes_[at_] == ' ' || bytes_[at_] == '\n')) ++at_;
    if (!bytes_.substr(at_).starts_with(token)) return false;
    at_ += token.size();
    return true;
  }

  void expect(bool found, std::string_view what) const {
    require<FileError>(found, "{}, byte {}: expected {}; write the array with numpy.save", name_, at_, what);
  }

  std::size_t byte(std::size_t offset) const { return static_cast<unsigned char>(bytes_[offset]); }

  std::string_view bytes_;
  std::string_view name_;
  std::size_t at_ = 0;
  NpyHeader header_;
  bool has_shape_ = false;
};

}  // namespace lockstep::detail
