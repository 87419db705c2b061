// Preloaded, it makes LibTorch give another version.
#include <map>
#include <string>

namespace caffe2 {

// NOLINTNEXTLINE(readability-identifier-naming)
const std::map<std::string, std::string>& GetBuildOptions() {
  static const std::map<std::string, std::string> options{{"TORCH_VERSION", "1.13.0"}};
  return options;
}

}  // namespace caffe2
