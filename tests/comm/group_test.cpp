#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/launch.hpp>

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace group_test {
using namespace lockstep;
using support::error_of;
using support::Json;
using support::Says;

std::vector<double> values_of(const at::Tensor& tensor) {
  const auto flat = tensor.detach().to(at::kCPU, at::kDouble).contiguous();
  return {flat.const_data_ptr<double>(), flat.const_data_ptr<double>() + flat.numel()};
}

Json use_tensors(const Group& group) {
  const auto rank = group.rank();
  const auto floats = at::TensorOptions(group.device()).dtype(at::kFloat);
  Json result;
  for (const auto type : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf, at::kLong, at::kShort}) {
    for (const auto reduce : {Reduce::sum, Reduce::min, Reduce::max}) {
      const auto tensor = at::full({}, rank + 1, floats.dtype(type));
      group.all_reduce(tensor, reduce);
      result["reduced"][c10::toString(type)].push_back(tensor.item<int>());
    }
  }
  const auto grid = at::arange(4, floats).view({2, 2}) * (rank + 1);
  group.all_reduce(grid.select(1, 1));
  result["column"] = values_of(grid.select(1, 1));
  result["other column"] = values_of(grid.select(1, 0) / (rank + 1));
  group.all_reduce(at::empty({0}, floats));

  const auto parameter = (at::arange(4, floats) + rank).view({2, 2}).t().requires_grad_();
  group.broadcast(parameter, group.size() - 1);
  result["parameter"] = values_of(parameter - (group.size() - 1));
  const auto flag = at::full({1}, rank == 0, floats.dtype(at::kBool));
  group.broadcast(flag);
  result["flag"] = flag.item<bool>();

  const auto rows = group.all_gather(at::full({rank, 2}, rank, floats));
  result["rows"] = values_of(rows);
  result["row shape"] = rows.sizes().vec();
  result["no rows"] = group.all_gather(at::empty({0, 3}, floats)).sizes().vec();
  result["scalars"] = values_of(group.all_gather(at::full({}, rank, at::kLong)));
  return result;
}

const support::RankProgram unusual_types("group: unusual types", [](Group& group, const Json&) {
  Json seen;
  for (const auto reduce : {Reduce::sum, Reduce::min, Reduce::max}) {
    for (const auto type : {at::kUInt16, at::kUInt32, at::kFloat8_e4m3fn}) {
      const auto tensor = at::full({}, group.rank() + 1).to(type);
      group.all_reduce(tensor, reduce);
      seen.push_back(tensor.to(at::kFloat).item<float>());
    }
    const auto wide = at::full({1}, group.is_main() ? -2 : 1, at::kLong).view(at::kUInt64);
    group.all_reduce(wide, reduce);
    seen.push_back(wide.view(at::kLong).item<std::int64_t>());
  }
  seen.push_back(group.broadcast(std::string(5000, static_cast<char>('a' + group.rank())), 1) ==
                 std::string(5000, 'b'));
  return seen;
});

TEST_CASE("types that the backends lack are reduced, and a long value is broadcast", "[comm]") {
  for (const auto& seen : unusual_types.run(2))
    CHECK(seen == Json{3, 3, 3, -1, 1, 1, 1, 1, 2, 2, 2, -2, true});
}

Json use_values(const Group& group) {
  const auto rank = group.rank();
  const auto long_texts = group.all_gather(std::string(rank * 5000UL, 'x'));
  return {{"sum", group.all_reduce(rank == 0 ? 1e16 : 1.0)},
          {"min", group.all_reduce(rank - 1, Reduce::min)},
          {"nan", std::isnan(group.all_reduce(rank == group.size() - 1 ? NAN : 1.0F, Reduce::max))},
          {"seed", group.broadcast(~std::uint64_t{0} - rank)},
          {"text", group.broadcast(fmt::format("from {}", rank), group.size() - 1)},
          {"lists", group.all_gather(std::vector<int>(rank, rank))},
          {"longest", long_texts.back() == std::string((group.size() - 1) * 5000UL, 'x')}};
}

