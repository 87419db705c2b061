// load_weights and save_weights. The files are put together here, byte by byte, without the engine's writer.
#include <absl/strings/strip.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "tests/engine/shared_folder.h"
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
namespace fs = std::filesystem;

void write_safetensors(const fs::path& file, const NamedTensors& tensors) {
  const std::map<at::ScalarType, std::string> dtypes{{at::kDouble, "F64"},
                                                     {at::kFloat, "F32"},
                                                     {at::kHalf, "F16"},
                                                     {at::kBFloat16, "BF16"},
                                                     {at::kLong, "I64"},
                                                     {at::kInt, "I32"},
                                                     {at::kChar, "I8"},
                                                     {at::kFloat8_e4m3fn, "F8_E4M3"},
                                                     {at::kByte, "F8_OF_THE_FUTURE"}};
  nlohmann::json header;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", dtypes.at(tensor.scalar_type())},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {data.size(), data.size() + tensor.nbytes()}}};
    data.append(static_cast<const char*>(tensor.contiguous().const_data_ptr()), tensor.nbytes());
  }
  const std::string text = header.dump();
  const uint64_t length = text.size();
  std::ofstream(file, std::ios::binary).write(reinterpret_cast<const char*>(&length), sizeof length) << text << data;
}

// l3's weight is also called "head".
Subject tied_toy() {
  Subject subject = toy(toy_loss)();
  subject.module->register_parameter("head", subject.module->named_parameters()["l3.weight"]);
  return subject;
}

class Weights : public ::testing::Test {
 protected:
  Weights() {
    torch::manual_seed(3);
    for (const auto& [name, tensor] : state_of(Toy()))
      weights_[name] = at::randn_like(tensor).to(at::kBFloat16).to(at::kHalf).to(at::kDouble);
  }

  fs::path file_of(const NamedTensors& tensors) const {
    folder_.alone([&] { write_safetensors(folder_ / "my weights.safetensors", tensors); });
    return folder_ / "my weights.safetensors";
  }

  SharedFolder folder_;
  NamedTensors weights_;
};

TEST_F(Weights, LoadInAnyPrecisionBeforeOrAfterThePlan) {
  for (const at::ScalarType dtype : {at::kFloat, at::kHalf, at::kBFloat16}) {
    NamedTensors stored;
    for (const auto& [name, tensor] : weights_) stored[name] = tensor.to(dtype);
    for (const bool planned : {false, true}) {
      Twins twins(toy(toy_loss), layouts("").back());
      if (planned) twins.model.prepare(toy_batch(8), twins.spread.loss);
      twins.model.load_weights(file_of(stored));
      for (auto& [name, tensor] : state_of(*twins.plain.module)) tensor.copy_(weights_.at(name));
      twins.expect_same_step(toy_batch(8));
      twins.expect_same_update();
    }
  }
}

TEST_F(Weights, AShardedFolderLoadsButNoShardLiesOutsideIt) {
  const auto write_index = [&](const std::string& prefix) {
    folder_.alone([&] {
      nlohmann::json index;
      std::map<std::string, NamedTensors> shards;
      for (const auto& [name, tensor] : weights_) {
        const std::string shard =
            name.ends_with("bias") ? "model-00001-of-00002.safetensors" : "model-00002-of-00002.safetensors";
        shards[shard][name] = tensor;
        index["weight_map"][name] = prefix + shard;
      }
      for (const auto& [shard, tensors] : shards) write_safetensors(folder_ / shard, tensors);
      std::ofstream(folder_ / "model.safetensors.index.json") << index;
    });
  };
  Twins twins(toy(toy_loss), pipeline(""));
  write_index("");
  twins.model.load_weights(folder_ / "");
  EXPECT_EQ(difference(twins.model.gather_state(), weights_, 0), "");
  write_index("../");
  EXPECT_THAT(error_of([&] { twins.model.load_weights(folder_ / ""); }), HasSubstr("in the index's own folder"));
}

TEST_F(Weights, ATiedTensorNeedsOneNameAndOneValue) {
  Twins twins(tied_toy, pipeline(""));
  twins.model.load_weights(file_of(weights_));
  weights_["head"] = weights_["l3.weight"];
  EXPECT_EQ(difference(twins.model.gather_state(), weights_, 0), "");
  EXPECT_TRUE(twins.model.load_weights(file_of(weights_)).unexpected.empty());
  weights_["head"] = weights_["head"] + 1;
  EXPECT_THAT(error_of([&] { twins.model.load_weights(file_of(weights_)); }), HasSubstr("which the module ties"));
}

