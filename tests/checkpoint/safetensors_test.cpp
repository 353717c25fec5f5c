#include <lockstep/checkpoint/checkpointer.hpp>
#include <lockstep/checkpoint/detail/safetensors_header.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/weights.hpp>
#include <lockstep/train/model.hpp>

#include "checkpoint/models.hpp"
#include "support/files.hpp"

namespace safetensors_test {
using namespace checkpoint_models;
using support::Says;

TEST_CASE("a failed write of safetensors leaves the old file and nothing else", "[checkpoint]") {
  const support::TempDir directory;
  support::write_file(directory / "file", "old");
  const auto save = [&](const char* name, const at::Tensor& tensor) {
    save_safetensors({.tensors = {{name, tensor}}}, directory / "file");
  };
  CHECK_THROWS_MATCHES(save("t", {}), OptionError, Says({"undefined"}));
  CHECK_THROWS_MATCHES(save("__metadata__", torch::ones({1})), OptionError, Says({"reserved"}));
  CHECK_THROWS_MATCHES(save("t", torch::ones({1}, at::kComplexDouble)), FileError, Says({"ComplexDouble"}));
  CHECK(support::read_file(directory / "file") == "old");
  CHECK(std::distance(fs::directory_iterator(directory.path()), {}) == 1);
}

TEST_CASE("sparse and conjugated tensors are saved by value, and a bool is 0 or 1", "[checkpoint]") {
  const support::TempDir directory;
  const auto complex = torch::randn({2}, at::kComplexFloat).conj();
  const auto odd_bool = torch::full({1}, 7, at::kByte).view(at::kBool);
  save_safetensors({.tensors = {{"s", torch::eye(2).to_sparse()}, {"c", complex}, {"b", odd_bool}}},
                   directory / "file");
  const auto tensors = load_safetensors(directory / "file").tensors;
  CHECK(tensors.at("s").equal(torch::eye(2)));
  CHECK(tensors.at("c").equal(complex.resolve_conj()));
  CHECK(tensors.at("b").view(at::kByte).item<int>() == 1);
}

TEST_CASE("the parser and the tensor reader agree on the size of each safetensors type", "[checkpoint]") {
  for (const auto& [name, type] : lockstep::detail::safetensors_dtypes) {
    CAPTURE(name);
    CHECK(lockstep::detail::safetensors_element_bytes(name) ==
          static_cast<std::int64_t>(c10::elementSize(type)));
  }
}

TEST_CASE("the further types of 8 bits have the names that safetensors gives them", "[checkpoint]") {
  const auto [name, type] =
      GENERATE(table<std::string, at::ScalarType>({{"F8_E8M0", at::kFloat8_e8m0fnu},
                                                   {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
                                                   {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz}}));
  const support::TempDir directory;
  const auto values = torch::tensor({0.5, 4.0});
  save_safetensors({.tensors = {{"t", values.to(type)}}}, directory / "file");
  CHECK_THAT(support::read_file(directory / "file"), Says({'"' + name + '"'}));
  CHECK(load_safetensors(directory / "file").tensors.at("t").to(at::kFloat).equal(values));
}

TEST_CASE("tensors go to a safetensors file and back", "[checkpoint]") {
  const support::TempDir directory;
  const auto path = directory / "table.safetensors";

  lockstep::save_safetensors({.tensors = {{"table", torch::eye(3)}}, .metadata = {{"unit", "metre"}}}, path);
  const lockstep::Safetensors file = lockstep::load_safetensors(path);
  const lockstep::NamedTensors& tensors = file.tensors;

  CHECK(tensors.at("table").equal(torch::eye(3)));
  CHECK(file.metadata.at("unit") == "metre");
}

}  // namespace safetensors_test
