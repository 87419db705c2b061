// This file binds configs, worlds and launching.
#include <csignal>

#include "launcher/launcher.h"
#include "launcher/membership.h"
#include "launcher/stop_signal.h"
#include "pipewright/pipewright.h"
#include "proto/config.h"
#include "python/bindings/calls.h"

namespace pipewright::python {

void bind_job(py::module_& module) {
  using py::literals::operator""_a;
  const py::call_guard<EngineCall> engine;

  module.attr("version") = PIPEWRIGHT_VERSION;

  py::class_<Config>(module, "Config")
      .def(py::init(&parse_config), "text"_a)
      .def("set", &Config::set, "key"_a, "value"_a)
      .def("to_string", &Config::to_string)
      .def("_settings", [](const Config& config) { return proto::to_settings(config.message()); })
      .def("_resolve",
           [](const Config& config, int ranks) { return Config(proto::resolve(config.message(), ranks)).to_string(); });
  module.def("load_config", [](const std::filesystem::path& file) { return load_config(file).to_string(); });

  py::class_<World>(module, "World")
      .def(py::init([] {
        const EngineCall call;
        return World::join();
      }))
      .def("rank", &World::rank)
      .def("local_rank", &World::local_rank)
      .def("size", &World::size)
      .def("barrier", &World::barrier, engine)
      .def("all_gather", &World::all_gather, "mine"_a, engine);

  module.def(
      "report_failure",
      [](int rank, const std::string& fault) {
        return Membership::report(std::make_exception_ptr(Blame(rank, fault)));
      },
      engine);

  module.def("leave_stop_signals_to", &leave_stop_signals_to);
  module.def("run_launcher",
             [](int ranks, const std::vector<std::string>& command, int max_restarts,
                double grace_seconds) -> std::optional<std::pair<int, std::string>> {
               std::optional<py::error_already_set> interrupt;
               const auto take_signal = [&] {
                 const py::gil_scoped_acquire gil;
                 if (PyErr_CheckSignals() == 0) return 0;
                 interrupt.emplace();
                 return SIGINT;
               };
               const std::optional<Failure> failure = [&] {
                 const EngineCall call;
                 return run_launcher_in_program({ranks, command, max_restarts, grace_seconds}, take_signal);
               }();
               if (interrupt) throw *interrupt;
               if (!failure) return std::nullopt;
               return std::pair(failure->rank(),
                                py::bytes(describe(*failure)).attr("decode")("utf-8", "replace").cast<std::string>());
             });
}

}  // namespace pipewright::python
