#include "checkpoint/safetensors.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include "pipewright/error.h"
#include "proto/settings.h"

namespace pipewright {
namespace {

struct Dtype {
  std::string_view name;
  at::ScalarType type;
  bool is_standard = true;
};
constexpr Dtype kDtypes[] = {{"BOOL", at::kBool},
                             {"U8", at::kByte},
                             {"I8", at::kChar},
                             {"F8_E4M3", at::kFloat8_e4m3fn},
                             {"F8_E5M2", at::kFloat8_e5m2},
                             {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
                             {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
                             {"F8_E8M0", at::kFloat8_e8m0fnu},
                             {"U16", at::kUInt16},
                             {"I16", at::kShort},
                             {"F16", at::kHalf},
                             {"BF16", at::kBFloat16},
                             {"U32", at::kUInt32},
                             {"I32", at::kInt},
                             {"F32", at::kFloat},
                             {"U64", at::kUInt64},
                             {"I64", at::kLong},
                             {"F64", at::kDouble},
                             {"C64", at::kComplexFloat},
                             {"C32", at::kComplexHalf, false},
                             {"C128", at::kComplexDouble, false}};

}  // namespace

TensorType FileTensor::type() const {
  const Dtype* dtype = std::ranges::find(kDtypes, stored_.dtype, &Dtype::name);
  if (dtype == std::end(kDtypes)) {
    throw Error(absl::StrCat(path().string(), " has tensor ", proto::quote(name_), " in the unknown dtype ",
                             proto::quote(stored_.dtype), ". Convert it to F32 or BF16."));
  }
  return {
      .dtype = dtype->type, .sizes = at::DimVector(stored_.shape), .strides = c10::contiguous_strides(stored_.shape)};
}

at::Tensor FileTensor::read(const TensorType& wanted) const {
  const TensorType own = type();
  at::Tensor stored = at::empty(own.sizes, own.dtype == at::kBool ? at::kByte : own.dtype);
  file_->read(stored_.offset, stored.data_ptr(), stored_.bytes);
  if (stored.scalar_type() == wanted.dtype && own.strides == wanted.strides) return stored;
  return at::empty_strided(wanted.sizes, wanted.strides, at::dtype(wanted.dtype)).copy_(stored);
}

FileTensors open_safetensors(const std::shared_ptr<const InputFile>& file) {
  const auto read = [&](int64_t offset, int64_t count) {
    std::string bytes(count, '\0');
    file->read(offset, bytes.data(), count);
    return bytes;
  };
  FileTensors tensors;
  try {
    for (auto& [name, stored] : parse_header(file->size(), read))
      tensors.try_emplace(name, file, name, std::move(stored));
  } catch (const Error& error) {
    throw Error(absl::StrCat(file->path().string(), " ", error.what()));
  }
  return tensors;
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, std::span<const NamedType> tensors,
                                     Dtypes dtypes)
    : file_(path) {
  std::vector<std::pair<std::string, StoredTensor>> listed;
  for (const auto& [name, type] : tensors) {
    const Dtype* dtype = std::ranges::find(kDtypes, type.dtype, &Dtype::type);
    if (dtype == std::end(kDtypes) || (!dtype->is_standard && dtypes == Dtypes::kStandard)) {
      throw Error(absl::StrCat("cannot write ", path.string(), ": '", name, "' is ", type.to_string(),
                               ", which safetensors has no dtype for."));
    }
    listed.push_back(
        {name, {.dtype = std::string(dtype->name), .shape = at::IntArrayRef(type.sizes).vec(), .bytes = type.bytes()}});
  }
  file_.append(format_header(listed));
}

void SafetensorsWriter::append(const at::Tensor& tensor) {
  const at::Tensor packed = tensor.cpu().to_dense().resolve_conj().resolve_neg().contiguous();
  file_.append({static_cast<const char*>(packed.const_data_ptr()), packed.nbytes()});
}

const OutputFile& SafetensorsWriter::finish() {
  file_.finish();
  return file_;
}

}  // namespace pipewright
