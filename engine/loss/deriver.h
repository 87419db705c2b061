// A step's loss is what the step function would give on the whole batch. The deriver finds how that follows from the
// microbatches' graphs, and where it cannot, says why.
#pragma once

#include <absl/functional/function_ref.h>

#include <map>
#include <memory>
#include <span>
#include <string>

#include "engine/loss/tail.h"
#include "engine/runtime/lru_cache.h"

namespace pipewright {

// The key is a topic, which is warned of once.
using WarningsByTopic = std::map<std::string, std::string>;

struct DerivedLoss {
  std::shared_ptr<const Tail> tail;  // This is null if the loss is the sum of its pools.
  bool gradients_scale = true;       // See RowAnalysis::gradients_scale.
  // This is set if the result depends on the number of microbatches, now or with more of them.
  bool depends_on_microbatches = false;
  bool is_averaged_sum = false;  // See weigh_microbatch.
  // These are the numbers in the tail, with NaN for those that count something. The rest should be the same on all
  // replicas.
  std::vector<double> constants;
  WarningsByTopic warnings;
};

struct LossRequest {
  const ModelTensors& model;
  bool is_by_microbatch;  // The program has asked for the mean of the microbatches' own losses.
  bool has_replicas;
  bool accumulates;
  int64_t memory_limit;
  // This calls the step function once more, with no effect on buffers: on the whole batch, or with `twice` on the
  // batch's rows twice over. It returns null if that fails.
  absl::FunctionRef<const Recording*(bool twice)> record_again;
};

class LossDeriver {
 public:
  // Gives each of a batch's microbatches its terms. The result is the same on all ranks of a pipeline.
  DerivedLoss derive(std::span<Recording* const> microbatches, const LossRequest& request);

 private:
  // A Verdict keeps what a microbatch's analysis has shown, so that a step like a recent one needs none.
  struct Verdict {
    std::optional<Spread> mean;  // This is set if the loss is one mean over a body.
    bool is_doubtful;
    bool mixes_inside;
    bool gradients_scale;
    uint64_t outline;
    uint64_t numbers_digest;
    std::vector<RowAnalysis::Mean> means;
    std::map<int, BufferWrite> writes;  // The key is a buffer that the graph writes to.
    std::optional<int> shared_hook{};   // This is the anchor of a hooked value that has no rows.
  };
  static constexpr size_t kMostVerdicts = 256;

  Verdict verdict_on(const Recording& recording);
  void derive_tail(std::span<Recording* const> microbatches, bool is_doubtful, const LossRequest& request,
                   DerivedLoss& loss);
  const Recording* record_again(std::span<Recording* const> microbatches, const LossRequest& request) const;

  RowProbe probe_;
  LruCache<uint64_t, Verdict> verdicts_{kMostVerdicts, kMostVerdicts};
};

}  // namespace pipewright
