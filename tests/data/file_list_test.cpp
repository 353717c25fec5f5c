#include <lockstep/data/detail/token_formats.hpp>
#include <lockstep/data/file_list.hpp>
#include <lockstep/data/text_lines.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "data/npy_bytes.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"

namespace file_list_test {
using namespace lockstep;
using namespace std::string_literals;
using support::npy_header;
using support::Says;
using Texts = std::vector<std::string>;
namespace fs = std::filesystem;

Texts listed(const fs::path& root, const Texts& extensions) {
  Texts names;
  for (const auto& file : list_files(root, extensions)) names.push_back(file.lexically_relative(root));
  return names;
}

TEST_CASE("files are listed in the order of their bytes, without strays", "[data]") {
  const support::TempDir root;
  for (const auto* name : {"b.txt", "é.txt", "a/10.txt", "a/9.TXT", "B.Txt", "a.txt", ".DS_Store", "._b.txt",
                           ".cache/c.txt", "README.md", "b.txt~", "txt"}) {
    support::write_file(root / name, "x");
  }
  CHECK(listed(root.path(), {".txt"}) == Texts{"B.Txt", "a.txt", "a/10.txt", "a/9.TXT", "b.txt", "é.txt"});
  CHECK(listed(root.path(), {"MD"}) == Texts{"README.md"});
  CHECK(list_files(root.path()).size() == 9);
  CHECK(list_files(root / "README.md", {".txt"}) == std::vector{root / "README.md"});
  CHECK_THROWS_MATCHES(list_files(root.path(), {".bin"}), FileError, Says({root.path().native(), ".bin"}));
  CHECK_THROWS_MATCHES(list_files(root / "gone"), FileError, Says({"gone", "No such file"}));
}

TEST_CASE("links are followed, and neither loops nor second names repeat a file", "[data]") {
  const support::TempDir root;
  for (const auto* name : {"data/m.txt", "data/sub/n.txt", "blob", "elsewhere/o.txt"})
    support::write_file(root / name, "x");
  fs::create_symlink("m.txt", root / "data/latest.txt");
  fs::create_symlink("../blob", root / "data/z.txt");
  fs::create_symlink("nowhere", root / "data/stale.log");
  fs::create_directory_symlink("../elsewhere", root / "data/more");
  fs::create_directory_symlink("sub", root / "data/alias");
  fs::create_directory_symlink("..", root / "data/sub/up");
  fs::create_directory_symlink("data", root / "link");
  CHECK(listed(root / "link", {".txt"}) == Texts{"m.txt", "more/o.txt", "sub/n.txt", "z.txt"});

  fs::create_symlink("nowhere", root / "data/broken.txt");
  CHECK_THROWS_MATCHES(list_files(root / "data", {".txt"}), FileError, Says({"broken.txt", "link"}));
}

TEST_CASE("readers take patterns and lists, and say which files they took and left", "[data]") {
  const support::TempDir root;
  for (const auto* name : {"train_0.jsonl", "train_1.jsonl", "train_2.jsonl.gz", "val_0.jsonl", "README.txt"})
    support::write_file(root / name, name);
  const TextLines training(root / "train_*");
  CHECK(training.size() == 2);
  CHECK_THAT(training.shards().origin().files,
             Says({"2 files", "train_0.jsonl, train_1.jsonl", "leaving out train_2.jsonl.gz"}));
  CHECK_THAT(TextLines(root.path()).shards().origin().files, Says({"4 files", "README.txt", "val_0.jsonl"}));
  const TextLines listed({root / "val_0.jsonl", root / "train_0.jsonl"});
  CHECK(Texts{listed.get(0), listed.get(1)} == Texts{"val_0.jsonl", "train_0.jsonl"});
  CHECK_THROWS_MATCHES(TextLines(root / "test_*"), FileError, Says({"test_*", "pattern"}));
}

}  // namespace file_list_test
