// Every operator in CUDA's lists, inside a step and under LibTorch's own autocast on the device.
//
// autocast_calls.json has the first arguments of each. A tensor is given by its shape, and holds floating-point numbers
// unless that shape is under "long".
#include <ATen/autocast_mode.h>
#include <absl/strings/match.h>

#include <fstream>

#include "ir/graph.h"
#include "tensors/modes.h"
#include "tests/engine/gpu_fixture.h"

namespace pipewright::testing {
namespace {

using nlohmann::json;
using MakeTensor = std::function<at::Tensor(const json& shape)>;

c10::IValue argument_from(const json& given, c10::TypePtr type, const MakeTensor& make) {
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  if (type->kind() == c10::TypeKind::TensorType) return make(given);
  if (const auto list = type->cast<c10::ListType>()) {
    c10::impl::GenericList elements(list->getElementType());
    for (const json& element : given) elements.push_back(argument_from(element, list->getElementType(), make));
    return elements;
  }
  if (given.is_string()) return given.get<std::string>();
  if (given.is_boolean()) return given.get<bool>();
  return given.is_number_float() ? c10::IValue(given.get<double>()) : given.get<int64_t>();
}

const OperatorInfo& operator_named(const std::string& full_name) {
  const c10::OperatorName name = torch::jit::parseName("aten::" + full_name);
  return OperatorInfo::named(name.name.c_str(), name.overload_name.c_str());
}

// The first tensor has the first dtype, and the others have the second. Each is multiplied by `one`.
at::Tensor call(const std::string& name, const json& given, std::pair<at::ScalarType, at::ScalarType> dtypes,
                const at::Tensor& one) {
  const MakeTensor make = [&](const json& shape) {
    if (shape.is_object()) return at::ones(shape["long"].get<std::vector<int64_t>>(), one.options().dtype(at::kLong));
    const auto sizes = shape.get<std::vector<int64_t>>();
    const at::Tensor numbers = at::linspace(0.25, 0.75, c10::multiply_integers(sizes)).view(sizes).to(one.device());
    return (numbers * one).to(std::exchange(dtypes.first, dtypes.second));
  };
  const OperatorInfo& op = operator_named(name);
  torch::jit::Stack stack;
  for (const c10::Argument& argument : op.handle.schema().arguments()) {
    const size_t i = stack.size();
    stack.push_back(i < given.size() ? argument_from(given[i], argument.type(), make) : *argument.default_value());
  }
  op.handle.callBoxed(stack);
  return stack.front().toTensor();
}

std::vector<std::string> listed_operators() {
  std::vector<std::string> names;
#define ADD(name, ...) names.emplace_back(#name __VA_OPT__("." #__VA_ARGS__));
#define ADD_SECOND(function, name, ...) names.emplace_back(name);
  AT_FORALL_LOWER_PRECISION_FP(ADD)
  AT_FORALL_FP32(ADD)
  AT_FORALL_FP32_SET_OPT_DTYPE(ADD)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(ADD_SECOND)
  AT_FORALL_PROMOTE(ADD)
  return names;
}

TEST_F(Gpu, EveryOperatorInCudasListsGivesWhatCudasAutocastGives) {
  const json calls = json::parse(std::ifstream(PIPEWRIGHT_CALLS));
  const auto net = std::make_shared<torch::nn::Module>();
  const at::Tensor weight = net->register_parameter("one", at::ones({}, device_));
  DistributedModel model(World::join(), net, parse_config("ddp=true"));

  for (const std::string& name : listed_operators()) {
    // Older versions of LibTorch also list overloads for named tensors, which a step cannot take.
    if (absl::StrContainsIgnoreCase(name, "name")) continue;
    // These have no kernel for the CPU. Programs reach them through the cells and attention.
    if (name.starts_with("_thnn_fused") || name == "_scaled_dot_product_flash_attention") {
      EXPECT_EQ(operator_named(name).precision_on_gpu, Precision::kReduced);
      continue;
    }
    for (const at::ScalarType reduced : {at::kBFloat16, at::kHalf}) {
      for (const std::pair dtypes : {std::pair(reduced, reduced), {reduced, at::kFloat}, {at::kFloat, at::kFloat}}) {
        SCOPED_TRACE(c10::str(name, " of ", dtypes.first, " and ", dtypes.second, " under ", reduced));
        const AutocastGuard autocast(device_.type(), reduced);
        const at::Tensor expected = call(name, calls.at(name), dtypes, at::ones({}, device_)).cpu();
        const NamedTensors found = model.run([&]() -> NamedTensors {
          return {{"activation", call(name, calls.at(name), dtypes, weight)},
                  {"known", call(name, calls.at(name), dtypes, at::ones({}, device_))}};
        });
        for (const auto& [kind, tensor] : found) {
          ASSERT_EQ(tensor.scalar_type(), expected.scalar_type()) << kind;
          EXPECT_TRUE(tensor.cpu().allclose(expected, 1e-2, 1e-5)) << kind;
        }
      }
    }
  }
}

// In bf16 this sum would be a multiple of 16.
TEST_F(Gpu, AProgramOnTheCpuGetsCudasRulesUnderEitherDevicesAutocast) {
  for (const at::DeviceType named : {at::kCPU, device_.type()}) {
    Twins twins(toy(toy_loss), one_layer_each("microbatches=2,bf16=true"));
    Toy& net = *twins.spread.module->as<Toy>();
    const StepResult result = twins.model.eval_step(toy_batch(8), [&](const Batch& b) {
      const at::Tensor logits = net.through(0, 3, b.at("x"));
      const at::Tensor sum = logits.log_softmax(1).repeat({1, 77}).sum();
      const AutocastGuard off(named, std::nullopt);
      return StepOutput{.tensors = {{"logits", logits}, {"sum", sum}, {"last", net.layer(3, logits.to(at::kFloat))}}};
    });
    EXPECT_EQ(result.concat("logits").scalar_type(), at::kBFloat16);
    EXPECT_EQ(result.concat("last").scalar_type(), at::kFloat);
    EXPECT_NEAR(result.each("sum")[0].item<double>(),
                77 * result.each("logits")[0].to(at::kDouble).log_softmax(1).sum().item<double>(), 1e-2);
  }
}

}  // namespace
}  // namespace pipewright::testing
