#include "launcher/launcher.h"

#include <absl/cleanup/cleanup.h>
#include <absl/crc/crc32c.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/time/clock.h>
#include <fcntl.h>
#include <unistd.h>

#include <csignal>

#include "launcher/environment.h"
#include "launcher/stop_signal.h"
#include "launcher/supervisor.h"

namespace pipewright {
namespace {

constexpr int kMostNodes = 1024;
// Node 0 waits this long for the others to read how the job ended.
constexpr absl::Duration kTimeToRead = absl::Seconds(2);

void check(const LaunchOptions& options) {
  const auto check_range = [](const char* what, int value, int least, int most) {
    if (value < least || value > most)
      throw Error(absl::StrCat(what, " must be from ", least, " to ", most, ", not ", value, "."));
  };
  if (options.command.empty()) throw Error("there is no program to launch. Give its path, and then its arguments.");
  check_range("the number of ranks", options.ranks, 1, kMostRanks);
  check_range("the number of nodes", options.nodes, 1, kMostNodes);
  check_range("the node rank", options.node_rank, 0, options.nodes - 1);
  check_range("the number of restarts", options.max_restarts, 0, 1'000'000);
  if (!(options.grace_seconds >= 0))
    throw Error(absl::StrCat("the grace must be 0 seconds or more, not ", options.grace_seconds, "."));
  if (options.nodes > 1 && !Endpoint::parse(options.rendezvous)) {
    throw Error(
        absl::StrCat("several nodes need a rendezvous as HOST:PORT, with node 0's address and a free port, not \"",
                     options.rendezvous, "\"."));
  }
  if (options.nodes == 1 && !options.rendezvous.empty())
    throw Error("a rendezvous is for several machines. Give the number of nodes too, or leave it out.");
}

// A socket must not take the number of a standard stream that the caller closed.
void fill_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

// This exception ends a wait for other nodes.
struct Interrupted {
  Failure failure;
};

class Node {
 public:
  Node(const LaunchOptions& options, absl::FunctionRef<int()> take_signal)
      : options_(options), take_signal_(take_signal) {
    if (!options.interface.empty()) settings_.interface = options.interface;
    if (settings_.job.empty()) settings_.job = absl::StrCat(absl::ComputeCrc32c(absl::StrJoin(options.command, "\n")));
  }

  std::optional<Failure> run() {
    const JobStore root = find_store();
    for (int restarts = 0;; ++restarts) {
      const JobStore store = root.under(absl::StrCat(restarts));
      std::optional<Failure> failure = start_once(store, restarts);
      if (!failure || failure->kind() == Failure::STOPPED || restarts == options_.max_restarts || !answers(root)) {
        if (options_.node_rank == 0) let_others_leave(store);
        return failure;
      }
      absl::FPrintF(stderr, "pipewright: %s\npipewright: restart %d of %d\n", describe(*failure), restarts + 1,
                    options_.max_restarts);
    }
  }

 private:
  int next_signal() const {
    absl::SleepFor(absl::Milliseconds(options_.nodes > 1 ? 50 : 10));
    return take_signal_();
  }

  void pause() const {
    const int signal = next_signal();
    if (signal == SIGTSTP) std::raise(SIGSTOP);
    if (signal != 0 && signal != SIGTSTP && signal != SIGUSR1 && signal != SIGUSR2)
      throw Interrupted{stopped_by(signal)};
  }

  std::string identity() const {
    return absl::StrFormat("\"%s\" of %d × %d ranks", settings_.job, options_.nodes, options_.ranks);
  }

  JobStore find_store() const {
    Endpoint endpoint{kLoopback};
    if (options_.nodes > 1) {
      endpoint = Endpoint::parse(options_.rendezvous).value();
      const std::string own = own_address(endpoint, settings_.interface);
      if (options_.node_rank == 0) endpoint.host = own;
    }
    if (options_.node_rank != 0) {
      return Rendezvous(node_, settings_.rendezvous_timeout)
          .reach([&] { return endpoint; }, settings_.heartbeat_timeout, [&] { pause(); });
    }
    JobStore store = JobStore::serve(endpoint, settings_.heartbeat_timeout);
    store.set("/nodes", identity());
    return store;
  }

