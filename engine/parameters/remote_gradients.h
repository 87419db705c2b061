// A parameter that lives on another rank has no gradient here. So a loop over module.parameters() that takes a norm, or
// logs one, would see a part of the gradients and not know it. This notices when the program asks for such a gradient.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "tensors/model_tensors.h"

namespace pipewright {

class RemoteGradients {
 public:
  // The callback is given the parameter's name, and is called at most once.
  using OnRead = std::function<void(const std::string& name)>;

  // While this lives, the thread's reads are the engine's own.
  class Unwatched {
   public:
    Unwatched();
    Unwatched(const Unwatched&) = delete;
    Unwatched& operator=(const Unwatched&) = delete;
    ~Unwatched();
  };

  RemoteGradients() = default;
  RemoteGradients(const RemoteGradients&) = delete;
  RemoteGradients& operator=(const RemoteGradients&) = delete;
  ~RemoteGradients() { stop(); }

  void watch(const ModelTensors& model, OnRead on_read);
  void stop() { *on_read_ = nullptr; }

  // A front end may know that the code which is running treats each parameter on its own, as zero_grad does.
  static void set_is_harmless(bool (*is_harmless)());

 private:
  // The parameters share this, since they may outlive the model.
  std::shared_ptr<OnRead> on_read_ = std::make_shared<OnRead>();
};

}  // namespace pipewright
