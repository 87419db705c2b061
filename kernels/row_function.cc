#include "kernels/row_function.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>

#include "kernels/gpu/launcher.h"
#include "kernels/rows/launch.h"
#include "kernels/unfused_rows.h"

namespace pipewright::kernels {
namespace {

using rows::Port;

at::DimVector with_last(at::DimVector sizes, int64_t last) {
  sizes.push_back(last);
  return sizes;
}

// Returns the tensor with the port's dtype, adjacent elements in a row, and all the axes of the space.
at::Tensor fitted(const at::Tensor& given, Port port, const RowSpace& space, at::Device device) {
  at::Tensor tensor = given;
  if (tensor.scalar_type() != scalar_type(port.dtype) || tensor.device() != device)
    tensor = without_repeats(tensor).to(device, scalar_type(port.dtype), /*non_blocking=*/true).expand(given.sizes());
  if (port.width > 1 && tensor.stride(-1) != 1) tensor = tensor.contiguous();
  return tensor.expand(with_last(space.sizes, port.width));
}

// The number of parts depends on the shape alone, so results are the same for any number of threads.
int64_t count_parts(int64_t rows, int64_t width, at::Device device) {
  if (device.is_cpu()) return std::clamp<int64_t>(rows * width >> 15, 1, std::min<int64_t>(rows, 32));
  return std::clamp<int64_t>((1 << 21) / std::max<int64_t>(width, 8), 1, at::divup(rows, 4));
}

// Neighbouring axes become one where every tensor allows, so that a block of rows can run across them.
void describe(const RowSpace& space, std::span<const at::Tensor> inputs, std::span<const at::Tensor> outputs,
              rows::Launch& launch) {
  absl::InlinedVector<std::pair<const at::Tensor*, rows::Array*>, 12> spread;
  launch.inputs.resize(inputs.size());
  launch.outputs.resize(outputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) continue;
    launch.inputs[i].data = const_cast<void*>(inputs[i].const_data_ptr());
    spread.emplace_back(&inputs[i], &launch.inputs[i]);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    launch.outputs[i].data = outputs[i].data_ptr();
    if (launch.program.outputs[i].rows != Port::Rows::kOne) spread.emplace_back(&outputs[i], &launch.outputs[i]);
  }

  launch.sizes.fill(1);
  int merged = rows::kMostAxes;
  for (auto axis = std::ssize(space.sizes) - 1; axis >= 0; --axis) {
    if (space.sizes[axis] == 1) continue;
    const bool continues = merged < rows::kMostAxes &&
                           std::ranges::all_of(
                               spread,
                               [&](const auto& one) {
                                 return one.first->stride(axis) == one.second->strides[merged] * launch.sizes[merged];
                               });
    if (!continues) --merged;
    launch.sizes.at(merged) *= space.sizes[axis];
    for (const auto& [tensor, array] : spread) {
      if (!continues) array->strides[merged] = tensor->stride(axis);
    }
  }
}

}  // namespace

std::optional<rows::Dtype> row_dtype(at::ScalarType dtype) {
  for (const rows::Dtype own : {rows::Dtype::kFloat, rows::Dtype::kBFloat16, rows::Dtype::kHalf}) {
    if (scalar_type(own) == dtype) return own;
  }
  return std::nullopt;
}

at::ScalarType scalar_type(rows::Dtype dtype) {
  return std::array{at::kFloat, at::kBFloat16, at::kHalf}[static_cast<int>(dtype)];
}

RowSpace::RowSpace(at::IntArrayRef sizes_with_last, at::IntArrayRef strides_with_last)
    : sizes(sizes_with_last.slice(0, sizes_with_last.size() - 1)),
      strides(at::IntArrayRef(at::infer_dense_strides(sizes, strides_with_last.slice(0, sizes.size())))) {}

Port RowSpace::port_for(const TensorType& type) const {
  const int64_t width = type.sizes.empty() ? 1 : type.sizes.back();
  const int64_t own = type.numel() / width;
  return {row_dtype(type.dtype).value_or(rows::Dtype::kFloat), static_cast<int>(width),
          own == count() ? Port::Rows::kOwn
          : own == 1     ? Port::Rows::kOne
                         : Port::Rows::kRepeated};
}

Tensors run_rows(const rows::Program& program, const RowSpace& space, std::span<const at::Tensor> inputs,
                 std::span<const uint64_t> seeds, at::Device device, float filler) {
  if (program.outputs.empty()) return {};
  Tensors read(inputs.size());
  for (int i = 0; i < std::ssize(inputs); ++i) {
    if (program.reads(i)) read[i] = fitted(inputs[i], program.inputs[i], space, device);
  }
  rows::Launch launch{.program = program,
                      .seeds = seeds,
                      .parts = count_parts(space.count(), program.widest(), device),
                      .is_live = space.is_live.defined() ? space.is_live.data_ptr<bool>() : nullptr,
                      .filler = filler};
  Tensors outputs;
  for (const auto& [dtype, width, rows] : program.outputs) {
    const at::TensorOptions options = at::device(device).dtype(scalar_type(dtype));
    at::DimVector strides = space.strides;
    for (int64_t& stride : strides) stride *= width;
    outputs.push_back(rows == Port::Rows::kOne
                          ? at::empty({launch.parts, width}, options)
                          : at::empty_strided(with_last(space.sizes, width), with_last(strides, 1), options));
  }
  describe(space, read, outputs, launch);

  if (const std::optional<std::string> failure = device.is_meta() ? std::nullopt : gpu::launch(launch, device)) {
    TORCH_WARN_ONCE("Pipewright: a fused kernel failed to compile, so its operators run one by one, which is slower: ",
                    *failure);
    run_unfused(program, space, read, outputs, seeds);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (program.outputs[i].rows == Port::Rows::kOne) outputs[i] = launch.parts > 1 ? outputs[i].sum(0) : outputs[i][0];
  }
  return outputs;
}

Tensors RowCall::forward(std::span<const at::Tensor> inputs) {
  for (const at::Tensor& input : inputs) {
    input_sizes_.emplace_back(input.sizes());
    // A number may have stayed on the CPU.
    if (!input.is_cpu()) device_ = input.device();
  }
  // What follows may rely on a result being positive, as a variance with its epsilon is.
  Tensors outputs = run_rows(function_.forward, space_, inputs, seeds_, device_, /*filler=*/1);
  kept_.assign(inputs.begin(), inputs.end());
  kept_.insert(kept_.end(), outputs.begin(), outputs.end());
  for (int i = 0; i < std::ssize(kept_); ++i) {
    if (!function_.derivative.program.reads(i)) kept_[i].reset();
  }
  return outputs;
}

Tensors RowCall::backward(std::span<const at::Tensor> gradients) const {
  Tensors read = kept_;
  read.insert(read.end(), gradients.begin(), gradients.end());
  Tensors all(gradients.begin(), gradients.end());
  for (at::Tensor& made : run_rows(function_.derivative.program, space_, read, seeds_, device_))
    all.push_back(std::move(made));

  Tensors results(input_sizes_.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const int source = function_.derivative.gradients[i];
    if (source == rows::Derivative::kNoGradient) continue;
    results[i] = function_.forward.inputs[i].rows == Port::Rows::kRepeated ? at::sum_to(all[source], input_sizes_[i])
                                                                           : all[source];
    if (!results[i].sizes().equals(input_sizes_[i])) results[i] = results[i].view(input_sizes_[i]);
  }
  return results;
}

}  // namespace pipewright::kernels
