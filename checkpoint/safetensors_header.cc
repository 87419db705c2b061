#include "checkpoint/safetensors_header.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <bit>
#include <cstring>

#include "pipewright/error.h"

namespace pipewright {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little);
constexpr int64_t kLengthBytes = 8;
constexpr size_t kMostAxes = 64;
constexpr std::string_view kMetadata = "__metadata__";

std::string shown(std::string_view text) {
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(text.substr(0, 200)), "\"");
}

[[noreturn]] void refuse(std::string_view name, std::string_view fault) {
  throw Error(absl::StrCat("is damaged: tensor ", shown(name), " ", fault, "."));
}

std::vector<int64_t> counts(const json& entry, const char* field, std::string_view name) {
  const auto is_count = [](const json& number) {
    return number.is_number_unsigned() && number.get<uint64_t>() <= INT64_MAX;
  };
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array() || list->size() > kMostAxes ||
      !std::all_of(list->begin(), list->end(), is_count)) {
    refuse(name, absl::StrCat("has no list of whole numbers as its ", field));
  }
  return list->get<std::vector<int64_t>>();
}

// The returned offset counts from the end of the header.
StoredTensor parse_entry(std::string_view name, const json& entry) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string()) refuse(name, "has no dtype");
  StoredTensor tensor{entry["dtype"].get<std::string>(), counts(entry, "shape", name)};
  // Strides must not overflow either, so an axis of length 0 does not excuse the others.
  const int width = element_bits(tensor.dtype);
  int64_t bits = std::max(width, 1);
  for (const int64_t length : tensor.shape) {
    if (__builtin_mul_overflow(bits, std::max<int64_t>(length, 1), &bits)) refuse(name, "has an impossible shape");
  }
  if (std::ranges::count(tensor.shape, 0) > 0) bits = 0;
  const std::vector<int64_t> ends = counts(entry, "data_offsets", name);
  tensor.bytes = ends.size() == 2 ? ends[1] - ends[0] : -1;
  if (tensor.bytes < 0 || (width > 0 && (bits % 8 != 0 || tensor.bytes != bits / 8)))
    refuse(name, "has data_offsets that do not fit its shape");
  tensor.offset = ends[0];
  return tensor;
}

void place_in_file(StoredTensors& tensors, int64_t start, int64_t file_bytes) {
  std::vector<StoredTensors::value_type*> ordered;
  for (auto& entry : tensors) ordered.push_back(&entry);
  std::ranges::sort(ordered, {},
                    [](const auto* entry) { return std::pair(entry->second.offset, entry->second.bytes); });
  int64_t end = start;
  for (auto* entry : ordered) {
    auto& [name, tensor] = *entry;
    if (tensor.offset != end - start) refuse(name, "overlaps another, or follows a gap");
    if (tensor.bytes > file_bytes - end)
      throw Error(absl::StrCat("is cut off, in tensor ", shown(name), ". Copy or download it again."));
    tensor.offset = end;
    end += tensor.bytes;
  }
  if (end != file_bytes)
    throw Error(absl::StrCat("is damaged: it has ", file_bytes - end, " bytes that belong to no tensor."));
}

[[noreturn]] void refuse_other_format(std::string_view start) {
  if (start.starts_with("PK") || (start[0] == '\x80' && start[1] >= 2 && start[1] <= 5)) {
    throw Error(
        "is a pickle or a zip archive, as torch.save writes, and not a safetensors file. Convert it with "
        "safetensors.torch.save_file.");
  }
  if (start.starts_with("version ")) throw Error("is a Git LFS pointer, not the weights. Run `git lfs pull`.");
  if (start.starts_with("GGUF")) throw Error("is a GGUF file. Download the model's safetensors files instead.");
  if (start.starts_with("\x89HDF")) throw Error("is an HDF5 file. Download the model's safetensors files instead.");
  if (start.starts_with('<')) throw Error("is a web page, not the weights. Download the file that the page links to.");
  throw Error("is not a safetensors file: it does not start with a JSON header.");
}

}  // namespace

int element_bits(std::string_view dtype) {
  using Width = std::pair<std::string_view, int>;
  static constexpr Width kWidths[] = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},        {"U8", 8},          {"I8", 8},
      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"U16", 16},
      {"I16", 16},    {"F16", 16},    {"BF16", 16},   {"U32", 32},        {"I32", 32},        {"F32", 32},
      {"C32", 32},    {"U64", 64},    {"I64", 64},    {"F64", 64},        {"C64", 64},        {"C128", 128}};
  const Width* found = std::ranges::find(kWidths, dtype, &Width::first);
  return found == std::end(kWidths) ? 0 : found->second;
}

StoredTensors parse_header(int64_t file_bytes, absl::FunctionRef<std::string(int64_t, int64_t)> read) {
  if (file_bytes <= kLengthBytes)
    throw Error(absl::StrCat("is cut off: it has only ", file_bytes, " bytes. Copy or download it again."));
  const std::string start = read(0, kLengthBytes + 1);
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  // Writers may pad the JSON in front. Text has spaces too, but its first bytes make no likely length.
  const bool is_padded = absl::ascii_isspace(start.back()) && length <= UINT32_MAX;
  if (start.back() != '{' && !is_padded) refuse_other_format(start);
  if (length > kLongestHeader) {
    throw Error(absl::StrCat("claims a header of ", length, " bytes, and the limit is ", kLongestHeader >> 20,
                             " MiB. It is damaged, or must be split."));
  }
  const int64_t data_start = kLengthBytes + static_cast<int64_t>(length);
  if (data_start > file_bytes) throw Error("is cut off, in its header. Copy or download it again.");

  const json header = json::parse(read(kLengthBytes, data_start - kLengthBytes), nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) throw Error("is damaged: its header is not a JSON object.");
  StoredTensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name != kMetadata) tensors[name] = parse_entry(name, entry);
  }
  place_in_file(tensors, data_start, file_bytes);
  return tensors;
}

std::string format_header(const std::vector<std::pair<std::string, StoredTensor>>& tensors) {
  // transformers refuses a file that does not name its framework.
  json header{{kMetadata, {{"format", "pt"}}}};
  for (int64_t end = 0; const auto& [name, tensor] : tensors) {
    if (header.contains(name)) throw Error(absl::StrCat("two tensors are called ", shown(name), ". Rename one."));
    header[name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {end, end + tensor.bytes}}};
    end += tensor.bytes;
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (std::ssize(text) > kLongestHeader)
    throw Error(absl::StrCat(tensors.size(), " tensors are too many for one safetensors file."));
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  return std::string(length.begin(), length.end()) + text;
}

}  // namespace pipewright
