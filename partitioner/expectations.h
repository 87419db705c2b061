// These functions give what a plan expects of a step, and the schedule that follows from that.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "proto/plan.pb.h"
#include "scheduler/generators.h"

namespace pipewright {

// Returns the expected time of train_step and update together.
double step_seconds(const proto::Plan& plan);
int ranks_of(const proto::Plan& plan);

// These take the time of a step, expected or measured. The first gives text such as "5120 tokens a second on each
// rank", in rows if the model has no tokens. The text is empty, and the share 0, if the plan lacks the figures.
std::string describe_throughput(const proto::Plan& plan, double seconds);
double share_of_peak(const proto::Plan& plan, double seconds);
// Returns the number that describe_throughput gives.
double throughput(const proto::Plan& plan, double seconds);

int64_t peak_bytes(const proto::Plan::Memory& memory);
// These two return the partition with the highest peak, and that peak.
int fullest_partition(const proto::Plan& plan);
int64_t highest_peak(const proto::Plan& plan);

// Returns the step that was planned for. Its ranks are the plan's partitions.
Workload workload_of(const proto::Plan& plan);
ScheduleOptions schedule_options(const proto::Plan& plan);

// Returns the schedule of one step, whose graphs may have other links and another microbatch count than the plan saw.
// Without `backward` it has forwards only.
Schedule make_schedule(const proto::Plan& plan, std::span<const Link> links, int microbatches, bool backward);

Order order_of(proto::Config::Pipeline pipeline);

}  // namespace pipewright
