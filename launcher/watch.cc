#include "launcher/watch.h"

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include <algorithm>

#include "launcher/stop_signal.h"

namespace pipewright {
namespace {

constexpr absl::Duration kBeat = absl::Milliseconds(250);
constexpr int kBeatsToExplain = 5;
constexpr const char* kFailure = "failure";
// Any other pulse is "BEATS-SINCE-WAITING BEATS".
constexpr const char* kLeft = "left";

std::optional<Failure> parse(const std::string& text) {
  Failure failure;
  return !text.empty() && failure.ParseFromString(text) ? std::optional(failure) : std::nullopt;
}

}  // namespace

Watch::Watch(JobStore store, Member member, bool served_by_rank_zero, std::function<void(const Failure&)> on_failure,
             std::function<std::optional<Failure>()> check)
    : store_(std::move(store)),
      member_(std::move(member)),
      served_by_rank_zero_(served_by_rank_zero),
      on_failure_(std::move(on_failure)),
      check_(std::move(check)),
      thread_(&Watch::run, this) {}

Watch::~Watch() {
  stop_.Notify();
  thread_.join();
  try {
    if (!store_lost_) mark_left(store_, member_);
  } catch (const StoreLost&) {
    return;
  }
}

void Watch::mark_left(const JobStore& store, const Member& member) {
  store.set(member.key("pulse", member.index), kLeft);
}

bool Watch::all_left(const JobStore& store, const Member& member) {
  return std::ranges::all_of(member.read_all(store, "pulse"),
                             [](const std::string& pulse) { return pulse.empty() || pulse == kLeft; });
}

std::optional<Failure> Watch::first_failure() const {
  const std::scoped_lock lock(mutex_);
  return first_;
}

std::optional<Failure> Watch::look() {
  if (std::optional<Failure> failure = parse(store_.get(kFailure))) keep(*std::move(failure));
  return first_failure();
}

Failure Watch::keep(Failure failure) {
  const std::scoped_lock lock(mutex_);
  if (!first_) first_ = std::move(failure);
  return *first_;
}

Failure Watch::publish(const Failure& failure) {
  if (first_failure() || store_lost_) return keep(failure);
  try {
    return keep(parse(store_.claim(kFailure, failure.SerializeAsString())).value_or(failure));
  } catch (const StoreLost& lost) {
    // Rank 0 may just have finished, but a launcher that is gone has failed before this did.
    store_lost_ = true;
    return served_by_rank_zero_ ? keep(failure) : publish(lost);
  }
}

Failure Watch::publish(const StoreLost& lost) {
  store_lost_ = true;
  // Without an answer, the other side's failure cannot be told from this one's. The other side blames this one too.
  const bool own = lost.silent() && !served_by_rank_zero_;
  return keep(make_failure(lost.silent() ? Failure::TOLD : Failure::GONE, own ? member_.index * member_.ranks_each : 0,
                           own ? host_name() : "", lost.what()));
}

Failure Watch::blame(Failure::Kind kind, int other, std::string_view fault) const {
  return make_failure(kind, other * member_.ranks_each, member_.host_of(store_, other),
                      absl::StrCat(member_.kind == "rank" ? "it " : "its launcher ", fault));
}

void Watch::run() {
  while (!first_failure()) {
    try {
      if (std::optional<Failure> found = check_ ? check_() : std::nullopt) publish(*found);
      if (!store_lost_) beat();
    } catch (const StoreLost& lost) {
      store_lost_ = true;
      if (lost.silent() || !(served_by_rank_zero_ || StopSignal::is_stopping())) publish(lost);
    }
    if (!first_failure() && stop_.WaitForNotificationWithTimeout(kBeat)) return;
  }
  if (on_failure_) on_failure_(first_failure().value());
}

void Watch::beat() {
  beats_since_waiting_ = waiting_ > 0 ? 0 : beats_since_waiting_ + 1;
  store_.set(member_.key("pulse", member_.index), absl::StrCat(beats_since_waiting_, " ", ++beats_));
  if (look()) return;

  for (int step = 1; step < member_.size; ++step) {
    const int next = (member_.index + step) % member_.size;
    const std::string pulse = store_.get(member_.key("pulse", next));
    if (pulse.empty() || pulse == kLeft) continue;
    const std::string felt = absl::StrCat(next, " ", pulse);
    unchanged_ = std::exchange(felt_, felt) == felt ? unchanged_ + kBeat : absl::ZeroDuration();
    if (unchanged_ >= store_.patience()) {
      publish(blame(Failure::SILENT, next,
                    absl::StrCat("has given no sign of life for ", absl::FormatDuration(store_.patience()),
                                 ". It is frozen, has crashed, or is cut off from the network.")));
    }
    return;
  }
}

Failure Watch::explain(const Failure& broken_link, bool timed_out) {
  try {
    if (store_lost_) throw StoreLost(store_.endpoint(), /*silent=*/false);
    return publish(find_cause(timed_out).value_or(broken_link));
  } catch (const StoreLost& lost) {
    return publish(lost);
  }
}

std::optional<Failure> Watch::find_cause(bool timed_out) {
  if (std::optional<Failure> known = first_failure()) return known;
  absl::SleepFor(kBeat / 5);
  const std::vector<std::string> before = member_.read_all(store_, "pulse");
  for (int i = 0; i < kBeatsToExplain; ++i) {
    if (std::optional<Failure> known = look()) return known;
    absl::SleepFor(kBeat);
  }
  const std::vector<std::string> after = member_.read_all(store_, "pulse");
  for (int other = 0; other < member_.size; ++other) {
    if (after[other] != kLeft && after[other] == before[other]) {
      return blame(timed_out ? Failure::SILENT : Failure::GONE, other,
                   timed_out ? "is frozen, or cut off from the network." : "has crashed or was killed.");
    }
  }
  if (const auto left = std::ranges::find(after, kLeft); left != after.end()) {
    return blame(Failure::GONE, static_cast<int>(left - after.begin()),
                 "has exited while others wait for it. Every rank must make the same collective calls.");
  }
  if (!timed_out) return std::nullopt;
  const auto busiest = std::ranges::max_element(
      before, {}, [](const std::string& pulse) { return std::strtoll(pulse.c_str(), nullptr, 10); });
  const auto slow = static_cast<int>(busiest - before.begin());
  if (slow == member_.index) return std::nullopt;
  return blame(
      Failure::TOLD, slow,
      "is alive, but the others have waited too long for it. If it is slow rather than stuck, raise timeout_seconds.");
}

}  // namespace pipewright
