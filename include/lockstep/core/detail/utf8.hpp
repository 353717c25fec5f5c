#pragma once

#include <lockstep/core/detail/require.hpp>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep::detail {

// The C library's iconv, bound by its symbols. A conda prefix hides <iconv.h> behind a header that needs
// another library on the link line.
extern "C" void* libc_iconv_open(const char* to, const char* from) asm("iconv_open");
extern "C" std::size_t libc_iconv(void*, char** in, std::size_t* in_left, char** out,
                                  std::size_t* out_left) asm("iconv");
extern "C" int libc_iconv_close(void*) asm("iconv_close");

enum class Encoding { utf8, utf16_little, utf16_big };

/// The longest valid start of some bytes, as UTF-8.
struct DecodedText {
  std::string utf8;
  bool cut_short = false;  ///< True if the remaining bytes are the beginning of a character.
};

class Converter {
 public:
  Converter(const char* to, const char* from) : handle_(libc_iconv_open(to, from)) {
    require<Error>(reinterpret_cast<std::intptr_t>(handle_) != -1,
                   "lockstep: iconv cannot convert {} to {}; install the C library's gconv modules", from,
                   to);
  }
  Converter(const Converter&) = delete;
  Converter& operator=(const Converter&) = delete;
  ~Converter() { libc_iconv_close(handle_); }

  void* handle() const { return handle_; }

 private:
  void* handle_;
};

inline DecodedText decode_text(std::string_view bytes, Encoding encoding) {
  // UTF-8 is converted only to be checked: from UTF-8 to itself, iconv lets numbers beyond Unicode through.
  thread_local const Converter converters[] = {
      {"UTF-16LE", "UTF-8"}, {"UTF-8", "UTF-16LE"}, {"UTF-8", "UTF-16BE"}};
  std::string converted(2 * bytes.size(), '\0');
  auto* in = const_cast<char*>(bytes.data());
  auto* out = converted.data();
  auto in_left = bytes.size();
  auto out_left = converted.size();
  if (!bytes.empty())
    libc_iconv(converters[static_cast<int>(encoding)].handle(), &in, &in_left, &out, &out_left);
  const bool cut_short = in_left > 0 && errno == EINVAL;
  if (encoding == Encoding::utf8) return {std::string(bytes.substr(0, bytes.size() - in_left)), cut_short};
  converted.resize(converted.size() - out_left);
  return {std::move(converted), cut_short};
}

inline bool is_utf8(std::string_view text) {
  return decode_text(text, Encoding::utf8).utf8.size() == text.size();
}

}  // namespace lockstep::detail
