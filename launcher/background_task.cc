#include "launcher/background_task.h"

#include <absl/log/absl_check.h>
#include <absl/strings/str_format.h>
#include <unistd.h>

#include <cstdlib>
#include <future>
#include <mutex>

#include "launcher/failure.h"

namespace pipewright {
namespace {

struct Task {
  std::mutex mutex;  // Any thread may be the one that ends the process.
  pid_t process = getpid();
  std::future<void> outcome;
};

Task& task() {
  static Task& only = *new Task;
  return only;
}

// A forked child has a copy of the task, but not its thread.
bool is_inherited() { return task().process != getpid(); }

void finish_at_exit() {
  await_background_task();
  if (const std::exception_ptr failure = take_background_failure()) {
    absl::FPrintF(stderr, "pipewright: %s\n", message_of(failure));
    exit_with_failure();
  }
}

}  // namespace

void start_background_task(std::function<void()> work) {
  static std::once_flag registered;
  std::call_once(registered, [] { std::atexit(finish_at_exit); });
  const std::scoped_lock lock(task().mutex);
  ABSL_CHECK(!task().outcome.valid());
  task().process = getpid();
  task().outcome = std::async(std::launch::async, std::move(work));
}

void await_background_task() {
  if (is_inherited()) return;
  const std::scoped_lock lock(task().mutex);
  if (task().outcome.valid()) task().outcome.wait();
}

std::exception_ptr take_background_failure() {
  if (is_inherited()) return nullptr;
  const std::scoped_lock lock(task().mutex);
  std::future<void>& outcome = task().outcome;
  if (!outcome.valid() || outcome.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return nullptr;
  return failure_of([&] { outcome.get(); });
}

}  // namespace pipewright