TEST_F(Weights, NamesThatDoNotMatchAreRenamedReportedOrRefused) {
  Twins twins(toy(toy_loss), pipeline(""));
  NamedTensors stored{{"extra", at::ones({2})}};
  for (const auto& [name, tensor] : weights_) stored["model." + name] = tensor;
  stored.erase("model.l1.bias");
  LoadOptions options{.rename = [](const std::string& name) { return std::string(absl::StripPrefix(name, "model.")); }};
  EXPECT_THAT(error_of([&] { twins.model.load_weights(file_of(stored), options); }),
              AllOf(HasSubstr("lacks \"l1.bias\""), HasSubstr("has no \"extra\"")));
  twins.expect_same_state();

  options.strict = false;
  const LoadReport report = twins.model.load_weights(file_of(stored), options);
  EXPECT_THAT(report.missing, ElementsAre("l1.bias"));
  EXPECT_THAT(report.unexpected, ElementsAre("extra"));
  weights_["l1.bias"] = state_of(*twins.plain.module)["l1.bias"];
  EXPECT_EQ(difference(twins.model.gather_state(), weights_, 0), "");
}

TEST_F(Weights, AnUnknownDtypeMattersOnlyInATensorThatIsNeeded) {
  Twins twins(toy(toy_loss), pipeline(""));
  NamedTensors stored = weights_;
  stored["extra"] = at::ones({2}, at::kByte);
  EXPECT_THAT(twins.model.load_weights(file_of(stored), {.strict = false}).unexpected, ElementsAre("extra"));
  EXPECT_EQ(difference(twins.model.gather_state(), weights_, 0), "");
  weights_["l0.bias"] = at::ones({kWidth}, at::kByte);
  EXPECT_THAT(error_of([&] { twins.model.load_weights(file_of(weights_)); }),
              HasSubstr(R"("l0.bias" in the unknown dtype "F8_OF_THE_FUTURE")"));
}

TEST_F(Weights, QuantisedOnesAreRefusedAsSuchWhateverTheOptions) {
  const at::Tensor codes = at::full({kWidth, kWidth}, 96);
  const at::Tensor scale = at::full({1}, 1e-4);
  const NamedTensors layers[] = {{{"l1.weight", codes.to(at::kFloat8_e4m3fn)}, {"l1.weight_scale_inv", scale}},
                                 {{"l1.weight", codes.to(at::kChar)}, {"l1.SCB", scale}},
                                 {{"l1.weight", at::ones({18, 1}, at::kByte)}, {"l1.weight.absmax", scale}},
                                 {{"l1.qweight", at::ones({1, kWidth}, at::kInt)}, {"l1.scales", scale}}};
  const auto without_scales = [](const std::string& name) { return name.find("scale") == name.npos ? name : ""; };
  Twins twins(toy(toy_loss), pipeline(""));
  weights_.erase("l1.weight");
  for (NamedTensors stored : layers) {
    stored.insert(weights_.begin(), weights_.end());
    for (const LoadOptions& options : {LoadOptions{}, {.strict = false}, {.rename = without_scales}}) {
      EXPECT_THAT(error_of([&] { twins.model.load_weights(file_of(stored), options); }),
                  AllOf(HasSubstr("holds quantised weights"), ::testing::Not(HasSubstr("strict"))));
    }
  }
  twins.expect_same_state();

  weights_["l1.weight"] = codes.to(at::kFloat8_e4m3fn);
  twins.model.load_weights(file_of(weights_));
  EXPECT_TRUE(twins.model.gather_state().at("l1.weight").eq(96).all().item<bool>());
}

TEST_F(Weights, ABadFileIsNamedAndChangesNothing) {
  Twins twins(toy(toy_loss), pipeline(""));
  const auto refusal = [&](const fs::path& file) { return error_of([&] { twins.model.load_weights(file); }); };
  EXPECT_THAT(refusal(folder_ / ""), HasSubstr("has no .safetensors file"));
  EXPECT_THAT(refusal(folder_ / "none.safetensors"), HasSubstr("none.safetensors: No such file"));
  const fs::path file = file_of(weights_);
  folder_.alone([&] { fs::resize_file(file, fs::file_size(file) - 1); });
  EXPECT_THAT(refusal(file), HasSubstr("my weights.safetensors is cut off"));
  weights_["l3.bias"] = at::ones({kWidth + 1});
  EXPECT_THAT(refusal(file_of(weights_)), AllOf(HasSubstr("'l3.bias'"), HasSubstr("[7]")));
  weights_["l3.bias"] = at::ones({kWidth}, at::kLong);
  EXPECT_THAT(refusal(file_of(weights_)), HasSubstr("'l3.bias'"));
  twins.expect_same_state();
}

TEST_F(Weights, WhatIsSavedLoadsUnderAnotherLayout) {
  for (const std::string& config : layouts("")) {
    Twins twins(tied_toy, config);
    twins.expect_same_step(toy_batch(8));
    twins.expect_same_update();
    EXPECT_THAT(error_of([&] { twins.model.save_weights(folder_ / "none/out.safetensors"); }),
                HasSubstr("cannot write"));
    twins.model.save_weights(folder_ / "out.safetensors");
    Twins other(tied_toy, "ddp=true");
    other.model.load_weights(folder_ / "");
    EXPECT_EQ(difference(other.model.gather_state(), twins.model.gather_state(), 0), "");
  }
}

}  // namespace
}  // namespace pipewright::testing
