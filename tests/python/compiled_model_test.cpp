#include <lockstep/lockstep.hpp>
#include <lockstep/python/compiled_model.hpp>
#include <lockstep/python/script_model.hpp>

#include "python/training.hpp"
#include "scenarios/check_programs.hpp"
#include "support/ranks.hpp"

namespace compiled_model_test {
using namespace python_training;

CompiledModel load(const std::string& model) { return CompiledModel(exported(model, "model.pt2"), device()); }
at::Tensor images(std::int64_t count = 2) {
  return torch::arange(count * 64, device()).sin().view({count, 1, 8, 8});
}
at::Tensor labels(std::int64_t count = 2) {
  return torch::ones(count, torch::device(device()).dtype(at::kLong));
}

const RankProgram training("compiled model", [](Group& group, const Json& arguments) {
  Run run(group, options_for(arguments));
  CompiledModel model(exported(arguments["model"], "model.pt2"), group.device());
  return train(run, group, model, arguments, [&](const NamedTensors& batch) { return model.loss(batch); });
});

TEST_CASE("a compiled model has Python's losses, and load_state_dict takes its weights", "[python]") {
  const auto [model, tolerance] =
      GENERATE(table<std::string, double>({{"transformer", 1e-4}, {"convnet", 1e-4}, {"mixed", 1e-2}}));
  CAPTURE(model);
  check_against_python(training, model, tolerance);
}

TEST_CASE("a compiled model has the same bits on 1, 2 and 3 ranks, and across a resume", "[python]") {
  const std::string model = GENERATE("transformer", "convnet", "mixed");
  CAPTURE(model);
  check_on_any_layout(training, model);
}

/// In the second step, a label of micro-batch 2 is out of range.
const RankProgram own_loop("compiled model: own loop", [](Group& group, const Json& arguments) {
  CompiledModel model(exported("convnet", "model.pt2"), group.device());
  // A hook sends the gradients through autograd's engine.
  if (arguments["hook"]) model.named_parameters()["head.bias"].register_hook([](const at::Tensor&) {});
  FusedAdamW optimizer(model.parameters(), 0.01);
  DataParallel parallel(group, model, {.full_determinism = true, .seed = 1});
  Json skips;
  for (int step = 0; step < 3; ++step) {
    for (const auto index : parallel.begin_step(step, 3)) {
      try {
        const auto wanted = step == 1 && index == 2 ? labels() * 1000 : labels();
        const auto [loss, weight] = model.loss(images() * (index + 1), wanted);
        parallel.backward_mean(loss, weight);
      } catch (const OptionError&) {
        parallel.skip_update();
        break;
      }
    }
    skips.push_back(parallel.reduce().skip);
    optimizer.step();
  }
  return Json{skips, weights_digest(model), model.named_parameters()["unused"].sum().item<double>()};
});

TEST_CASE("on a CPU, a compiled model trains under DataParallel past a label out of range", "[python]") {
  const auto expected = own_loop.run(1, {{"hook", false}})[0];
  CHECK(expected[0] == Json{Skip::none, Skip::requested, Skip::none});
  CHECK(expected[2] == 2);
  CHECK(agreed(own_loop.run(2, {{"hook", false}})) == expected);
  CHECK(agreed(own_loop.run(4, {{"hook", true}})) == expected);
}

TEST_CASE("a compiled loss is a term like any other", "[python]") {
  auto model = load("convnet");
  const auto weights = model.named_parameters();
  torch::manual_seed(1);
  model.loss(images(), labels()).mean.backward();
  const auto once = weights["head.weight"].grad().clone();
  CHECK(!weights["unused"].grad().defined());
  CHECK(!weights["stem.weight"].requires_grad());

  model.zero_grad();
  weights["head.bias"].requires_grad_(false);
  torch::manual_seed(1);
  const auto outputs = model.forward(std::pair(images(), labels()));
  (3 * outputs[0] + weights["head.weight"].sum()).backward();
  CHECK(outputs[2].sizes() == at::IntArrayRef{2, 3});
  CHECK(weights["head.weight"].grad().allclose(3 * once + 1));
  CHECK(!weights["head.bias"].grad().defined());
  CHECK(model.named_buffers()["body.1.num_batches_tracked"].item<int>() == 2);
  CHECK_THROWS_MATCHES(outputs[0].backward(), UsageError, Says({"twice"}));
  model.eval();
  CHECK_THROWS_MATCHES(model.loss(images(), labels()).mean.backward(), UsageError, Says({"eval() mode"}));
}

TEST_CASE("a batch that the graph was not made for is refused", "[python]") {
  auto model = load("convnet");
  CHECK_THROWS_MATCHES(model.loss(images()), OptionError, Says({"1 tensors", "give 2"}));
  CHECK_THROWS_MATCHES(model.loss(images().to(at::kDouble), labels()), OptionError,
                       Says({"input 0 is float64", "float32"}));
  CHECK_THROWS_MATCHES(model.loss(images().to(at::kMeta), labels()), OptionError, Says({"on meta"}));
  CHECK_THROWS_MATCHES(model.loss(images().narrow(2, 0, 7), labels()), OptionError,
                       Says({"[2, 1, 7, 8]", "[any, 1, 8, 8]"}));
  CHECK_THROWS_MATCHES(model.loss(images(), labels(3)), OptionError,
                       Says({"images.size(0)", "labels.size(0)"}));
  CHECK_THROWS_MATCHES(model.loss(images(0), labels(0)), OptionError, Says({">= 1"}));
  CHECK_THROWS_MATCHES(model.loss(images().requires_grad_(), labels()), UsageError, Says({"detach"}));
  CHECK_THROWS_MATCHES(load("transformer").loss(NamedTensors{{"tokens", labels()}, {"valid", labels()}}),
                       OptionError, Says({"'tokens' would be the argument 'mask'"}));

  model.eval();
  CHECK(model.loss(images(40), labels(40)).weight.item<double>() == 40);
  const auto turned = images().transpose(2, 3);
  CHECK(model.loss(turned, labels()).mean.equal(model.loss(turned.contiguous(), labels()).mean));
  const auto tokens = labels(5 * 7).view({5, 7});
  CHECK(load("transformer").loss(tokens, tokens).weight.item<double>() == 5 * 6);
}

TEST_CASE("a map's tensors go to the loss's arguments of their names", "[python]") {
  auto model = load("convnet");
  model.eval();
  const std::map<std::string, at::Tensor, std::greater<>> reversed{{"images", images()},
                                                                   {"labels", labels()}};
  CHECK(model.loss(reversed).mean.equal(model.loss(images(), labels()).mean));
}

TEST_CASE("outputs have names, and a prediction needs no labels", "[python]") {
  auto model = load("transformer");
  const auto tokens = torch::arange(14, device()).view({2, 7});
  const auto mask = torch::ones_like(tokens);
  const auto in_training = model.predict(tokens);
  REQUIRE(in_training.size() == 1);
  CHECK(!in_training.at("logits").requires_grad());

  model.eval();
  const NamedTensors batch{{"mask", mask}, {"tokens", tokens}};
  const auto outputs = model.outputs(batch);
  CHECK(outputs.at("loss").equal(model.loss(batch).mean));
  CHECK(outputs.at("weight").item<double>() == 12);
  CHECK(outputs.at("logits").allclose(in_training.at("logits"), 1e-4, 1e-5));
  CHECK(model.predict(batch).at("logits").equal(in_training.at("logits")));
  CHECK(load("convnet").outputs(images(), labels()).contains("output2"));
  CHECK_THROWS_MATCHES(load("convnet").predict(images()), UsageError, Says({"predict="}));
}

TEST_CASE("a mask of bool and narrow tokens are taken for int64", "[python]") {
  auto model = load("transformer");
  model.eval();
  const auto padded = pad_sequences({torch::arange(7, at::kInt), torch::arange(4, at::kInt)});
  const auto mask = padded.mask.to(device()), tokens = padded.values.to(device());
  CHECK(model.loss(mask, tokens).mean.equal(model.loss(mask.to(at::kLong), tokens.to(at::kLong)).mean));
  CHECK_THROWS_MATCHES(model.loss(mask.to(at::kFloat), tokens), OptionError, Says({"is float32"}));
}

TEST_CASE("on a CPU, a check of values in the Python code still holds", "[python]") {
  const auto tokens = labels(2 * 7).view({2, 7});
  CHECK_THROWS_MATCHES(load("transformer").loss(tokens * 2, tokens), OptionError,
                       Says({"a check in the model"}));
}

TEST_CASE("a package with the description that 0.2 wrote still loads", "[python]") {
  CompiledModel old(exported("convnet", "model-0.2.pt2"), device());
  auto model = load("convnet");
  for (auto* each : {&old, &model}) {
    torch::manual_seed(1);
    each->outputs(NamedTensors{{"images", images()}, {"labels", labels()}}).at("loss").backward();
  }
  CHECK(old.named_parameters()["head.weight"].grad().equal(model.named_parameters()["head.weight"].grad()));
  CHECK(weights_digest(old) == weights_digest(model));
  CHECK(old.outputs(images(), labels()).at("output2").sizes() == at::IntArrayRef{2, 3});
}

TEST_CASE("a change that the graph cannot follow is refused", "[python]") {
  auto model = load("convnet");
  const auto loss = [&] { model.loss(images(), labels()); };
  SECTION("thawing") {
    model.named_parameters()["stem.bias"].requires_grad_(true);
    CHECK_THROWS_MATCHES(loss(), UsageError, Says({"stem.bias was frozen at the export"}));
  }
  SECTION("another dtype") {
    model.to(at::kDouble);
    CHECK_THROWS_MATCHES(loss(), UsageError, Says({"no longer", "float32"}));
  }
  SECTION("the mode of a part") {
    model.named_modules("", false)["body"]->eval();
    CHECK_THROWS_MATCHES(loss(), UsageError, Says({"body has a mode of its own"}));
  }
  SECTION("autocast") {
    const Autocast autocast(device(), Precision::bf16);
    CHECK_THROWS_MATCHES(loss(), OptionError, Says({"autocast=torch.bfloat16"}));
  }
}

/// A copy of a package with another value in its description, and the right checksum.
void write_with(const fs::path& path, const std::string& key, const Json& value) {
  caffe2::serialize::PyTorchStreamReader reader(exported("convnet", "model.pt2").string());
  const auto [bytes, size] = reader.getRecord("extra/lockstep.json");
  auto description = Json::parse(std::string_view(static_cast<const char*>(bytes.get()), size));
  description[key] = value;
  const auto text = description.dump();
  const auto checksums =
      Json{{"extra/lockstep.json", lockstep::detail::zip_crc32(text.data(), text.size())}}.dump();
  caffe2::serialize::PyTorchStreamWriter writer(path.string());
  writer.writeRecord("extra/lockstep.json", text.data(), text.size());
  writer.writeRecord("extra/checksums.json", checksums.data(), checksums.size());
}

TEST_CASE("a package for another machine is refused before its code is loaded", "[python]") {
  const auto [key, value, text] = GENERATE(
      table<std::string, Json, std::string>({{"torch", "2.3", "PyTorch 2.3"},
                                             {"device", "xpu", "the device xpu"},
                                             {"machine", "s390x", "the processor s390x"},
                                             {"capability", "3.5", "capability 3.5"},
                                             {"instructions", Json::array({"avx1024"}), "a CPU with avx1024"},
                                             {"format", 2, "has format 2"}}));
  const TempDir folder;
  write_with(folder / "model.pt2", key, value);
  CHECK_THROWS_MATCHES(CompiledModel(folder / "model.pt2", device()), Error, Says({text}));
}

TEST_CASE("a file that is no whole package is refused", "[python]") {
  const TempDir folder;
  const auto open = [&](const std::string& bytes) {
    write_file(folder / "model.pt2", bytes);
    const CompiledModel model(folder / "model.pt2", device());
  };
  CHECK_THROWS_MATCHES(CompiledModel(folder / "absent.pt2"), FileError, Says({"absent.pt2"}));
  auto whole = read_file(exported("convnet", "model.pt2"));
  CHECK_THROWS_MATCHES(open(""), FileError, Says({"0 bytes"}));
  CHECK_THROWS_MATCHES(open(whole.substr(0, whole.size() / 2)), FileError, Says({"cut short"}));
  CHECK_THROWS_MATCHES(open(read_file(exported("scripted", "model.pt"))), FileError, Says({"ScriptModel"}));
  whole[whole.find("\177ELF") + 5000] ^= 1;
  CHECK_THROWS_MATCHES(open(whole), FileError, Says({"is damaged"}));
}

TEST_CASE("a package that unpacks to far more than its size is refused", "[python]") {
  const TempDir folder;
  std::filesystem::copy(exported("convnet", "model.pt2"), folder / "model.pt2");
  run_ok({peer("python"), "-c", R"(
import sys, zipfile
with zipfile.ZipFile(sys.argv[1], "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
    archive.writestr(archive.namelist()[0].split("/")[0] + "/data/more", bytes(300 << 20))
)",
          folder / "model.pt2"});
  CHECK_THROWS_MATCHES(CompiledModel(folder / "model.pt2", device()), FileError,
                       Says({"unpacks to more than its limit"}));
}

const MainProgram dies_loaded("dies with a compiled model", [](int, char**, const Json& /*arguments*/) {
  const auto model = load("convnet");
  fmt::print("{}", read_file("/proc/self/maps"));
  std::fflush(stdout);
  return std::raise(SIGKILL);
});

TEST_CASE("the folders that a killed process has unpacked are cleared by the next start, and no others",
          "[python]") {
  const auto folders_in = [](const std::string& maps) {
    std::set<std::filesystem::path> folders;
    std::istringstream words(maps);
    for (std::string word; words >> word;) {
      if (const auto at = word.find("/data/aotinductor/"); at != word.npos)
        folders.insert(word.substr(0, at));
    }
    REQUIRE(!folders.empty());
    return folders;
  };
  const auto first = load("convnet");
  const auto in_use = folders_in(read_file("/proc/self/maps"));
  const auto left = folders_in(run(dies_loaded.command({})).output);
  const auto second = load("convnet");
  for (const auto& folder : left) CHECK(!std::filesystem::exists(folder));
  for (const auto& folder : in_use) CHECK(std::filesystem::exists(folder));
}

TEST_CASE("weights go from a Hugging Face folder, and back with a tied one once", "[python]") {
  auto model = load("transformer");
  const auto digest = weights_digest(model);
  for (const auto& parameter : model.parameters()) parameter.detach().zero_();
  REQUIRE(fs::exists(exported("transformer", "hub/model.safetensors.index.json")));
  load_weights(model, exported("transformer", "hub"));
  CHECK(weights_digest(model) == digest);

  const TempDir folder;
  export_weights(model, folder / "twice");
  export_weights(model, folder / "once", {.tied_copies = false});
  CHECK(load_safetensors(folder / "twice").tensors.contains("lm_head.weight"));
  CHECK(!load_safetensors(folder / "once").tensors.contains("lm_head.weight"));
}

TEST_CASE("a compiled model gives a loss and its weight", "[python]") {
  lockstep::CompiledModel model(EXPORTED_DIR "/mixed/model.pt2", support::device());
  const auto x = torch::ones({3, 4}, support::device());
  const lockstep::WeightedLoss loss = model.loss(x, x);
  CHECK(loss.weight.item<double>() == 3);
  CHECK(model.forward(x, x)[0].equal(loss.mean));
  CHECK(model.precision() == lockstep::Precision::bf16);
}

}  // namespace compiled_model_test

namespace random_program {

struct CompiledLine : CompiledModel {
  explicit CompiledLine(c10::Device device)
      : CompiledModel(python_training::exported("line", "model.pt2"), device) {}

  /// It was exported without autocast, and would refuse the run's.
  at::Tensor mean_loss(const at::Tensor& inputs) {
    const Autocast no_autocast(inputs.device(), Precision::fp32);
    return loss(inputs).mean;
  }
};

const RankProgram compiled_starts("random programs", take_starts<CompiledLine>);

TEST_CASE("random programs with a compiled model do what a plain reference does", "[python]") {
  check_programs(compiled_starts, /*compiled=*/true, 101, 20, 3);
}

TEST_CASE("many more random programs with a compiled model do what a plain reference does", "[.][programs]") {
  check_many_programs(compiled_starts, /*compiled=*/true, 1);
}

}  // namespace random_program
