#include <lockstep/checkpoint/detail/folders.hpp>
#include <lockstep/checkpoint/detail/manifest.hpp>
#include <lockstep/checkpoint/detail/store.hpp>
#include <lockstep/core/detail/file.hpp>

#include <catch2/generators/catch_generators.hpp>

#include <thread>

#include "support/errors.hpp"
#include "support/faults.hpp"
#include "support/files.hpp"

namespace store_test {
using namespace lockstep;
using detail::checkpoint_name;
using detail::CheckpointStore;
using support::Says;
using Steps = std::vector<std::int64_t>;
namespace fs = std::filesystem;

void save(CheckpointStore& store, std::int64_t step, std::optional<double> score = {},
          const std::string& bytes = "tensors") {
  store.save({.step = step, .score = score}, [&](const detail::ByteSink& sink) {
    sink(bytes.data(), 1);
    sink(bytes.data() + 1, bytes.size() - 1);
  });
}

Steps steps_in(const fs::path& directory) {
  Steps steps;
  for (const auto& checkpoint : list_checkpoints(directory)) steps.push_back(checkpoint.step);
  return steps;
}

std::set<std::string> names_in(const fs::path& directory) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(directory)) names.insert(entry.path().filename());
  names.erase(".lockstep-lock");
  names.erase(".lockstep-writer-lock");
  return names;
}

fs::path tensors_of(const support::TempDir& directory, std::int64_t step) {
  return directory / checkpoint_name(step) / "tensors.safetensors";
}

/// No std::exception, so no clean-up runs, as after a kill.
struct Killed {};

TEST_CASE("a save that fails or is killed at any file operation leaves a whole checkpoint", "[checkpoint]") {
  enum class Fault { one_error, errors_from_then_on, kill };
  const auto fault = GENERATE(Fault::one_error, Fault::errors_from_then_on, Fault::kill);
  const std::int64_t step = GENERATE(5, 10);  // Replaces the only checkpoint, or follows it.
  int failing = 0;
  for (bool reached = true; reached; ++failing) {
    CAPTURE(fault, step, failing);
    const support::TempDir directory;
    const CheckpointOptions options{.directory = directory.path(), .keep = 1};
    {
      CheckpointStore store(options);
      save(store, 5, {}, "old");
    }
    support::write_file(directory / ".lockstep-partial-step-0000000007/tensors.safetensors", "left over");

    int operations = 0;
    bool succeeded = false;
    try {
      CheckpointStore store(options, [&](std::string_view action, const fs::path& path) {
        const int index = operations++;
        if (index < failing || (index > failing && fault == Fault::one_error)) return;
        if (fault == Fault::kill) throw Killed{};
        detail::fail_on_file(action, path, ENOSPC);
      });
      save(store, step, {}, "new");
      succeeded = true;
    } catch (const FileError& error) {
      CHECK_THAT(error, Says({"No space left"}));
    } catch (const Killed&) {
      CHECK(operations == failing + 1);
    }
    reached = operations > failing;

    CheckpointStore store(options);
    const auto newest = store.open_newest(detail::verify_checkpoint);
    REQUIRE(newest);
    CHECK(newest->path == detail::checkpoint_folders(directory.path()).front().path);
    const auto bytes = support::read_file(newest->path / "tensors.safetensors");
    CAPTURE(succeeded);
    const bool is_new = succeeded || bytes == "new";
    CHECK(newest->step == (is_new ? step : 5));
    CHECK(bytes == (is_new ? "new" : "old"));
    save(store, 10, {}, "again");
    CHECK(names_in(directory.path()) == std::set{checkpoint_name(10)});
    CHECK(support::read_file(tensors_of(directory, 10)) == "again");
  }
  CHECK(failing > 15);
}

TEST_CASE("a checkpoint is on the disk before it appears, and before an older one goes", "[checkpoint]") {
  const support::TempDir directory;
  std::string log;
  CheckpointStore store({.directory = directory / "new/run", .keep = 1},
                        [&](std::string_view action, const fs::path& path) {
                          if (action != "sync" && action != "rename") return;
                          log += fmt::format("{} {}\n", action, path.filename().string());
                        });
  save(store, 1);
  log.clear();
  save(store, 2);
  CHECK(log ==
        "sync tensors.safetensors\nsync manifest.json\nsync .lockstep-partial-step-0000000002\n"
        "rename .lockstep-partial-step-0000000002\nsync run\nrename step-0000000001\n");
}

