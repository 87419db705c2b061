#include "python/bindings/calls.h"

#include "launcher/failure.h"
#include "proto/python_names.h"

namespace pipewright::python {
namespace {

std::string summary(const py::error_already_set& error) {
  const auto text = py::module_::import("traceback").attr("format_exception_only")(error.value()).cast<py::list>();
  return py::str("").attr("join")(text).attr("strip")().attr("encode")("utf-8", "replace").cast<std::string>();
}

py::str decoded(const char* text) { return py::bytes(text).attr("decode")("utf-8", "replace"); }

// On the rank whose own Python code failed, the original exception is raised again, with a note of where it happened.
void raise(const Error& error) {
  // PyTorch leaves the exception of a parameter's hook set.
  if (PyErr_Occurred() != nullptr) return;
  try {
    std::rethrow_if_nested(error);
  } catch (const Raised& raised) {
    const py::object& exception = raised.error().value();
    if (py::hasattr(exception, "add_note")) exception.attr("add_note")(decoded(error.what()));
    return py::set_error(raised.error().type(), exception);
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
  const py::object type = py::module_::import("pipewright._error").attr("Error");
  const py::object exception = type(decoded(error.what()));
  if (const auto* blame = dynamic_cast<const Blame*>(&error)) exception.attr("rank") = blame->rank();
  py::set_error(type, exception);
}

}  // namespace

Object::Object(py::object object)
    : object_(new py::object(std::move(object)), [](py::object* held) {
        const py::gil_scoped_acquire gil;
        delete held;
      }) {}

Raised::Raised(const py::error_already_set& error) : std::runtime_error(summary(error)), error_(error) {
  if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
}

EngineCall::EngineCall() { released_.emplace(); }

EngineCall::~EngineCall() {
  released_.reset();
  for (const std::string& warning : warnings_) {
    if (PyErr_WarnEx(PyExc_UserWarning, warning.c_str(), 2) != 0) PyErr_WriteUnraisable(nullptr);
  }
}

void bind_errors(py::module_& /*module*/) {
  py::register_local_exception_translator([](std::exception_ptr exception) {
    try {
      std::rethrow_exception(std::move(exception));
    } catch (const Error& error) {
      raise(error);
    } catch (const Raised& raised) {
      py::set_error(raised.error().type(), raised.error().value());
    }
  });
}

}  // namespace pipewright::python

PYBIND11_MODULE(_C, module) {
  pipewright::proto::use_python_names();
  pipewright::python::bind_errors(module);
  pipewright::python::bind_job(module);
  pipewright::python::bind_module(module);
  pipewright::python::bind_model(module);
  pipewright::python::bind_weight_files(module);
}
