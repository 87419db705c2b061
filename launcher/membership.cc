#include "launcher/membership.h"

#include <absl/cleanup/cleanup.h>
#include <absl/crc/crc32c.h>
#include <absl/log/absl_check.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "launcher/background_task.h"
#include "launcher/stop_signal.h"
#include "proto/file_bytes.h"

namespace pipewright {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kTimeBetweenPolls = absl::Milliseconds(100);
constexpr absl::Duration kTimeToNotice = absl::Seconds(2);
// A rank that serves the store stays this long after a failure, so that all can read it.
constexpr absl::Duration kTimeToRead = absl::Seconds(1);

constexpr const char* kOnlyLoopback =
    " MASTER_ADDR leads to this machine's loopback, which no other machine can reach. For several machines, give an "
    "address instead, or name the interface to use in PIPEWRIGHT_INTERFACE.";

std::atomic<Membership*> current = nullptr;
std::terminate_handler earlier_handler = nullptr;

[[noreturn]] void on_uncaught_exception() {
  if (const std::exception_ptr cause = std::current_exception()) {
    if (!Membership::report(cause)) absl::FPrintF(stderr, "pipewright: %s\n", message_of(cause));
    exit_with_failure();
  }
  earlier_handler();
  std::abort();
}

void pause() { absl::SleepFor(absl::Milliseconds(20)); }

// Returns the file in which rank 0 leaves its address, on one machine and under a launcher that gives none.
fs::path address_file(const RankEnvironment& environment) {
  const fs::path folder = fs::temp_directory_path() / absl::StrCat("pipewright-", getuid());
  mkdir(folder.c_str(), 0700);
  if (struct stat status{};
      lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != getuid()) {
    throw Error(absl::StrCat(folder.string(), " is not a folder of this user's own. Set TMPDIR to one that is."));
  }
  return folder / absl::StrCat("job-", absl::ComputeCrc32c(host_name() + environment.job));
}

std::string identity_of(const RankEnvironment& environment) {
  return absl::StrCat("\"", environment.job, "\" of ", environment.size, " ranks");
}

}  // namespace

Membership::Membership(const RankEnvironment& environment, std::function<void()> close_connections)
    : environment_(environment),
      member_{"rank", environment.rank, environment.size},
      close_connections_(std::move(close_connections)) {
  const LaunchSettings settings = read_launch_settings();
  address_ = listening_address(environment, settings.interface);
  const bool may_be_cut_off = !environment.local_size && is_loopback(address_);
  const Rendezvous rendezvous(member_, settings.rendezvous_timeout, may_be_cut_off ? kOnlyLoopback : "");
  const absl::Cleanup withdraw_address = [&] {
    if (std::error_code ignored; root_ && serves() && !environment.rendezvous)
      fs::remove(address_file(environment), ignored);
  };
  store_ = find_store(rendezvous, settings);
  if (environment.rank == 0) store_->claim("job", identity_of(environment));
  rendezvous.enter(*store_, "job", identity_of(environment), pause);

  if (environment.launcher == Launcher::kPipewright)
    store_->set(member_.key("process", member_.index), absl::StrCat(getpid()));

  // Pipewright's own launcher takes its ranks with it. Others may leave them behind.
  const auto check_launcher = [this, parent = getppid()]() -> std::optional<Failure> {
    if (environment_.launcher == Launcher::kPipewright || getppid() == parent || StopSignal::is_stopping())
      return std::nullopt;
    return make_failure(Failure::TOLD, environment_.rank, host_name(), "its launcher has exited or was killed.");
  };
  watch_.emplace(*store_, member_, !environment.launcher_serves_store,
                 std::bind_front(&Membership::end_if_untold, this), check_launcher);
  current = this;
  try {
    meet(rendezvous, *store_);
    backend_store_ = store_->open_store();
  } catch (...) {
    const Failure first = fail(std::current_exception());
    leave();
    throw Blame(first.rank(), first.message());
  }
}

Membership::~Membership() { leave(); }

void Membership::leave() {
  current = nullptr;
  std::call_once(telling_, [&] { told_.Notify(); });
  leaving_.Notify();
  if (monitor_.joinable()) monitor_.join();
  if (serves() && has_failed()) absl::SleepFor(kTimeToRead);
  watch_.reset();
}

