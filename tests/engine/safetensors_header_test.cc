#include "checkpoint/safetensors_header.h"

#include <gmock/gmock.h>

#include "pipewright/error.h"

namespace pipewright {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::string length_bytes(uint64_t length) { return {reinterpret_cast<const char*>(&length), sizeof length}; }
std::string file_of(const std::string& header, size_t data) {
  return length_bytes(header.size()) + header + std::string(data, 'x');
}

StoredTensors parse(const std::string& file) {
  return parse_header(std::ssize(file), [&](int64_t offset, int64_t bytes) { return file.substr(offset, bytes); });
}

TEST(SafetensorsHeader, AnOversizedOneIsRefusedUnread) {
  const auto read = [](int64_t, int64_t bytes) {
    EXPECT_LT(bytes, 16);
    return length_bytes(uint64_t{1} << 39) + "{";
  };
  EXPECT_THAT([&] { parse_header(int64_t{1} << 40, read); }, ThrowsMessage<Error>(HasSubstr("the limit is 32 MiB")));
}

TEST(SafetensorsHeader, MayBePaddedAndHaveDtypesThatArePackedOrNew) {
  const std::string header =
      " \n\t"
      R"({"__metadata__":null,"a":{"dtype":"F4","shape":[2,3],"data_offsets":[0,3]},)"
      R"("b":{"dtype":"F3","shape":[8],"data_offsets":[3,6],"extra":1}}  )";
  const StoredTensors tensors = parse(file_of(header, 6));
  EXPECT_EQ(tensors.at("b"), (StoredTensor{"F3", {8}, 8 + std::ssize(header) + 3, 3}));
}

TEST(SafetensorsHeader, EachFaultIsNamed) {
  const auto one = [](const std::string& entry, size_t data) { return file_of(R"({"a":{)" + entry + "}}", data); };
  const std::pair<std::string, const char*> faults[] = {
      {"", "is cut off"},
      {"PK\3\4 and the rest", "as torch.save writes"},
      {"version https://git-lfs", "Git LFS pointer"},
      {length_bytes(100) + "{", "in its header"},
      {file_of(R"({"a":)" + std::string(1 << 20, '['), 0), "not a JSON object"},
      {"GGUF and the rest", "is a GGUF file"},
      {"<!DOCTYPE html>", "is a web page"},
      {"Download failed", "not a safetensors file"},
      {one(R"("dtype":"F4","shape":[3],"data_offsets":[0,1])", 1), "do not fit its shape"},
      {one(R"("dtype":"F3","shape":[1],"data_offsets":[4,0])", 4), "do not fit its shape"},
      {one(R"("dtype":"F32","shape":[-1],"data_offsets":[0,4])", 4), "as its shape"},
      {one(R"("dtype":"F32","shape":[0,4611686018427387904],"data_offsets":[0,0])", 0), "impossible shape"},
      {one(R"("dtype":"F32","shape":[2],"data_offsets":[0,4])", 4), "do not fit its shape"},
      {one(R"("dtype":"F32","shape":[1],"data_offsets":[4,8])", 8), "follows a gap"},
      {one(R"("dtype":"F32","shape":[1],"data_offsets":[0,4])", 3), "is cut off, in tensor \"a\""},
      {one(R"("dtype":"F32","shape":[1],"data_offsets":[0,4])", 5), "belong to no tensor"},
  };
  for (const auto& [file, message] : faults)
    EXPECT_THAT([&] { parse(file); }, ThrowsMessage<Error>(HasSubstr(message)));
}

}  // namespace
}  // namespace pipewright
