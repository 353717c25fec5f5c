#include <catch2/catch_test_macros.hpp>

#include <algorithm>
#include <regex>
#include <sstream>
#include <vector>

#include "support/process.hpp"

namespace docs_test {
using namespace support;
namespace fs = std::filesystem;

std::vector<fs::path> files_in(const fs::path& folder, const std::vector<std::string>& extensions) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(source_path(folder))) {
    if (std::ranges::count(extensions, entry.path().extension().string()) > 0) files.push_back(entry.path());
  }
  return files;
}

std::vector<fs::path> pages() {
  auto files = files_in("docs", {".md"});
  files.push_back(source_path("README.md"));
  return files;
}

std::string without_spaces(std::string text) {
  std::erase_if(text, [](char letter) { return letter == ' ' || letter == '\n'; });
  return text;
}

TEST_CASE("all C++ in the docs comes from an example or a test", "[docs]") {
  std::string compiled;
  for (const auto* folder : {"examples", "tests"}) {
    for (const auto& file : files_in(folder, {".cpp", ".hpp"})) compiled += without_spaces(read_file(file));
  }
  const std::string fence = "```cpp\n";
  for (const auto& page : pages()) {
    const auto text = read_file(page);
    for (auto start = text.find(fence); start != std::string::npos; start = text.find(fence, start)) {
      start += fence.size();
      const auto code = text.substr(start, text.find("```", start) - start);
      CAPTURE(page, code);
      CHECK((compiled.find(without_spaces(code)) != std::string::npos));
    }
  }
}

TEST_CASE("links in the docs lead to files", "[docs]") {
  const std::regex link(R"(\]\(([^)#: ]+)[)#])");
  for (const auto& page : pages()) {
    const auto text = read_file(page);
    for (std::sregex_iterator match(text.begin(), text.end(), link), end; match != end; ++match) {
      CAPTURE(page, (*match)[1].str());
      CHECK(fs::exists(page.parent_path() / (*match)[1].str()));
    }
  }
}

/// The names declared directly in `namespace lockstep`, which the format puts at the start of a line.
std::vector<std::string> public_names() {
  const std::regex type(R"(^(?:class|struct|enum class|concept|using) (\w+)(?: [{:=]| final).*)");
  const std::regex function(R"(^(?:\[\[nodiscard\]\] )?[A-Za-z][\w:<>,&* ]*[ &*](\w+)(?:\(| = ).*)");
  std::vector<std::string> names;
  for (const auto& header : files_in("include/lockstep", {".hpp"})) {
    std::istringstream lines(read_file(header));
    std::vector<std::string> open;
    for (std::string line; std::getline(lines, line);) {
      std::smatch match;
      if (line.starts_with("namespace ")) {
        open.push_back(line);
      } else if (line.starts_with("}  // namespace")) {
        open.pop_back();
      } else if (open == std::vector<std::string>{"namespace lockstep {"} && !line.starts_with("template") &&
                 (std::regex_match(line, match, type) || std::regex_match(line, match, function))) {
        names.push_back(match[1]);
      }
    }
  }
  return names;
}

TEST_CASE("every public name is in the reference and in the compatibility check", "[docs]") {
  std::string reference;
  std::string check;
  for (const auto& page : files_in("docs/reference", {".md"})) reference += read_file(page);
  for (const auto& file : files_in("tests/api", {".cpp"})) check += read_file(file);
  const auto names = public_names();
  CHECK(names.size() > 100);
  for (const auto& name : names) {
    CAPTURE(name);
    CHECK((reference.find(name) != std::string::npos));
    CHECK((check.find(name) != std::string::npos));
  }
}

}  // namespace docs_test
