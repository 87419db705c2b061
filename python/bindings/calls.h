// This file handles calls between Python and the engine. The engine runs without the GIL, and takes it for each
// callback.
#pragma once

#include <c10/util/Exception.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <stdexcept>

namespace pipewright::python {

namespace py = pybind11;

// An Object holds a Python object, and may be copied and dropped without the GIL.
class Object {
 public:
  explicit Object(py::object object);
  // Dereference only while holding the GIL.
  const py::object& operator*() const { return *object_; }
  const py::object* operator->() const { return object_.get(); }

 private:
  std::shared_ptr<py::object> object_;
};

// Raised carries an exception from Python code through the engine.
class Raised : public std::runtime_error {
 public:
  explicit Raised(const py::error_already_set& error);
  const py::error_already_set& error() const { return error_; }

 private:
  py::error_already_set error_;
};

template <class Call>
auto with_gil(Call&& call) {
  const py::gil_scoped_acquire gil;
  try {
    return std::forward<Call>(call)();
  } catch (const py::error_already_set& error) {
    throw Raised(error);
  }
}

// An EngineCall surrounds a call into the engine. It releases the GIL, and afterwards raises the engine's warnings as
// Python's.
class EngineCall final : c10::WarningHandler {
 public:
  EngineCall();
  ~EngineCall() override;

 private:
  void process(const c10::Warning& warning) override { warnings_.push_back(warning.msg()); }

  std::vector<std::string> warnings_;
  c10::WarningUtils::WarningHandlerGuard guard_{this};
  std::optional<py::gil_scoped_release> released_;
};

void bind_errors(py::module_& module);
void bind_job(py::module_& module);
void bind_model(py::module_& module);
void bind_module(py::module_& module);
void bind_weight_files(py::module_& module);

}  // namespace pipewright::python