TEST_CASE("the newest checkpoints stay, and the best one across restarts", "[checkpoint]") {
  const auto [best, expected] = GENERATE(table<std::optional<Better>, Steps>(
      {{std::nullopt, {2, 4, 6, 7}}, {Better::lower, {2, 6, 7}}, {Better::higher, {4, 6, 7}}}));
  const support::TempDir directory;
  const std::optional<double> scores[] = {std::nan(""), 3, 1, 1, 9, std::nullopt, 5, 5};
  std::int64_t step = 0;
  for (const auto& score : scores) {
    CheckpointStore store({.directory = directory.path(), .keep = 2, .keep_best = best});
    save(store, step, score);
    save(store, step++);  // Keeps the score.
  }
  CHECK(steps_in(directory.path()) == expected);
  if (best) CHECK(best_checkpoint(directory.path(), *best)->step == expected[0]);
}

TEST_CASE("retention deletes only what the library wrote", "[checkpoint]") {
  const support::TempDir directory, elsewhere;
  CheckpointStore other({.directory = elsewhere.path()});
  save(other, 2);
  fs::create_directory_symlink(elsewhere / checkpoint_name(2), directory / checkpoint_name(2));
  support::write_file(directory / checkpoint_name(1) / "manifest.json", "{}");
  support::write_file(directory / "step-3/tensors.safetensors", "mine");
  support::write_file(directory / "notes.txt", "mine");
  CheckpointStore store({.directory = directory.path(), .keep = 1});
  save(store, 4);
  support::write_file(directory / checkpoint_name(4) / "sample.png", "mine");
  for (const int step : {5, 6}) save(store, step);
  CHECK(names_in(directory.path()) == std::set<std::string>{checkpoint_name(1), checkpoint_name(2), "step-3",
                                                            checkpoint_name(4), checkpoint_name(6),
                                                            "notes.txt"});
  CHECK(newest_checkpoint(elsewhere.path())->step == 2);
}

TEST_CASE("any flipped bit or missing byte makes a checkpoint damaged", "[checkpoint]") {
  const support::TempDir directory;
  CheckpointStore store({.directory = directory.path()});
  save(store, 2, 0.5);
  const auto path = directory / checkpoint_name(2) / GENERATE("manifest.json", "tensors.safetensors");
  const auto whole = support::read_file(path);
  for (std::size_t i = 0; i < whole.size(); ++i) {
    auto flipped = whole;
    flipped[i] = static_cast<char>(flipped[i] ^ (1 << i % 8));
    for (const auto& bytes : {flipped, whole.substr(0, i)}) {
      support::write_file(path, bytes);
      CHECK_THROWS_MATCHES(newest_checkpoint(directory.path()), FileError,
                           Says({"none is whole", path.string()}));
    }
  }
}

TEST_CASE("a save reads few of many pinned checkpoints, and one that is unpinned goes in time",
          "[checkpoint]") {
  const support::TempDir directory;
  CheckpointStore store({.directory = directory.path(), .keep = 1});
  const auto reads = [] {
    const auto counts = support::read_file("/proc/self/io");
    return std::stoll(counts.substr(counts.find("syscr:") + 6));
  };
  const auto pin_of = [&](int step) { return tensors_of(directory, step).parent_path() / "keep"; };
  for (int step = 1; step <= 160; ++step) {
    save(store, step);
    support::write_file(pin_of(step), "");
  }
  fs::remove(pin_of(1));
  const auto before = reads();
  for (int step = 161; step <= 190; ++step) save(store, step);
  CHECK(reads() - before < 30 * 40);
  CHECK(steps_in(directory.path()).size() == 160);
}

TEST_CASE("a damaged checkpoint is passed over, and never displaces a whole one", "[checkpoint]") {
  const support::TempDir directory;
  CheckpointStore store({.directory = directory.path(), .keep = 3});
  for (const int step : {10, 20, 30}) save(store, step, -step);
  support::write_file(tensors_of(directory, 20), "changed");
  fs::remove(tensors_of(directory, 30));
  CHECK(best_checkpoint(directory.path(), Better::lower)->step == 10);
  CHECK(store.open_newest(detail::verify_checkpoint)->step == 10);
  save(store, 15);
  CHECK(steps_in(directory.path()) == Steps{10, 15, 20, 30});
  save(store, 30);
  CHECK(steps_in(directory.path()) == Steps{10, 15, 30});
  CHECK(!newest_checkpoint(directory.path())->score);
  save(store, 40);
  CHECK(steps_in(directory.path()) == Steps{10, 15, 30, 40});  // Only the first has a score.
}

TEST_CASE("a save in the place of a damaged checkpoint that the user removed is kept", "[checkpoint]") {
  const support::TempDir directory;
  CheckpointStore store({.directory = directory.path(), .keep = 1});
  save(store, 1);
  fs::create_directory(directory / checkpoint_name(2));
  CHECK(store.open_newest(detail::verify_checkpoint)->step == 1);
  fs::remove(directory / checkpoint_name(2));
  save(store, 2);
  CHECK(steps_in(directory.path()) == Steps{2});
}