Json use_step_channel(const Group& group) {
  auto& channel = lockstep::detail::step_channel(group);
  const auto floats = at::TensorOptions(group.device()).dtype(at::kFloat);
  const auto rank = group.rank();
  const auto sum = at::full({2}, rank, floats);
  const auto copy = at::full({1}, rank, floats);
  const auto all = at::arange(3, floats) * (rank + 1);
  // Rank r gets r elements from each of ranks 1 and 2. Rank 0 neither sends nor gets any.
  const auto sent = at::full({rank == 0 ? 0 : 3}, rank, floats);
  const auto received = at::empty({2L * rank}, floats);
  std::vector<lockstep::detail::Pending> pending(1);
  pending.push_back(channel.all_reduce(sum));
  pending.push_back(channel.broadcast(copy, 1));
  pending.push_back(channel.all_gather(all, all.narrow(0, rank, 1)));
  pending.push_back(
      channel.all_to_all(received, sent, {0, rank, rank}, {0, rank == 0 ? 0 : 1, rank == 0 ? 0 : 2}));
  group.barrier();
  for (auto& collective : pending) collective.wait();
  return {values_of(sum), values_of(copy), values_of(all), values_of(received)};
}

Json make_mistakes(const Group& group) {
  const bool odd = group.rank() == 1;
  lockstep::detail::note_step(group, 7);
  return {
      {"shape", error_of<GroupError>([&] { group.all_reduce(at::ones({odd ? 400 : 3}, group.device())); })},
      {"kind", error_of<GroupError>([&] { odd ? group.barrier() : static_cast<void>(group.all_reduce(1)); })},
      {"place", error_of<GroupError>([&] {
         const lockstep::detail::ActivityScope place(group, odd ? "checkpoint" : "update");
         group.barrier();
       })},
      {"agreement", error_of<GroupError>([&] {
         lockstep::detail::require_agreement(
             group, {{"seed", "1"}, {"dataset size", odd ? "99" : "100"}, {odd ? "a" : "b", ""}});
       })},
      {"agreed", error_of<GroupError>([&] { lockstep::detail::require_agreement(group, {{"seed", "1"}}); })}};
}

Json take_turns(const Group& group, const std::filesystem::path& cache) {
  const auto fill = [&](const char* name) {
    if (std::filesystem::exists(cache / name)) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    support::write_file(cache / name, "");
    return true;
  };
  return {group.main_first([&] { return fill("a"); }), group.local_main_first([&] { return fill("b"); })};
}

const support::RankProgram on_tensors("group tensors",
                                      [](Group& group, const Json&) { return use_tensors(group); });
const support::RankProgram on_values("group values",
                                     [](Group& group, const Json&) { return use_values(group); });
const support::RankProgram on_channel("group channel",
                                      [](Group& group, const Json&) { return use_step_channel(group); });
const support::RankProgram mistaken("group mistakes",
                                    [](Group& group, const Json&) { return make_mistakes(group); });
const support::RankProgram in_turns("group turns", [](Group& group, const Json& arguments) {
  return take_turns(group, arguments.at("cache").get<std::string>());
});
const support::RankProgram introduced("group introductions", [](Group& group, const Json&) {
  group.print("{} ranks, said once", group.size());
  return Json{{"who", {group.rank(), group.size(), group.local_rank(), group.local_size()}},
              {"threads", at::get_num_threads()}};
});

TEST_CASE("local ranks know their numbers, share the cores, and print once", "[comm][device]") {
  const support::TempDir folder;
  auto command = introduced.command(3, Json::object(), folder.path());
  command.insert(command.begin(), {"env", "-u", "OMP_NUM_THREADS"});
  const auto output = support::run_ok(command);
  const auto said = output.find("3 ranks, said once\n");
  CHECK(said != std::string::npos);
  CHECK(said == output.rfind("3 ranks, said once\n"));
  const auto results = support::RankProgram::read_results(3, folder.path());
  for (int rank = 0; rank < 3; ++rank) {
    CHECK(results[rank]["who"] == Json{rank, 3, rank, 3});
    CHECK(results[rank]["threads"] <= std::max(1U, std::thread::hardware_concurrency() / 3));
  }
}