  std::optional<Failure> start_once(const JobStore& store, int restarts) const {
    const Rendezvous rendezvous(node_, settings_.rendezvous_timeout);
    rendezvous.enter(store, "/nodes", identity(), [&] { pause(); });
    Watch watch(store, node_, /*served_by_rank_zero=*/false);
    const auto pause_unless_failed = [&] {
      if (std::optional<Failure> failure = watch.first_failure()) throw Interrupted{*std::move(failure)};
      pause();
    };
    try {
      rendezvous.await_all(store, pause_unless_failed);
      std::optional<Failure> failure = run_ranks(store, watch, restarts);
      if (failure && failure->kind() != Failure::STOPPED) return failure;
      store.set(node_.key("finished", node_.index), "yes");
      if (failure) return failure;
      while (std::ranges::count(node_.read_all(store, "finished"), "") > 0) pause_unless_failed();
      return watch.look();
    } catch (const Interrupted& interrupted) {
      const Failure first = watch.publish(interrupted.failure);
      return interrupted.failure.kind() == Failure::STOPPED ? interrupted.failure : first;
    } catch (const Blame& blame) {
      return watch.publish(make_failure(Failure::STOPPED, blame.rank(), "",
                                        absl::StrCat("node ", blame.rank() / options_.ranks, ": ", blame.fault())));
    } catch (const StoreLost& lost) {
      return watch.publish(lost);
    } catch (const Error& error) {
      watch.publish(
          make_failure(Failure::STOPPED, 0, host_name(), absl::StrCat("node ", node_.index, ": ", error.what())));
      throw;
    }
  }

  std::optional<Failure> run_ranks(const JobStore& store, Watch& watch, int restarts) const {
    const Member first{"rank", options_.node_rank * options_.ranks, options_.nodes * options_.ranks};
    Children ranks;
    for (int local = 0; local < options_.ranks; ++local) {
      const RankEnvironment rank{.rank = first.index + local,
                                 .size = first.size,
                                 .local_rank = local,
                                 .local_size = options_.ranks,
                                 .rendezvous = store.endpoint(),
                                 .job = settings_.job,
                                 .restarts = restarts};
      ranks.spawn(options_.command, child_environment(rank, settings_.interface));
    }
    Supervisor supervisor(ranks, first, store, watch, absl::Seconds(options_.grace_seconds));
    supervisor.run([&] { return next_signal(); });
    return supervisor.outcome();
  }

  bool answers(const JobStore& root) const {
    return options_.node_rank == 0 || JobStore::connect(root.endpoint(), absl::Seconds(3));
  }

  void let_others_leave(const JobStore& store) const {
    const absl::Time deadline = absl::Now() + kTimeToRead;
    while (!Watch::all_left(store, node_) && absl::Now() < deadline) next_signal();
  }

  const LaunchOptions& options_;
  absl::FunctionRef<int()> take_signal_;
  LaunchSettings settings_ = read_launch_settings();
  Member node_{"node", options_.node_rank, options_.nodes, options_.ranks};
};

}  // namespace

std::optional<Failure> run_launcher(const LaunchOptions& options, absl::FunctionRef<int()> take_signal) {
  check(options);
  fill_standard_streams();
  try {
    return Node(options, take_signal).run();
  } catch (const Interrupted& interrupted) {
    return interrupted.failure;
  }
}

std::optional<Failure> run_launcher_in_program(const LaunchOptions& options, absl::FunctionRef<int()> take_signal) {
  if (!StopSignal::are_fatal()) return run_launcher(options, take_signal);
  bool terminated = false;
  const absl::Cleanup end_as_asked = [&] {
    if (terminated) std::raise(SIGTERM);
  };
  StopSignal stop;
  return run_launcher(options, [&] {
    const int signal = stop.take();
    terminated |= signal == SIGTERM;
    return signal != 0 ? signal : take_signal();
  });
}

}  // namespace pipewright
