#pragma once

#include <lockstep/core/error.hpp>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep::detail {

inline constexpr std::size_t line_bytes_limit = std::size_t{1} << 28;

enum class Encoding { utf8, utf16_little, utf16_big };

/// By the byte order mark in a file's first two bytes.
inline Encoding detect_encoding(std::string_view head) {
  if (head.starts_with("\xff\xfe")) return Encoding::utf16_little;
  return head.starts_with("\xfe\xff") ? Encoding::utf16_big : Encoding::utf8;
}

/// Where a line begins.
struct TextPlace {
  std::int64_t byte = 0;
  std::int64_t line = 1;
};

/// Yields the lines that are not blank, as UTF-8 with no byte order mark. LF, CRLF and CR all end a line.
class LineReader {
 public:
  /// Some of the bytes from an offset on, valid until the next call; none at the end.
  using Read = std::function<std::string_view(std::int64_t offset)>;

  /// `name` is for messages.
  LineReader(Read read, Encoding encoding, std::string name, TextPlace start = {})
      : read_(std::move(read)), encoding_(encoding), name_(std::move(name)), place_(start) {}

  /// False at the end of the text.
  bool next(std::string& line) {
    constexpr char32_t byte_order_mark = 0xfeff;
    line.clear();
    line_start_ = place_;
    bool blank = true;
    while (const auto character = read_character()) {
      const bool ends_crlf = std::exchange(after_return_, *character == '\r') && *character == '\n';
      if (*character == '\n' || *character == '\r') {
        if (!ends_crlf) ++place_.line;
        if (!blank) return true;
        line.clear();
        line_start_ = place_;
      } else if (*character != byte_order_mark || !line.empty()) {  // Joined files have marks inside.
        blank = blank && is_blank(*character);
        append_utf8(line, *character);
        if (line.size() > line_bytes_limit) reject("the line is longer than 256 MiB; break it up");
      }
    }
    return !blank;
  }

  /// Of the line that next() returned.
  TextPlace line_start() const { return line_start_; }

 private:
  static bool is_blank(char32_t c) {
    constexpr char32_t dos_end_of_file = 0x1a;
    return c == ' ' || c == '\t' || c == '\f' || c == '\v' || c == dos_end_of_file;
  }
  static bool is_surrogate(char32_t c) { return c >= 0xd800 && c < 0xe000; }

  static void append_utf8(std::string& text, char32_t c) {
    if (c < 0x80) return text.push_back(static_cast<char>(c));
    int following = c < 0x800 ? 1 : c < 0x10000 ? 2 : 3;
    text.push_back(static_cast<char>((0xff80U >> following) | (c >> (6 * following))));
    while (following-- > 0) text.push_back(static_cast<char>(0x80U | ((c >> (6 * following)) & 0x3fU)));
  }

  bool at_end() {
    if (chunk_.empty()) chunk_ = read_(place_.byte);
    return chunk_.empty();
  }

  char32_t read_byte() {
    if (at_end()) reject("the text ends within a character; the file is cut short or is not UTF-8");
    const auto byte = static_cast<unsigned char>(chunk_.front());
    chunk_.remove_prefix(1);
    ++place_.byte;
    return byte;
  }

  std::optional<char32_t> read_character() {
    if (at_end()) return std::nullopt;
    character_start_ = place_.byte;
    const auto character = encoding_ == Encoding::utf8 ? read_utf8() : read_utf16();
    if (character == 0)
      reject("a zero byte, as in binary data, UTF-32 or unmarked UTF-16; convert it to UTF-8");
    return character;
  }

  char32_t read_utf8() {
    const auto lead = read_byte();
    if (lead < 0x80) return lead;
    const int following = lead < 0xe0 ? 1 : lead < 0xf0 ? 2 : 3;
    bool valid = lead >= 0xc2 && lead <= 0xf4;
    char32_t c = lead & (0x3fU >> following);
    for (int i = 0; valid && i < following; ++i) {
      const auto byte = read_byte();
      valid = (byte & 0xc0U) == 0x80;
      c = (c << 6) | (byte & 0x3fU);
    }
    constexpr char32_t least[] = {0, 0x80, 0x800, 0x10000};
    if (!valid || c < least[following] || c > 0x10ffff || is_surrogate(c)) {
      reject("this is not UTF-8; unpack the file if it is compressed, or convert it, as with iconv -t UTF-8");
    }
    return c;
  }

  char32_t read_utf16() {
    const auto read_unit = [&]() -> char32_t {
      const auto first = read_byte();
      const auto second = read_byte();
      return encoding_ == Encoding::utf16_big ? (first << 8) | second : (second << 8) | first;
    };
    const auto high = read_unit();
    if (!is_surrogate(high)) return high;
    const auto low = high < 0xdc00 ? read_unit() : 0;
    if (!is_surrogate(low) || low < 0xdc00)
      reject("half of a UTF-16 surrogate pair; convert the file to UTF-8");
    return 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00);
  }

  [[noreturn]] void reject(std::string_view cause) const {
    fail<FileError>("{}, line {} (byte {}): {}", name_, place_.line, character_start_, cause);
  }

  Read read_;
  Encoding encoding_;
  std::string name_;
  TextPlace place_;
  TextPlace line_start_;
  std::int64_t character_start_ = 0;
  std::string_view chunk_;
  bool after_return_ = false;
};

}  // namespace lockstep::detail
