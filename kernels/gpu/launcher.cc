#include "kernels/gpu/launcher.h"

#include <absl/log/absl_check.h>

#include <array>
#include <utility>

#include "kernels/cpu/row_interpreter.h"
#include "tensors/threads.h"

namespace pipewright::kernels::gpu {
namespace {

struct Alone {
  int64_t first() const { return 0; }
  int64_t step() const { return 1; }
  float sum(float value) const { return value; }
  float max(float value) const { return value; }
};

static_assert(static_cast<int>(c10::kCPU) == 0);
std::array<Launcher, c10::COMPILE_TIME_MAX_DEVICE_TYPES> launchers{Launcher{launch_on_cpu, launch_program_on_cpu}};

const Launcher& launcher_of(c10::Device device) {
  const Launcher& launcher = launchers[static_cast<int>(device.type())];
  ABSL_CHECK(launcher.kernel != nullptr);
  return launcher;
}

}  // namespace

void launch_on_cpu(const RowKernel& kernel, c10::Device /*device*/) {
  std::visit(
      [](const auto& work) {
        for (int64_t row = 0; row < work.rows.size(); ++row) work(row, Alone());
      },
      kernel);
}

std::optional<std::string> launch_program_on_cpu(const rows::Launch& launch, c10::Device /*device*/) {
  parallel_for(launch.parts, 1, [&](int64_t begin, int64_t end) { cpu::interpret(launch, begin, end); });
  return std::nullopt;
}

Launcher set_launcher(c10::DeviceType type, Launcher launcher) {
  return std::exchange(launchers[static_cast<int>(type)], launcher);
}

void launch(const RowKernel& kernel, c10::Device device) {
  if (std::visit([](const auto& work) { return work.rows.count > 0; }, kernel))
    launcher_of(device).kernel(kernel, device);
}

std::optional<std::string> launch(const rows::Launch& launch, c10::Device device) {
  return launcher_of(device).program(launch, device);
}

}  // namespace pipewright::kernels::gpu
