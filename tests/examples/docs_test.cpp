#include <catch2/catch_test_macros.hpp>

#include <algorithm>
#include <regex>
#include <set>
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
  files.insert(files.end(), {source_path("README.md"), source_path("CHANGELOG.md")});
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

TEST_CASE("headers that the docs name exist", "[docs]") {
  std::set<std::string> headers;
  for (const auto& file : files_in("include/lockstep", {".hpp"})) {
    const auto path = file.lexically_relative(source_path("include/lockstep")).string();
    headers.insert({file.filename().string(), path, "lockstep/" + path});
  }
  const std::regex name(R"([`<]([\w/]+\.hpp)[`>])");
  for (const auto& page : pages()) {
    const auto text = read_file(page);
    for (std::sregex_iterator match(text.begin(), text.end(), name), end; match != end; ++match) {
      CAPTURE(page, (*match)[1].str());
      CHECK(headers.contains((*match)[1].str()));
    }
  }
}

}  // namespace docs_test
