// This file binds DistributedModel, and the types that its calls take and return.
#include <absl/cleanup/cleanup.h>

#include "pipewright/pipewright.h"
#include "python/bindings/module.h"
#include "python/bindings/optimizer.h"

namespace pipewright::python {
namespace {

namespace fs = std::filesystem;

struct Batch {
  Object value;

  Batch slice(const Slice& part) const {
    return with_gil([&] {
      const py::object given = py::cast(part);
      // Python may keep the slice, but the notes that the slice takes are gone after this call.
      const absl::Cleanup detach = [&] { given.cast<Slice&>() = Slice(part.index(), part.count()); };
      return Batch{Object(py::module_::import("pipewright._batch").attr("slice_batch")(*value, given))};
    });
  }
};

// Calls `use` without the GIL. `batch` is None, a batch, or if it is `cut` a list of microbatches. `step` returns
// (loss, weight, tensors).
template <class Use>
auto with_batch(const py::object& batch, bool cut, const py::function& step, Use use) {
  const auto bound = [&](const Batch& microbatch) {
    return with_gil([&] {
      auto [loss, weight, tensors] =
          step(*microbatch.value).cast<std::tuple<std::optional<at::Tensor>, std::optional<double>, NamedTensors>>();
      return StepOutput{loss.value_or(at::Tensor()), weight, std::move(tensors)};
    });
  };
  Microbatches<Batch> items;
  for (const py::handle item : cut ? batch : py::tuple())
    items.items.push_back({Object(py::reinterpret_borrow<py::object>(item))});
  const std::optional<Batch> whole = batch.is_none() ? std::nullopt : std::optional(Batch{Object(batch)});
  const EngineCall call;
  return cut ? use(items, bound) : use(whole, bound);
}

JoinedLoss joined_loss(const py::object& function) {
  if (function.is_none()) return nullptr;
  return [held = Object(function)](const NamedTensors& outputs) {
    return with_gil([&] { return (*held)(outputs).cast<at::Tensor>(); });
  };
}

struct Adapted {
  explicit Adapted(const std::vector<py::object>& adapters) {
    for (const py::object& adapter : adapters) all.emplace_back(*owned.emplace_back(adapt_optimizer(adapter)));
  }

