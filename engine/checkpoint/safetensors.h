// Tensors in safetensors files, read and written one at a time. Every failure is an Error that names the file.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>

#include "engine/checkpoint/file.h"
#include "engine/checkpoint/safetensors_header.h"
#include "tracer/deferred.h"

namespace pipewright {

// One tensor of an open file.
class FileTensor final : public Source {
 public:
  FileTensor(std::shared_ptr<const InputFile> file, StoredTensor stored)
      : file_(std::move(file)), stored_(std::move(stored)) {}

  const std::filesystem::path& path() const { return file_->path(); }
  // As it is stored.
  TensorType type() const;
  // `wanted` has the stored sizes, and any dtype and dense strides.
  at::Tensor read(const TensorType& wanted) const override;

 private:
  std::shared_ptr<const InputFile> file_;
  StoredTensor stored_;
};
using FileTensors = std::map<std::string, FileTensor>;

// Reads the header only.
FileTensors open_safetensors(const std::shared_ptr<const InputFile>& file);

struct NamedType {
  std::string name;
  TensorType type;
};

class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, std::span<const NamedType> tensors);

  // Each of the tensors, in their order.
  void append(const at::Tensor& tensor);
  const OutputFile& finish();

 private:
  OutputFile file_;
};

}  // namespace pipewright
