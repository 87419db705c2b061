#include "launcher/job_store.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <c10/util/Logging.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <future>
#include <thread>

namespace pipewright {
namespace {

// Runs `call` on a thread of its own, which is left behind if it takes too long. Time is counted in slices, so that a
// job which was suspended as a whole does not give up when it wakes.
template <class Call>
auto within(absl::Duration patience, const std::atomic<bool>& given_up, Call call) -> std::optional<decltype(call())> {
  constexpr absl::Duration kSlice = absl::Milliseconds(100);
  std::packaged_task<decltype(call())()> task(std::move(call));
  auto result = task.get_future();
  std::thread thread(std::move(task));
  for (; patience > absl::ZeroDuration() && !given_up; patience -= kSlice) {
    if (result.wait_for(absl::ToChronoMilliseconds(kSlice)) != std::future_status::ready) continue;
    thread.join();
    return result.get();
  }
  thread.detach();
  return std::nullopt;
}

std::string value_at(c10d::Store& store, const std::string& key) {
  return store.check({key}) ? store.get_to_str(key) : "";
}

}  // namespace

StoreLost::StoreLost(const Endpoint& endpoint, bool silent)
    : Error(absl::StrCat("the rendezvous at ", endpoint.to_string(),
                         silent ? " does not answer: its process is frozen, or the network is cut."
                                : " is gone: its process has exited or crashed.")),
      silent_(silent) {}

// Left to itself, TCPStore would listen on every interface.
JobStore JobStore::serve(Endpoint endpoint, absl::Duration patience) {
  const int listener = bind_to(endpoint);
  const c10d::TCPStoreOptions options{
      .port = endpoint.port, .isServer = true, .waitWorkers = false, .masterListenFd = listener};
  return {c10::make_intrusive<c10d::TCPStore>(endpoint.host, options), endpoint, patience};
}

std::optional<JobStore> JobStore::connect(const Endpoint& endpoint, absl::Duration patience) {
  // c10d logs each try that fails, with a backtrace.
  const absl::Cleanup restore = [level = std::exchange(FLAGS_caffe2_log_level, c10::GLOG_FATAL)] {
    FLAGS_caffe2_log_level = level;
  };
  const auto store = within(patience, false, [endpoint]() -> c10::intrusive_ptr<c10d::Store> {
    try {
      return c10::make_intrusive<c10d::TCPStore>(
          endpoint.host,
          c10d::TCPStoreOptions{.port = endpoint.port, .waitWorkers = false, .timeout = std::chrono::seconds(1)});
    } catch (const std::exception&) {
      return {};
    }
  });
  if (!store || !*store) return std::nullopt;
  (*store)->setTimeout(c10d::Store::kDefaultTimeout);
  return JobStore(*store, endpoint, patience);
}

template <class Call>
auto JobStore::ask(Call call) const {
  std::optional<decltype(call(*store_))> answer;
  try {
    answer = within(patience_, *silent_, [store = store_, call = std::move(call)] { return call(*store); });
  } catch (const std::exception&) {
    throw StoreLost(endpoint_, /*silent=*/false);
  }
  if (answer) return *std::move(answer);
  *silent_ = true;
  throw StoreLost(endpoint_, /*silent=*/true);
}

JobStore JobStore::under(const std::string& prefix) const {
  JobStore nested = *this;
  absl::StrAppend(&nested.prefix_, prefix, "/");
  return nested;
}

c10::intrusive_ptr<c10d::Store> JobStore::open_store() const {
  const std::optional<JobStore> other = connect(endpoint_, patience_);
  if (!other) throw StoreLost(endpoint_, /*silent=*/false);
  return c10::make_intrusive<c10d::PrefixStore>(prefix_, other->store_);
}

// The check makes sure that the server has the value before this process exits.
void JobStore::set(const std::string& key, const std::string& value) const {
  ask([key = full(key), value](c10d::Store& store) {
    store.set(key, value);
    return store.check({key});
  });
}

std::string JobStore::claim(const std::string& key, const std::string& value) const {
  return ask([key = full(key), value](c10d::Store& store) { return store.compareSet(key, std::string(), value); });
}

std::string JobStore::get(const std::string& key) const {
  return ask([key = full(key)](c10d::Store& store) { return value_at(store, key); });
}

std::vector<std::string> JobStore::get_all(const std::string& stem, int count) const {
  return ask([stem = full(stem), count](c10d::Store& store) {
    std::vector<std::string> values(count);
    for (int i = 0; i < count; ++i) values[i] = value_at(store, absl::StrCat(stem, i));
    return values;
  });
}

}  // namespace pipewright
