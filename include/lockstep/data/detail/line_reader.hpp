#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/utf8.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/detail/file_offsets.hpp>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep::detail {

inline constexpr std::size_t line_bytes_limit = std::size_t{1} << 28;

/// By the byte order mark in a file's first two bytes.
inline Encoding detect_encoding(std::string_view head) {
  if (head.starts_with("\xff\xfe")) return Encoding::utf16_little;
  return head.starts_with("\xfe\xff") ? Encoding::utf16_big : Encoding::utf8;
}

/// Yields the lines that are not blank, as UTF-8 with no byte order mark. LF, CRLF and CR all end a line.
class LineReader {
 public:
  /// Some of the bytes from an offset on, valid until the next call; none at the end.
  using Read = std::function<std::string_view(std::int64_t offset)>;

  /// `name` is for messages.
  LineReader(Read read, Encoding encoding, std::string name, TextPosition start = {})
      : read_(std::move(read)), encoding_(encoding), name_(std::move(name)), position_(start) {}

  /// False at the end of the text.
  bool next(std::string& line) {
    constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
    constexpr std::string_view blank = " \t\f\v\x1a";  // The last is the DOS end of file.
    while (!at_end()) {
      line_start_ = position_;
      const auto terminator = read_line();
      line = decode_line(terminator.has_value());
      if (terminator == '\0') {
        reject(bytes_.size(),
               "a zero byte, as in binary data, UTF-32 or unmarked UTF-16; convert it to UTF-8");
      }
      const bool ends_crlf =
          std::exchange(after_return_, terminator == '\r') && terminator == '\n' && bytes_.empty();
      if (!ends_crlf) ++position_.line;
      // Files that were joined have marks at the starts of later lines too.
      while (line.starts_with(byte_order_mark)) line.erase(0, byte_order_mark.size());
      if (line.find_first_not_of(blank) != std::string::npos) return true;
    }
    return false;
  }

  /// Of the line that next() returned.
  TextPosition line_start() const { return line_start_; }

 private:
  bool at_end() {
    if (chunk_.empty()) chunk_ = read_(position_.byte);
    return chunk_.empty();
  }

  /// Reads into `bytes_` up to the next LF, CR or zero, and returns which it was. Nothing at the end of the
  /// text.
  std::optional<char> read_line() {
    const std::size_t width = encoding_ == Encoding::utf8 ? 1 : 2;
    const std::size_t low = encoding_ == Encoding::utf16_big ? 1 : 0;
    bytes_.clear();
    while (!at_end()) {
      bytes_ += chunk_.front();
      chunk_.remove_prefix(1);
      ++position_.byte;
      if ((bytes_.size() & (width - 1)) != 0) continue;
      const auto* unit = &bytes_[bytes_.size() - width];
      const char code = unit[low];
      if ((code == '\n' || code == '\r' || code == '\0') && (width == 1 || unit[1 - low] == '\0')) {
        bytes_.erase(bytes_.size() - width);
        return code;
      }
      if (bytes_.size() > width * line_bytes_limit)
        reject(bytes_.size(), "the line is longer than 256 MiB; break it up");
    }
    return std::nullopt;
  }

  std::string decode_line(bool terminated) const {
    auto text = decode_text(bytes_, encoding_);
    if (text.bytes_read == bytes_.size()) return std::move(text.utf8);
    reject(
        text.bytes_read,
        text.cut_short && !terminated
            ? "the text ends within a character; the file is cut short or is not UTF-8"
        : encoding_ == Encoding::utf8
            ? "this is not UTF-8; unpack the file if it is compressed, or convert it, as with iconv -t UTF-8"
            : "half of a UTF-16 surrogate pair; convert the file to UTF-8");
  }

  [[noreturn]] void reject(std::size_t offset_in_line, std::string_view cause) const {
    fail<FileError>("{}, line {} (byte {}): {}", name_, line_start_.line,
                    line_start_.byte + static_cast<std::int64_t>(offset_in_line), cause);
  }

  Read read_;
  Encoding encoding_;
  std::string name_;
  TextPosition position_;
  TextPosition line_start_;
  std::string_view chunk_;
  std::string bytes_;  ///< Of the current line, as they are in the file.
  bool after_return_ = false;
};

}  // namespace lockstep::detail
