#include "engine/loss/row_probe.h"

#include <ATen/ATen.h>

#include "tensors/modes.h"
#include "tracer/shape_inference.h"

namespace pipewright {
namespace {

// Returns the elements of one row.
at::Tensor row_of(const at::Tensor& tensor, const Spread& spread, int64_t rows, int64_t row) {
  return tensor.unflatten(spread.axis, {spread.blocks, rows, -1}).select(spread.axis + 1, row);
}

bool try_operator(const Recording& recording, const Node& node, std::span<const Spread> inputs, const Spread& result) {
  const GeneratorGuard generator;
  const ModeGuard modes(false);
  const at::Generator draws = at::detail::createCPUGenerator(0);
  std::vector<Operand> operands;
  for (const ValueId input : node.inputs) {
    Operand& operand = operands.emplace_back(recording.graph.type(input), recording.contents_of(input));
    operand.type.requires_grad = false;
    if (operand.contents.defined()) continue;
    operand.contents = operand.type.empty().zero_();
    if (operand.contents.is_floating_point()) operand.contents.uniform_(0.1, 0.9, draws);
  }
  const auto run = [&] {
    torch::jit::Stack stack;
    recording.random.seed_draw(0);
    ShapeInference::run(node, operands, stack);
    return flatten_tensors(stack).front();
  };
  const at::Tensor before = run();
  const int64_t last = recording.rows - 1;
  for (const int64_t changed : {int64_t{0}, last}) {
    const std::vector<Operand> unchanged = operands;
    for (size_t i = 0; i < operands.size(); ++i) {
      at::Tensor& contents = operands[i].contents;
      if (!inputs[i].is_even() || !contents.is_floating_point()) continue;
      contents = contents.clone(at::MemoryFormat::Contiguous);
      row_of(contents, inputs[i], recording.rows, changed).uniform_(0.1, 0.9, draws);
    }
    const at::Tensor after = run().clone(at::MemoryFormat::Contiguous);
    row_of(after, result, recording.rows, changed).copy_(row_of(before, result, recording.rows, changed));
    if (!at::allclose(after, before, /*rtol=*/1e-5, /*atol=*/1e-8, /*equal_nan=*/true)) return true;
    operands = unchanged;
  }
  return false;
}

}  // namespace

bool RowProbe::mixes_rows(const Recording& recording, const Node& node, std::span<const Spread> inputs,
                          const Spread& result) {
  if (recording.rows == 1) return false;
  Digest key(node.op->digest);
  for (size_t i = 0; i < inputs.size(); ++i)
    key.add(inputs[i].axis).add(recording.graph.type(node.inputs[i]).sizes.size());
  const auto [answer, fresh] = answers_.try_emplace(key.value(), false);
  try {
    if (fresh) answer->second = try_operator(recording, node, inputs, result);
  } catch (const std::exception&) {
    return false;
  }
  return answer->second;
}

}  // namespace pipewright