JobStore Membership::find_store(const Rendezvous& rendezvous, const LaunchSettings& settings) {
  std::optional<Endpoint> endpoint = environment_.rendezvous;
  // A name that leads to this machine's loopback may lead to another address than the one that rank 0 listens on.
  if (endpoint &&
      (environment_.is_one_machine() || (!environment_.launcher_serves_store && leads_to_loopback(*endpoint))))
    endpoint->host = address_;
  if (serves()) {
    root_ = JobStore::serve({address_, endpoint ? endpoint->port : uint16_t{0}}, settings.heartbeat_timeout);
    if (!endpoint) proto::write_file(address_file(environment_), root_->endpoint().to_string());
  } else {
    const auto locate = [&] {
      std::string text;
      return endpoint || !(std::ifstream(address_file(environment_)) >> text) ? endpoint : Endpoint::parse(text);
    };
    root_ = rendezvous.reach(locate, settings.heartbeat_timeout, pause);
  }

  // torchrun keeps its store over a restart, old keys and all, and its count of restarts may differ between machines.
  // So there rank 0 draws a prefix, and tells it to each rank under a key that this rank has drawn.
  prefix_ = absl::StrCat(environment_.restarts);
  if (environment_.launcher == Launcher::kTorchrun && environment_.launcher_serves_store) {
    prefix_ = unique_name();
    if (environment_.rank != 0) {
      root_->set(member_.key("hello", environment_.rank), prefix_);
      prefix_ = rendezvous.await(*root_, "welcome/" + prefix_, pause);
    }
  }
  return root_->under(prefix_);
}

void Membership::meet(const Rendezvous& rendezvous, const JobStore& store) {
  rendezvous.await_all(store, [&] {
    if (has_failed()) throw Error("the job has failed.");
    if (environment_.launcher == Launcher::kTorchrun && environment_.rank == 0) {
      for (const std::string& name : member_.read_all(*root_, "hello")) root_->set("welcome/" + name, prefix_);
    }
    pause();
  });
}

void Membership::monitor(std::function<bool()> poll) {
  ABSL_CHECK(!monitor_.joinable());
  monitor_ = std::thread([this, poll = std::move(poll)] {
    try {
      for (int busy = 0; !leaving_.WaitForNotificationWithTimeout(kTimeBetweenPolls) && !has_failed();) {
        const int before = std::exchange(busy, poll() ? 1 : 0);
        waiting() += busy - before;
      }
    } catch (...) {
      publish(std::current_exception());
    }
  });
}

Failure Membership::fail(const std::exception_ptr& cause) { return tell(publish(cause)); }

Failure Membership::publish(const std::exception_ptr& cause) {
  try {
    std::rethrow_exception(cause);
  } catch (const StoreLost& lost) {
    return watch_->publish(lost);
  } catch (const NcclError& error) {
    return publish(error);
  } catch (const c10::DistBackendError& error) {
    // c10d's watchdog throws this on its own thread, as it does when a kernel has faulted.
    return publish(NcclError::from_c10d(error.what_without_backtrace()));
  } catch (const Blame& blame) {
    std::string host;
    try {
      if (!has_failed()) host = member_.host_of(*store_, blame.rank());
    } catch (const StoreLost&) {
      host.clear();
    }
    return watch_->publish(make_failure(Failure::TOLD, blame.rank(), host, blame.fault()));
  } catch (...) {
    return watch_->publish(make_failure(Failure::TOLD, environment_.rank, host_name(), message_of(cause)));
  }
}

Failure Membership::publish(const NcclError& error) {
  const Failure own = make_failure(Failure::TOLD, environment_.rank, host_name(), error.what());
  if (error.kind() == NcclError::Kind::kLocal) return watch_->publish(own);
  return watch_->explain(own, /*timed_out=*/error.kind() == NcclError::Kind::kTimeout);
}

Failure Membership::lose_link(std::string_view message, bool timed_out) {
  return tell(watch_->explain(make_failure(Failure::TOLD, environment_.rank, host_name(), message), timed_out));
}

Failure Membership::tell(const Failure& first) {
  std::call_once(telling_, [&] {
    if (environment_.launcher == Launcher::kTorchrun) write_torchrun_error_file(first, environment_.rank);
    told_.Notify();
  });
  return first;
}

void Membership::end_if_untold(const Failure& first) {
  close_connections_();
  if (told_.WaitForNotificationWithTimeout(kTimeToNotice)) return;
  say_last_words(tell(first));
  exit_with_failure();
}

// Pipewright's launcher prints the failure once, after all other output.
void Membership::say_last_words(const Failure& first) const {
  if (environment_.launcher != Launcher::kPipewright) absl::FPrintF(stderr, "pipewright: %s\n", describe(first));
}

bool Membership::report(const std::exception_ptr& cause) {
  // Publishing would close the connections that the background task needs.
  await_background_task();
  Membership* membership = current;
  if (membership == nullptr) return false;
  membership->say_last_words(membership->fail(cause));
  if (membership->serves()) absl::SleepFor(kTimeToRead);
  return true;
}

void Membership::report_uncaught_exceptions() {
  static std::once_flag installed;
  std::call_once(installed, [] { earlier_handler = std::set_terminate(on_uncaught_exception); });
}

}  // namespace pipewright
