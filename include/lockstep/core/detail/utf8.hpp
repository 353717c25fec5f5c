#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cwchar>
#include <locale>
#include <string>
#include <string_view>

namespace lockstep::detail {

enum class Encoding { utf8, utf16_little, utf16_big };

/// The valid start of some text.
struct DecodedText {
  std::string utf8;
  std::size_t bytes_read = 0;  ///< Fewer than were given, if the rest is not valid.
  bool cut_short = false;      ///< The rest is the beginning of a character.
};

/// Converts with the standard's facet, and not with iconv: a conda prefix replaces that header with one that
/// needs another library on the link line.
inline DecodedText decode_text(std::string_view bytes, Encoding encoding) {
  using Codec = std::codecvt<char16_t, char8_t, std::mbstate_t>;
  static const auto& codec = std::use_facet<Codec>(std::locale::classic());
  std::mbstate_t state{};
  std::u16string units(bytes.size(), u'\0');
  auto* units_end = units.data();
  auto reading = Codec::ok;
  if (encoding == Encoding::utf8) {
    const auto* in = reinterpret_cast<const char8_t*>(bytes.data());
    reading =
        codec.in(state, in, in + bytes.size(), in, units.data(), units.data() + units.size(), units_end);
  } else {
    bytes.copy(reinterpret_cast<char*>(units.data()), bytes.size());
    units_end += bytes.size() / 2;
    if (encoding == Encoding::utf16_big) {
      for (auto& unit : units) unit = std::rotl(static_cast<std::uint16_t>(unit), 8);
    }
    if (bytes.size() % 2 != 0) reading = Codec::partial;
  }

  DecodedText text{.utf8 =
                       std::string(encoding == Encoding::utf8 ? bytes.size() : bytes.size() / 2 * 3, '\0')};
  auto* out = reinterpret_cast<char8_t*>(text.utf8.data());
  auto* out_end = out;
  const char16_t* unread = nullptr;
  const auto writing =
      codec.out(state, units.data(), units_end, unread, out, out + text.utf8.size(), out_end);
  text.utf8.resize(static_cast<std::size_t>(out_end - out));
  text.bytes_read =
      encoding == Encoding::utf8 ? text.utf8.size() : 2 * static_cast<std::size_t>(unread - units.data());
  text.cut_short = writing != Codec::error && (reading == Codec::partial || unread != units_end);
  return text;
}

inline bool is_utf8(std::string_view text) { return decode_text(text, Encoding::utf8).utf8 == text; }

}  // namespace lockstep::detail
