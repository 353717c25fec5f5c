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

/// What ends the lines of a file that begins with `head`: CR if there is one and no LF but a last, and else
/// LF.
inline char line_end_in(std::string_view head, Encoding encoding) {
  auto text = decode_text(head, encoding).utf8;
  if (text.ends_with('\n')) text.pop_back();
  const auto first_return = text.find('\r');
  return text.find('\n') == text.npos && first_return != text.npos && first_return + 1 < text.size() ? '\r'
                                                                                                     : '\n';
}

struct TextFormat {
  Encoding encoding = Encoding::utf8;
  char line_end = '\n';

  TextFormat() = default;
  explicit TextFormat(std::string_view head)
      : encoding(declared_encoding(head)), line_end(line_end_in(head, encoding)) {}
};

/// A line of UTF-8 without its marks and its ends. Empty if it is blank.
inline std::string_view content_of(std::string_view line) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  constexpr std::string_view blank = " \t\f\v\r\n\x1a";  // The last is the DOS end of file.
  while (line.starts_with('\r') || line.starts_with('\n')) line.remove_prefix(1);
  while (line.ends_with('\r') || line.ends_with('\n')) line.remove_suffix(1);
  // Files that were joined have marks at the starts of later lines too.
  while (line.starts_with(byte_order_mark)) line.remove_prefix(byte_order_mark.size());
  return line.find_first_not_of(blank) == line.npos ? std::string_view() : line;
}

/// Yields the lines that are not blank, as UTF-8 with no byte order mark and no CR or LF at either end.
class LineReader {
 public:
  /// Gives the bytes from an offset on: at least four, unless the text ends. They are valid until the next
  /// call.
  using Read = std::function<std::string_view(std::int64_t offset)>;

  /// `name` is for messages.
  LineReader(Read read, TextFormat format, std::string name, TextPosition start = {})
      : read_(std::move(read)),
        encoding_(format.encoding),
        line_end_(format.line_end),
        name_(std::move(name)),
        position_(start) {}

  /// False at the end of the text.
  bool next(std::string& line) {
    while (decode_more()) {
      line_start_ = position_;
      read_line(line);
      if (std::ranges::count(line, '\0') >= std::max<std::ptrdiff_t>(2, std::ssize(line) / 4))
        reject("many zero bytes, as in binary data, UTF-32 or unmarked UTF-16; convert it to UTF-8");
      ++position_.line;
      const auto text = content_of(line);
      if (text.empty()) continue;
      if (text.size() < line.size()) line = std::string(text);
      return true;
    }
    return false;
  }

  /// Where the line that next() returned begins.
  TextPosition line_start() const { return line_start_; }
  /// Where it ends.
  std::int64_t bytes_read() const { return position_.byte; }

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

  /// With its end.
  void read_line(std::string& line) {
    line.clear();
    while (!line.ends_with(line_end_) && decode_more()) {
      const auto end = text_.find(line_end_, used_);
      line += take((end == text_.npos ? text_.size() : end + 1) - used_);
      if (line.size() > line_bytes_limit) reject("the line is longer than 256 MiB; break it up");
    }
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
  char line_end_;
  std::string name_;
  TextPosition position_;
  TextPosition line_start_;
  std::string text_;  ///< The latest piece of the file, as UTF-8.
  std::size_t used_ = 0;
};

}  // namespace lockstep::detail