TEST_CASE("a newer format stops a resume, though an older checkpoint is whole", "[checkpoint]") {
  const support::TempDir directory;
  CheckpointStore store({.directory = directory.path()});
  save(store, 1);
  const std::string rest = "\"format\": 7}\n";
  support::write_file(directory / checkpoint_name(2) / "manifest.json",
                      detail::manifest_first_line(rest) + rest);
  CHECK_THROWS_MATCHES(store.open_newest(detail::verify_checkpoint), FileError, Says({"format 7", "1 to 2"}));
}

TEST_CASE("a save that a later checkpoint would hide is refused", "[checkpoint]") {
  const support::TempDir directory;
  CheckpointStore store({.directory = directory.path()});
  for (const std::int64_t step : {9'999'999'999, 10'000'000'000}) save(store, step);
  CHECK(newest_checkpoint(directory.path())->step == 10'000'000'000);
  CHECK_THROWS_MATCHES(save(store, 5), UsageError, Says({"step 5", "step-10000000000", "resume()"}));
}

TEST_CASE("a directory with no checkpoints has no newest and no best", "[checkpoint]") {
  const support::TempDir directory;
  for (const auto* name : {"step-", "step--000000001", "step-0000000001.", "step-0000000001.0", "steps"}) {
    fs::create_directory(directory / name);
  }
  CHECK(!newest_checkpoint(directory.path()));
  CHECK(!newest_checkpoint(directory / "absent"));
  CHECK(!best_checkpoint(directory.path(), Better::lower));
}

TEST_CASE("a second job on a directory is refused, unless the first ends in time", "[checkpoint]") {
  const support::TempDir directory;
  std::optional<CheckpointStore> first(CheckpointOptions{.directory = directory.path()});
  const CheckpointOptions impatient{.directory = directory.path(),
                                    .lock_timeout = std::chrono::milliseconds(50)};
  CHECK_THROWS_MATCHES(CheckpointStore(impatient), FileError,
                       Says({directory.path().string(), "another job", std::to_string(::getpid())}));
  const std::jthread dying([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    first.reset();
  });
  CHECK_NOTHROW(CheckpointStore({.directory = directory.path()}));
}

TEST_CASE("a checkpoint that cannot be read is not taken for damaged", "[checkpoint]") {
  const support::TempDir directory;
  CheckpointStore store({.directory = directory.path(), .keep = 2});
  for (const int step : {1, 2}) save(store, step);
  const int code = GENERATE(EACCES, ESTALE, EIO);
  const auto failing_once = [&, failed = false](const fs::path& folder, const detail::Manifest&) mutable {
    if (!std::exchange(failed, true)) detail::fail_on_file("read", folder, code);
  };
  CHECK_THROWS_MATCHES(store.open_newest(failing_once), FileError,
                       Says({checkpoint_name(2), "may be whole"}));
  save(store, 3);
  CHECK(steps_in(directory.path()) == Steps{2, 3});

  const auto manifest = directory / checkpoint_name(3) / "manifest.json";
  fs::remove(manifest);
  fs::create_symlink(manifest, manifest);
  CHECK_THROWS_MATCHES(newest_checkpoint(directory.path()), FileError, Says({"may be whole"}));
  CHECK_THROWS_AS(best_checkpoint(directory.path(), Better::lower), FileError);
}

TEST_CASE("a place that cannot hold checkpoints is refused at once", "[checkpoint]") {
  const support::TempDir directory;
  bool renames = false;
  const auto mount = [&](std::string_view action, const fs::path& path) {
    if (action == "rename" && !renames) detail::fail_on_file(action, path, ENOTSUP);
  };
  CHECK_THROWS_MATCHES(CheckpointStore({.directory = directory.path()}, mount), FileError,
                       Says({"cannot hold", "rename"}));
  CHECK(names_in(directory.path()).empty());

  renames = true;
  CheckpointStore store({.directory = directory.path()}, mount);
  save(store, 1);
  CHECK_THROWS_MATCHES(CheckpointStore({.directory = directory / checkpoint_name(1)}), OptionError,
                       Says({"itself a checkpoint"}));
  renames = false;
  CHECK_THROWS_MATCHES(save(store, 2), FileError, Says({"holds the whole checkpoint"}));
  CHECK(fs::exists(directory / ".lockstep-partial-step-0000000002/manifest.json"));
}

TEST_CASE("a file system with no locks holds checkpoints, with a warning", "[checkpoint]") {
  const support::TempDir directory;
  const support::FailingLocks failing(524);
  const auto told = support::told_by([&] {
    CheckpointStore store({.directory = directory.path()});
    save(store, 1);
  });
  CHECK_THAT(told, Says({"no locks", "524"}));
  CHECK(steps_in(directory.path()) == Steps{1});
}

}  // namespace store_test
