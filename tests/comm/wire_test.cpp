#include <lockstep/comm/detail/wire.hpp>

#include <catch2/catch_test_macros.hpp>

#include <array>

namespace wire_test {
using namespace lockstep::detail;
using namespace std::string_literals;

struct Message {
  enum class Kind { plain, urgent };
  Kind kind = Kind::plain;
  std::array<std::int64_t, 2> counts{};
  std::vector<std::pair<std::string, std::vector<double>>> rows{};

  void fields(auto&& field) {
    field("kind", kind);
    field("counts", counts);
    field("rows", rows);
  }
  bool operator==(const Message&) const = default;
};

TEST_CASE("nested values come back from their encoding, with any bytes in their text", "[comm]") {
  const std::vector<Message> messages{{Message::Kind::urgent, {-1, 7}, {{"a\0b\n"s, {0.5, -2}}, {"", {}}}},
                                      {}};
  const auto bytes = encode(messages);
  CHECK(decode<std::vector<Message>>(bytes) == messages);
  for (std::size_t size = 0; size < bytes.size(); ++size)
    CHECK_THROWS_AS(decode<std::vector<Message>>(bytes.substr(0, size)), lockstep::GroupError);
}

}  // namespace wire_test
