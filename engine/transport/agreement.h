// An agreement is the small exchange that every collective call begins with. If the ranks are not about to do the same
// thing, or one has already failed, every rank throws the same Error before any tensor moves. The job can then go on.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <string>

#include "engine/transport/job.h"

namespace pipewright {

// These numbers key random draws, which a resumed run must repeat: a new call goes last.
enum class Call : uint8_t {
  kBarrier,
  kAllGather,
  kCreateModel,
  kTrainStep,
  kAccumulate,
  kEvalStep,
  kRun,  // Only this call concerns one pipeline alone.
  kClipGradNorm,
  kUpdate,
  kGatherReplicas,
  kGatherState,
  kGatherGradients,
  kPrepare,
  kLoadWeights,
  kSaveWeights,
  kSaveCheckpoint,
  kResume,
  kWaitForCheckpoint,
  kVerify,
  kGatherWeights,
  kGradientNorms,
  kParameterNorms,
};

// A claim says what one rank is about to do.
struct Claim {
  Call call;
  int model = -1;
  // This digest must be equal on all ranks. The text says what it stands for, such as "configs or models".
  uint64_t arguments = 0;
  const char* arguments_are = "arguments";
  // The digests below must be equal on the ranks of one replica.
  int replica = 0;
  uint64_t rows = 0;
  uint64_t graph = 0;
  uint64_t known = 0;
  // The ranks need not agree on this, and learn whether any has set it.
  bool flag = false;

  std::exception_ptr failure;
  // This callback describes this rank's side in words. It is called only if ranks differ.
  std::function<std::string()> describe;

  // Runs `work` unless the claim has failed already, and keeps what it throws.
  template <class Work>
  void attempt(Work&& work) {
    if (!failure) failure = failure_of(std::forward<Work>(work));
  }
};

// Returns whether any rank's claim has its flag set.
bool agree(Job& job, const Claim& claim);
// Agrees among the ranks of one pipeline, while other replicas do something else. A failure reaches those replicas too,
// unless it happens inside `run`. Before that, `on_failure` lets them finish whatever they need this pipeline for.
void agree_within(Job& job, Group& pipeline, const Claim& claim, const std::function<void()>& on_failure = [] {});

// Runs `work`, unless the claim has failed already, and agrees on the outcome. `work` may add to the claim.
template <class Work>
void agree_after(Job& job, Claim& claim, Work&& work) {
  claim.attempt(std::forward<Work>(work));
  agree(job, claim);
}

}  // namespace pipewright
