#include "kernels/gpu/kernel_cache.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>

namespace pipewright::kernels::gpu {
namespace {

namespace fs = std::filesystem;

TEST(KernelCache, CompilesOnceAndSurvivesDamageAndAFolderThatCannotBeMade) {
  const fs::path folder = fs::path(testing::TempDir()) / ("pipewright-kernels-" + std::to_string(getpid()));
  const std::string binary("one\0two\r\n", 9);
  int compiled = 0;
  const auto get = [&](const fs::path& where, const std::string& key) {
    EXPECT_EQ(cached(where, key, [&] { return ++compiled, binary + key; }), binary + key);
    return compiled;
  };
  EXPECT_EQ(get(folder, "a"), 1);
  EXPECT_EQ(get(folder, "a"), 1);
  const fs::path file = *fs::directory_iterator(folder);
  fs::resize_file(file, fs::file_size(file) - 1);
  EXPECT_EQ(get(folder, "a"), 2);
  std::fstream(file).seekp(3) << 'x';
  EXPECT_EQ(get(folder, "a"), 3);
  EXPECT_EQ(get(folder, "a"), 3);
  EXPECT_EQ(get(folder, "b"), 4);
  EXPECT_EQ(get(file / "below", "a"), 5);
  EXPECT_EQ(get({}, "a"), 6);
  EXPECT_EQ(fs::remove_all(folder), 3);
}

}  // namespace
}  // namespace pipewright::kernels::gpu
