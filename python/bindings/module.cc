#include "python/bindings/module.h"

#include <torch/library.h>

#include "engine/device/accelerator.h"
#include "engine/parameters/remote_gradients.h"
#include "engine/step/recorded_step.h"
#include "pipewright/deferred.h"
#include "pipewright/error.h"
#include "tensors/contents.h"
#include "tensors/deferred.h"
#include "tensors/device_label.h"
#include "tensors/model_tensors.h"
#include "tracer/device_front.h"
#include "tracer/interception.h"
#include "tracer/placeholder.h"
#include "tracer/recorder.h"

namespace pipewright::python {
namespace {

struct Skeleton final : torch::nn::Module, HasTransientBuffers {};

void fill(torch::nn::Module& skeleton, const py::handle& module, const std::string& prefix,
          std::set<std::string>& transient) {
  const auto each = [&](const char* table, auto visit) {
    for (const py::handle item : module.attr(table).attr("items")()) {
      const auto [name, value] = item.cast<std::pair<std::string, py::object>>();
      if (!value.is_none()) visit(name, value);
    }
  };
  each("_parameters", [&](const std::string& name, const py::object& value) {
    const auto tensor = value.cast<at::Tensor>();
    skeleton.register_parameter(name, tensor, tensor.requires_grad());
  });
  each("_buffers", [&](const std::string& name, const py::object& value) {
    skeleton.register_buffer(name, value.cast<at::Tensor>());
    if (module.attr("_non_persistent_buffers_set").contains(name)) transient.insert(prefix + name);
  });
  each("_modules", [&](const std::string& name, const py::object& value) {
    fill(*skeleton.register_module(name, std::make_shared<torch::nn::Module>()), value, prefix + name + ".", transient);
  });
}

struct Unloaded final : Source {
  at::Tensor read(const TensorType& /*type*/) const override {
    throw Error("a parameter from the meta device has no values. Call load_weights first.");
  }
};

int record_python_hook(const std::vector<at::Tensor>& activations, const py::function& hook, std::optional<int> group) {
  const auto call = [held = Object(hook)](const Tensors& gradients) {
    return with_gil([&] {
      Tensors results;
      const py::object given = py::cast(std::vector(gradients.begin(), gradients.end()));
      for (const py::handle result : (*held)(given))
        results.push_back(result.is_none() ? at::Tensor() : result.cast<at::Tensor>());
      return results;
    });
  };
  return record_hook({activations.begin(), activations.end()}, call, group);
}

// The operator's tag makes the recorder read the argument, and hand out what the kernel makes of that.
TORCH_LIBRARY(pipewright, library) {
  library.def("read(Tensor x) -> Tensor", {at::Tag::dynamic_output_shape});
  library.impl("read", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                                       [](const at::Tensor& x) { return x.clone(); }));
}

}  // namespace

std::shared_ptr<torch::nn::Module> skeleton_of(const py::handle& module) {
  const auto skeleton = std::make_shared<Skeleton>();
  fill(*skeleton, module, "", skeleton->transient_buffers);
  return skeleton;
}

void bind_module(py::module_& module) {
  RemoteGradients::set_is_harmless([] {
    if (PyGILState_Check() == 0) return false;
    return py::module_::import("pipewright._optimizer").attr("caller_treats_parameters_apart")().cast<bool>();
  });
  module.def("with_synchronized_norms", [](const py::function& call) {
    const SynchronizedNorms synchronized;
    return call();
  });
  module.def("in_step", &Interception::active);
  module.def("gather_in_step", &gather_in_step, py::call_guard<EngineCall>());
  module.def("is_activation", [](const at::Tensor& tensor) { return Placeholder::in(tensor) != nullptr; });
  module.def("record_hook", &record_python_hook);
  module.def("enter_region", &enter_region);
  module.def("leave_region", &leave_region);
  module.def("is_part", &is_part);
  module.def("lacks_contents", &lacks_contents);
  module.def("has_gpu", [] { return Accelerator::get() != nullptr && Accelerator::get()->count() > 0; });
  module.def("twin_of_cpu", []() -> std::optional<std::string> {
    const std::optional<at::DeviceType> gpu = DeviceFront::twin_of_cpu();
    return gpu ? std::optional(c10::DeviceTypeName(*gpu, /*lower_case=*/true)) : std::nullopt;
  });
  // torch.tensor() reads the tensors in a list with the tracer's key turned off, and that of fake tensors too.
  module.def("read_traced", [](const py::object& read, const py::object& tensor) {
    c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    if (keys.excluded_.has(c10::DispatchKey::Fake) && !lacks_contents(tensor.cast<at::Tensor>()))
      keys.excluded_ = keys.excluded_.remove(kTracerKey);
    const c10::impl::ForceDispatchKeyGuard traced(keys);
    return read(tensor);
  });
  module.def("has_label", &has_label);
  // Asking for a pointer to write through is what a WriteWatch notices.
  module.def("note_raw_read", [](const at::Tensor& tensor) {
    if (tensor.has_storage() && tensor.storage().allocator() != nullptr) tensor.storage().mutable_data();
  });
  module.def("fill_deferred", &fill_deferred);
  module.def("replace_contents", &replace_contents);
  module.def("await_weights", [](const at::Tensor& parameter) {
    replace_contents(parameter,
                     without_contents(TensorType::of(parameter), deferred_storage(std::make_shared<Unloaded>())));
  });
  module.def("deferred", [](const py::function& make) {
    py::object made;
    std::shared_ptr<torch::nn::Module> skeleton;
    detail::construct_deferred([&] {
      made = make();
      if (py::isinstance(made, py::module_::import("torch.nn").attr("Module"))) skeleton = skeleton_of(made);
      return skeleton.get();
    });
    return made;
  });
}

}  // namespace pipewright::python
