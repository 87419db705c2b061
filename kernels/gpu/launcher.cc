#include "kernels/gpu/launcher.h"

#include <absl/log/absl_check.h>

#include <array>
#include <utility>

namespace pipewright::kernels::gpu {
namespace {

struct Alone {
  int64_t first() const { return 0; }
  int64_t step() const { return 1; }
  float sum(float value) const { return value; }
  float max(float value) const { return value; }
};

static_assert(static_cast<int>(c10::kCPU) == 0);
std::array<Launcher, c10::COMPILE_TIME_MAX_DEVICE_TYPES> launchers{launch_on_cpu};

}  // namespace

void launch_on_cpu(const RowKernel& kernel, c10::Device /*device*/) {
  std::visit(
      [](const auto& work) {
        for (int64_t row = 0; row < work.rows.size(); ++row) work(row, Alone());
      },
      kernel);
}

Launcher set_launcher(c10::DeviceType type, Launcher launcher) {
  return std::exchange(launchers[static_cast<int>(type)], launcher);
}

void launch(const RowKernel& kernel, c10::Device device) {
  const Launcher launcher = launchers[static_cast<int>(device.type())];
  ABSL_CHECK(launcher != nullptr);
  if (std::visit([](const auto& work) { return work.rows.count > 0; }, kernel)) launcher(kernel, device);
}

}  // namespace pipewright::kernels::gpu
