// This file binds the reading and writing of safetensors files, one tensor at a time.
#include "checkpoint/weight_files.h"

#include "python/bindings/calls.h"

namespace pipewright::python {

void bind_weight_files(py::module_& module) {
  const py::call_guard<EngineCall> engine;
  py::class_<FileTensor>(module, "FileTensor")
      .def("meta", [](const FileTensor& tensor) { return tensor.type().empty(at::kMeta); })
      .def("read", [](const FileTensor& tensor) { return tensor.read(tensor.type()); }, engine);
  module.def("open_weights", &open_weights, engine);

  py::class_<SafetensorsWriter>(module, "SafetensorsWriter")
      .def(py::init([](const std::filesystem::path& file, const std::vector<std::pair<std::string, at::Tensor>>& like) {
        std::vector<NamedType> types;
        types.reserve(like.size());
        for (const auto& [name, tensor] : like) types.push_back({name, TensorType::of(tensor)});
        return std::make_unique<SafetensorsWriter>(file, types);
      }))
      .def("append", &SafetensorsWriter::append, engine)
      .def("finish", [](SafetensorsWriter& writer) { writer.finish(); }, engine);
}

}  // namespace pipewright::python
