// These classes read and write the tensors of safetensors files, one at a time. Every failure is an Error that names
// the file.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>

#include "checkpoint/file.h"
#include "checkpoint/safetensors_header.h"
#include "tensors/deferred.h"

namespace pipewright {

// A FileTensor is one tensor of an open file.
class FileTensor final : public Source {
 public:
  FileTensor(std::shared_ptr<const InputFile> file, std::string name, StoredTensor stored)
      : file_(std::move(file)), name_(std::move(name)), stored_(std::move(stored)) {}

  const std::filesystem::path& path() const { return file_->path(); }
  const StoredTensor& stored() const { return stored_; }
  // Returns the type that the tensor is stored with. It throws if LibTorch has no such dtype.
  TensorType type() const;
  // `wanted` has the stored sizes, and any dtype and dense strides.
  at::Tensor read(const TensorType& wanted) const override;

 private:
  std::shared_ptr<const InputFile> file_;
  std::string name_;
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
  // The format has no names for complex32 and complex128. Our extended names are for files that only Pipewright reads.
  enum class Dtypes : uint8_t { kStandard, kExtended };

  SafetensorsWriter(const std::filesystem::path& path, std::span<const NamedType> tensors,
                    Dtypes dtypes = Dtypes::kStandard);

  // Call once for each tensor, in the order given to the constructor.
  void append(const at::Tensor& tensor);
  const OutputFile& finish();

 private:
  OutputFile file_;
};

}  // namespace pipewright
