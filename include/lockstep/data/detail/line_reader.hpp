#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/utf8.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/detail/file_offsets.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep::detail {

inline constexpr std::size_t line_bytes_limit = std::size_t{1} << 28;

/// The encoding that a file declares with a byte order mark, or else UTF-8.
inline Encoding declared_encoding(std::string_view head) {
  if (head.starts_with("\xff\xfe")) return Encoding::utf16_little;
  return head.starts_with("\xfe\xff") ? Encoding::utf16_big : Encoding::utf8;
}

/// Yields the lines that are not blank, as UTF-8 with no byte order mark. LF, CRLF and CR all end a line.
class LineReader {
 public:
  /// Gives the bytes from an offset on: at least four, unless the text ends. They are valid until the next
  /// call.
  using Read = std::function<std::string_view(std::int64_t offset)>;

  /// `name` is for messages.
  LineReader(Read read, Encoding encoding, std::string name, TextPosition start = {})
      : read_(std::move(read)), encoding_(encoding), name_(std::move(name)), position_(start) {}

  /// False at the end of the text.
  bool next(std::string& line) {
    constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
    constexpr std::string_view blank = " \t\f\v\x1a";  // The last is the DOS end of file.
    while (decode_more()) {
      line_start_ = position_;
      const char terminator = read_line(line);
      const bool ends_crlf =
          std::exchange(after_return_, terminator == '\r') && terminator == '\n' && line.empty();
      if (!ends_crlf) ++position_.line;
      // Files that were joined have marks at the starts of later lines too.
      while (line.starts_with(byte_order_mark)) line.erase(0, byte_order_mark.size());
      if (line.find_first_not_of(blank) != std::string::npos) return true;
    }
    return false;
  }

  /// Where the line that next() returned begins.
  TextPosition line_start() const { return line_start_; }

 private:
  /// Decodes the next piece of the file once the last one is used up. False at the end.
  bool decode_more() {
    if (used_ < text_.size()) return true;
    const auto bytes = read_(position_.byte);
    if (bytes.empty()) return false;
    auto [text, cut_short] = decode_text(bytes, encoding_);
    if (text.empty()) {
      reject(cut_short ? "the text ends within a character; the file is cut short or is not UTF-8"
             : encoding_ == Encoding::utf8 ? "this is not UTF-8; unpack the file if it is compressed, or "
                                             "convert it, as with iconv -t UTF-8"
                                           : "half of a UTF-16 surrogate pair; convert the file to UTF-8");
    }
    text_ = std::move(text);
    used_ = 0;
    return true;
  }

  /// Returns the LF or CR that ends the line, or 0 at the end of the text.
  char read_line(std::string& line) {
    line.clear();
    while (decode_more()) {
      const auto rest = std::string_view(text_).substr(used_);
      const auto end = std::ranges::find_if(rest, [](char c) { return c == '\n' || c == '\r' || c == '\0'; });
      line += take(static_cast<std::size_t>(end - rest.begin()));
      if (line.size() > line_bytes_limit) reject("the line is longer than 256 MiB; break it up");
      if (end == rest.end()) continue;
      if (*end == '\0')
        reject("a zero byte, as in binary data, UTF-32 or unmarked UTF-16; convert it to UTF-8");
      return take(1).front();
    }
    return '\0';
  }

  /// Takes `count` bytes of the decoded text, and moves the position past their bytes in the file.
  std::string_view take(std::size_t count) {
    const auto piece = std::string_view(text_).substr(std::exchange(used_, used_ + count), count);
    if (encoding_ == Encoding::utf8) {
      position_.byte += std::ssize(piece);
    } else {
      for (const unsigned char byte : piece)
        position_.byte += byte >= 0xF0 ? 4 : (byte & 0xC0) != 0x80 ? 2 : 0;
    }
    return piece;
  }

  [[noreturn]] void reject(std::string_view cause) const {
    fail<FileError>("{}, line {} (byte {}): {}", name_, position_.line, position_.byte, cause);
  }

  Read read_;
  Encoding encoding_;
  std::string name_;
  TextPosition position_;
  TextPosition line_start_;
  std::string text_;  ///< The latest piece of the file, as UTF-8.
  std::size_t used_ = 0;
  bool after_return_ = false;
};

}  // namespace lockstep::detail
