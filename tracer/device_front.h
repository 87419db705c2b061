// The device front stands between the program and the recorder when the stages run on a GPU.
//
// The recorder knows only the CPU. So the front takes the labels off an operator's arguments (see
// tensors/device_label.h), hands it on, and labels its results as a GPU's would be. `.cuda()` and `device="cuda"` thus
// give tensors that the host can read without waiting. Only tensors from outside the step function, such as another
// model's weights, are really on the GPU, and known operators that take them run there.
//
// Tensors of both devices may meet in one operator, whose results are then on the GPU.
#pragma once

#include <ATen/core/stack.h>

#include <optional>

#include "ir/operator_info.h"
#include "tracer/interception.h"

namespace pipewright {

class DeviceFront final : public Interceptor {
 public:
  class Back {
   public:
    // Works like Interceptor::intercept. LibTorch's own autocast is off.
    virtual void call(const OperatorInfo& op, std::optional<Autocast> autocast, torch::jit::Stack& stack) = 0;
    virtual bool is_unknown(const at::Tensor& tensor) const = 0;

   protected:
    ~Back() = default;
  };

  // `device` runs the stages, and may be the CPU. Make the front under the modes that the step function starts in.
  DeviceFront(Back& back, at::Device device, bool module_is_on_gpu, bool is_for_gpu);

  DeviceFront(const DeviceFront&) = delete;
  DeviceFront& operator=(const DeviceFront&) = delete;
  ~DeviceFront();

  // Returns the GPU's type while this thread records a program that stays on the CPU and whose stages run there. Either
  // device's autocast then means the same, and a front end should keep the two alike.
  static std::optional<at::DeviceType> twin_of_cpu();

  void intercept(const OperatorInfo& op, torch::jit::Stack& stack) override;
  bool takes_labels() const override { return !device_.is_cpu(); }

 private:
  struct Whereabouts;

  std::optional<Autocast> autocast_for(bool takes_gpu_tensor) const;
  Whereabouts whereabouts_of(const OperatorInfo& op, std::span<const c10::IValue> arguments) const;
  void call_on_host(const OperatorInfo& op, std::optional<Autocast> autocast, const Whereabouts& where,
                    torch::jit::Stack& stack);
  void call_on_gpu(const OperatorInfo& op, std::optional<Autocast> autocast, const Whereabouts& where,
                   torch::jit::Stack& stack);
  // Moves the arguments that are `chosen`, in a way that the recorder can follow.
  void move(std::span<c10::IValue> arguments, at::Device device, absl::FunctionRef<bool(const at::Tensor&)> chosen);
  at::Tensor copy(const at::Tensor& tensor, at::Device device);

  const DeviceFront* outer_;
  Back& back_;
  at::Device device_;
  bool module_is_on_gpu_;
  bool has_gpu_rules_;
  std::optional<at::ScalarType> first_autocast_;  // This is the GPU's, at the start of the step function.
};

}  // namespace pipewright