TEST_CASE("the main rank ends its turn before the others begin", "[comm][device]") {
  const support::TempDir folder;
  CHECK(Json(in_turns.run(3, {{"cache", folder.path()}})) ==
        Json::parse("[[true, true], [false, false], [false, false]]"));
}

TEST_CASE("three ranks get the same tensors from every collective", "[comm][device]") {
  for (const auto& tensors : on_tensors.run(3)) {
    for (const auto& reduced : tensors["reduced"]) CHECK(reduced == Json{6, 1, 3});
    CHECK(tensors["column"] == Json{6, 18});
    CHECK(tensors["other column"] == Json{0, 2});
    CHECK(tensors["parameter"] == Json{0, 2, 1, 3});
    CHECK(tensors["flag"] == true);
    CHECK(tensors["rows"] == Json{1, 1, 2, 2, 2, 2});
    CHECK(tensors["row shape"] == Json{3, 2});
    CHECK(tensors["no rows"] == Json{0, 3});
    CHECK(tensors["scalars"] == Json{0, 1, 2});
  }
}

TEST_CASE("three ranks get the same values from every collective", "[comm][device]") {
  for (const auto& values : on_values.run(3)) {
    CHECK(values == Json{{"sum", 1e16},  // Each 1 is lost only if they are added in rank order.
                         {"min", -1},
                         {"nan", true},
                         {"seed", ~std::uint64_t{0}},
                         {"text", "from 2"},
                         {"lists", Json::parse("[[], [1], [2, 2]]")},
                         {"longest", true}});
  }
}

TEST_CASE("the step channel's collectives stay pending across a call of the group", "[comm][device]") {
  const auto results = on_channel.run(3);
  for (int rank = 0; rank < 3; ++rank) {
    const auto received = Json::parse("[[], [1, 2], [1, 1, 2, 2]]")[rank];
    CHECK(results[rank] == Json{{3, 3}, {1}, {0, 2, 6}, received});
  }
}

TEST_CASE("mismatched collectives give every rank an error that names each call", "[comm][device]") {
  for (const auto& result : mistaken.run(3)) {
    const auto mistake = [&](const char* name) { return result[name].get<std::string>(); };
    CHECK_THAT(mistake("shape"),
               Says({"ranks 0, 2: all_reduce(sum) of Float[3]", "rank 1: all_reduce(sum) of Float[400]"}));
    CHECK_THAT(mistake("kind"), Says({"all_reduce(sum) of 4-byte integer", "rank 1: barrier"}));
    CHECK_THAT(mistake("place"), Says({"in update at step 7", "rank 1: barrier, in checkpoint at step 7"}));
    CHECK_THAT(mistake("agreement"),
               Says({"dataset size differs", "ranks 0, 2: 100", "rank 1: 99", "rank 1: (absent)"}));
    CHECK_THAT(mistake("agreement"), !Says({"seed"}));
    CHECK(mistake("agreed") == "no error");
  }
}

TEST_CASE("one process is an ordinary group", "[comm][device]") {
  const auto group = Group::single(support::device());
  CHECK(group.layout() == Layout{});
  const auto tensors = use_tensors(group);
  CHECK(tensors["reduced"]["Float"] == Json{1, 1, 1});
  CHECK(tensors["parameter"] == Json{0, 2, 1, 3});
  CHECK(tensors["scalars"] == Json::array({0}));
  CHECK(use_values(group)["text"] == "from 0");
  CHECK(group.main_first([] { return 5; }) == 5);
  CHECK_NOTHROW(lockstep::detail::require_agreement(group, {{"seed", "1"}}));
}

TEST_CASE("a collective refuses a bad root or tensor", "[comm]") {
  const auto group = Group::single();
  CHECK_THROWS_MATCHES(group.broadcast(1, 1), OptionError, Says({"root is 1", "0 to 0"}));
  CHECK_THROWS_MATCHES(group.all_reduce(at::Tensor()), OptionError, Says({"all_reduce", "undefined"}));
  CHECK_THROWS_MATCHES(group.all_gather(at::ones({2}).to_sparse()), OptionError, Says({"sparse"}));
}

}  // namespace group_test
