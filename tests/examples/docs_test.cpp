#include <catch2/catch_test_macros.hpp>

#include <algorithm>
#include <regex>
#include <set>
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

struct PublicNames {
  std::set<std::string> free;     ///< Declared directly in `namespace lockstep`.
  std::set<std::string> members;  ///< Public functions and fields, and enumerators that have a line each.
};

/// Relies on the format, which indents the members of a class by two spaces and nothing in a namespace.
void add_public_names(const fs::path& header, PublicNames& names) {
  static const std::regex type(R"(^(class|struct|enum class|concept|using) (\w+)(?: [{:=]| final).*)");
  static const std::regex declared(
      R"(^(?:\[\[nodiscard\]\] )?[A-Za-z][\w:<>,&* ]*[ &*](\w+)(?:\(| = |\{|;).*)");
  static const std::regex enumerator(R"(^(\w+)(?: = \d+)?,.*)");
  static const std::regex no_name(R"(^(template|friend|requires|using|class|struct) .*|.*\boperator.*)");
  std::istringstream lines(read_file(header));
  bool in_detail = false;
  bool in_public_part = false;
  for (std::string line; std::getline(lines, line);) {
    std::smatch match;
    if (line.ends_with("namespace detail {") || line.ends_with("// namespace detail"))
      in_detail = line.ends_with('{');
    if (line == " public:" || line == " private:" || line == " protected:" || line == "};")
      in_public_part = line == " public:";
    if (in_detail) continue;
    if (std::regex_match(line, match, type)) {
      names.free.insert(match[2]);
      in_public_part = match[1] != "class" && line.ends_with('{');
    } else if (const auto indent = line.find_first_not_of(' ');
               indent == 0 || (indent == 2 && in_public_part)) {
      const auto code = line.substr(indent, line.find("  ///") - indent);
      if (std::regex_match(code, no_name) || code.starts_with("namespace")) continue;
      if (std::regex_match(code, match, declared) || std::regex_match(code, match, enumerator)) {
        (indent == 0 ? names.free : names.members).insert(match[1]);
      }
    }
  }
}

/// The whole identifiers in the parts of a text that `part` captures.
void add_words(const std::string& text, const std::regex& part, std::set<std::string>& words) {
  static const std::regex word(R"(\w+)");
  for (std::sregex_iterator match(text.begin(), text.end(), part), end; match != end; ++match) {
    const auto code = (*match)[1].str();
    for (std::sregex_iterator each(code.begin(), code.end(), word); each != end; ++each)
      words.insert(each->str());
  }
}

TEST_CASE("every public name is in the reference and in the compatibility check", "[docs]") {
  PublicNames names;
  for (const auto& header : files_in("include/lockstep", {".hpp"})) {
    if (*header.lexically_relative(source_path("include/lockstep")).begin() != "detail")
      add_public_names(header, names);
  }
  std::set<std::string> in_reference;
  std::set<std::string> in_check;
  const std::regex backticks("`([^`\n]+)`");
  const std::regex outside_strings_and_comments(R"re("[^"\n]*"|//.*|#include.*|(\w+))re");
  for (const auto& page : files_in("docs/reference", {".md"}))
    add_words(read_file(page), backticks, in_reference);
  for (const auto& file : files_in("tests/api", {".cpp"}))
    add_words(read_file(file), outside_strings_and_comments, in_check);

  CHECK(names.free.size() > 100);
  CHECK(names.members.size() > 200);
  for (const auto& name : names.free) {
    CAPTURE(name);
    CHECK(in_reference.contains(name));
    CHECK(in_check.contains(name));
  }
  for (const auto& name : names.members) {
    CAPTURE(name);
    CHECK(in_reference.contains(name));
  }
}

}  // namespace docs_test