  std::vector<std::unique_ptr<torch::optim::Optimizer>> owned;
  Optimizers all;
};

void bind_values(py::module_& module) {
  using py::literals::operator""_a;
  py::class_<Slice>(module, "Slice")
      .def(py::init<int, int>(), "index"_a, "count"_a)
      .def("index", &Slice::index)
      .def("count", &Slice::count)
      .def(
          "__call__",
          [](const Slice& part, const std::optional<at::Tensor>& tensor, int64_t axis) {
            return part(tensor.value_or(at::Tensor()), axis);
          },
          "tensor"_a, "axis"_a = 0)
      .def("rows", &Slice::rows<py::object>, "one_per_row"_a)
      .def("range", &Slice::range, "batch_size"_a);

  py::class_<StepResult>(module, "StepResult")
      .def_property_readonly("loss", &StepResult::loss)
      .def_property_readonly("weight", &StepResult::weight)
      .def_property_readonly("done", &StepResult::done)
      .def_property_readonly("stop_requested", &StepResult::stop_requested)
      .def_property_readonly("overhead_seconds", &StepResult::overhead_seconds)
      .def("each", &StepResult::each, "name"_a)
      .def("concat", &StepResult::concat, "name"_a, "axis"_a = 0);

  py::class_<Verification>(module, "Verification")
      .def_readonly("loss", &Verification::loss)
      .def_readonly("reference_loss", &Verification::reference_loss)
      .def_readonly("worst_parameter", &Verification::worst_parameter)
      .def_readonly("error", &Verification::error)
      .def_readonly("has_draws", &Verification::has_draws)
      .def("__repr__", &Verification::to_string);

  py::class_<Plan>(module, "Plan")
      .def("partitions_of", &Plan::partitions_of, "parameter"_a)
      .def("to_string", &Plan::to_string)
      .def("__str__", &Plan::to_string)
      .def("save", &Plan::save, "file"_a);

  py::class_<Trace>(module, "Trace").def("save", &Trace::save, "file"_a);
}

void bind_steps(py::class_<DistributedModel>& model) {
  model.def("train_step", [](DistributedModel& self, const py::object& batch, bool cut, const py::function& step,
                             bool accumulate, const py::object& loss) {
    const StepOptions options{accumulate, joined_loss(loss)};
    return with_batch(batch, cut, step,
                      [&](const auto& given, const auto& bound) { return self.train_step(given, bound, options); });
  });
  model.def("verify", [](DistributedModel& self, const py::object& batch, bool cut, const py::function& step,
                         const py::object& loss) {
    const JoinedLoss joined = joined_loss(loss);
    return with_batch(batch, cut, step,
                      [&](const auto& given, const auto& bound) { return self.verify(given, bound, joined); });
  });
  model.def("eval_step", [](DistributedModel& self, const py::object& batch, bool cut, const py::function& step) {
    return with_batch(batch, cut, step,
                      [&](const auto& given, const auto& bound) { return self.eval_step(given, bound); });
  });
  model.def("prepare", [](DistributedModel& self, const py::object& batch, bool cut, const py::function& step,
                          const std::vector<py::object>& optimizers, const py::object& loss) {
    const Adapted adapted(optimizers);
    const JoinedLoss joined = joined_loss(loss);
    with_batch(batch, cut, step,
               [&](const auto& given, const auto& bound) { self.prepare(given, bound, adapted.all, joined); });
  });
  model.def("run", [](DistributedModel& self, const py::function& code) {
    const EngineCall call;
    return self.run([&] { return with_gil([&] { return code().cast<NamedTensors>(); }); });
  });
  model.def("update", [](DistributedModel& self, const py::object& adapter) {
    const auto optimizer = adapt_optimizer(adapter);
    const EngineCall call;
    return self.update(*optimizer);
  });
}

Trace trace_module(const py::object& root, const py::object& batch, bool cut, const py::function& step,
                   const Config& config, std::optional<int> ranks, const std::vector<py::object>& optimizers,
                   const py::object& loss) {
  const std::shared_ptr<torch::nn::Module> skeleton = skeleton_of(root);
  const Adapted adapted(optimizers);
  const TraceOptions options{ranks, adapted.all, joined_loss(loss)};
  return with_batch(batch, cut, step, [&](const auto& given, const auto& bound) {
    return trace(skeleton, given, bound, config, options);
  });
}

void bind_files(py::class_<DistributedModel>& model) {
  model.def("load_weights", [](DistributedModel& self, const fs::path& path, bool strict, const py::function& rename,
                               const std::map<std::string, py::object>& converted) {
    LoadOptions options{
        strict, [&](const std::string& name) { return with_gil([&] { return rename(name).cast<std::string>(); }); }};
    for (const auto& [name, make] : converted) {
      auto& function = options.converted[name];
      if (!make.is_none())
        function = [held = Object(make)] { return with_gil([&] { return (*held)().cast<at::Tensor>(); }); };
    }
    const EngineCall call;
    const LoadReport report = self.load_weights(path, options);
    return std::pair(report.missing, report.unexpected);
  });
  model.def("save_weights", &DistributedModel::save_weights, py::call_guard<EngineCall>());
  model.def("save_checkpoint",
            [](DistributedModel& self, const fs::path& folder, const std::vector<py::object>& optimizers,
               const std::string& user_data, int keep, bool background, bool frozen) {
              const Adapted adapted(optimizers);
              const EngineCall call;
              self.save_checkpoint(folder, adapted.all, {user_data, keep, background, frozen});
            });
  model.def("wait_for_checkpoint", &DistributedModel::wait_for_checkpoint, py::call_guard<EngineCall>());
  model.def("resume", [](DistributedModel& self, const fs::path& folder, const std::vector<py::object>& optimizers) {
    const Adapted adapted(optimizers);
    const std::optional<Resumed> resumed = [&] {
      const EngineCall call;
      return self.resume(folder, adapted.all);
    }();
    return resumed ? std::optional(std::vector<py::bytes>(resumed->user_data.begin(), resumed->user_data.end()))
                   : std::nullopt;
  });
}

}  // namespace

void bind_model(py::module_& module) {
  bind_values(module);
  module.def("trace", &trace_module);
  const py::call_guard<EngineCall> engine;
  py::class_<DistributedModel> model(module, "Model");
  model
      .def(py::init([](const World& world, const py::object& root, const Config& config) {
        const std::shared_ptr<torch::nn::Module> skeleton = skeleton_of(root);
        const EngineCall call;
        return DistributedModel(world, skeleton, config);
      }))
      .def("clip_grad_norm", &DistributedModel::clip_grad_norm, engine)
      .def("partition", &DistributedModel::partition)
      .def("replica", &DistributedModel::replica)
      .def("replicas", &DistributedModel::replicas)
      .def("replica_slice", &DistributedModel::replica_slice)
      .def("plan", &DistributedModel::plan)
      .def("local_parameters", &DistributedModel::local_parameters)
      .def(
          "gather_replicas",
          [](DistributedModel& self, const std::optional<at::Tensor>& rows) {
            return self.gather_replicas(rows.value_or(at::Tensor()));
          },
          engine)
      .def("gather_state", &DistributedModel::gather_state, engine)
      .def("gather_gradients", &DistributedModel::gather_gradients, engine)
      .def("gather_weights", &DistributedModel::gather_weights, engine)
      .def("weight_types", &DistributedModel::weight_types)
      .def("gradient_norms", &DistributedModel::gradient_norms, engine)
      .def("parameter_norms", &DistributedModel::parameter_norms, engine);
  bind_steps(model);
  bind_files(model);
}

}  // namespace pipewright::python
