#include "partitioner/survey.h"

#include <algorithm>
#include <set>

#include "proto/config.h"
#include "proto/limits.h"

namespace pipewright {
namespace {

// Tensor parallelism pays only within a machine, and few have more GPUs than this.
constexpr int kHighestDegree = 8;

bool allows(const proto::Config& config, int ranks, int replicas) {
  const int64_t set = int64_t{std::max(config.partitions(), 1)} * std::max(config.tensor_parallel_degree(), 1);
  const bool is_fixed = config.has_partitions() && config.has_tensor_parallel_degree();
  return replicas % std::max(config.sharded_data_parallel_degree(), 1) == 0 &&
         (is_fixed ? ranks / replicas == set : ranks / replicas % set == 0);
}

}  // namespace

std::vector<int64_t> sizes_to_survey(const proto::Config& config, int64_t batch_rows, std::optional<int> ranks) {
  std::set<int64_t> sizes;
  for (const int replicas : proto::divisors_of(ranks.value_or(proto::kLargestJob))) {
    if (ranks && !allows(config, *ranks, replicas)) continue;
    if (config.has_microbatches()) {
      sizes.insert(rows_in_part(batch_rows, int64_t{replicas} * config.microbatches()));
      continue;
    }
    for (int64_t microbatches = 1; microbatches <= proto::kMostMicrobatches; microbatches *= 2)
      sizes.insert(rows_in_part(batch_rows, replicas * microbatches));
  }
  return {sizes.begin(), sizes.end()};
}

std::vector<int> degrees_to_survey(const proto::Config& config, std::optional<int> ranks) {
  if (config.has_tensor_parallel_degree()) return {config.tensor_parallel_degree()};
  std::vector<int> degrees = proto::divisors_of(ranks ? *ranks / std::max(config.partitions(), 1) : kHighestDegree);
  std::erase_if(degrees, [](int degree) { return degree > kHighestDegree; });
  return degrees;
}

std::vector<proto::Trace> unfold(proto::Trace trace) {
  auto alternatives = std::move(*trace.mutable_alternatives());
  trace.clear_alternatives();
  std::vector<proto::Trace> all;
  all.push_back(std::move(trace));
  for (proto::Trace& alternative : alternatives) {
    if (all.front().has_hardware()) *alternative.mutable_hardware() = all.front().hardware();
    all.push_back(std::move(alternative));
  }
  // Each layout works on a copy of its trace, and the tasks would be most of that.
  for (proto::Trace& one : all) {
    for (proto::Trace::Operator& op : *one.mutable_operators()) {
      op.clear_forward_tasks();
      op.clear_backward_input_tasks();
      op.clear_backward_weight_tasks();
    }
  }
  return all;
}

}  // namespace pipewright
