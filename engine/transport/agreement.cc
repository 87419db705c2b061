#include "engine/transport/agreement.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <span>

#include "engine/transport/collectives.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

// A record is a claim in the form that is sent between ranks.
struct Record {
  int64_t rank;
  int64_t call;
  int64_t model;
  int64_t replica;
  int64_t failed;
  uint64_t arguments;
  uint64_t rows;
  uint64_t graph;
  uint64_t known;
  int64_t flag;
};

class Exchange {
 public:
  Exchange(Group& group, const Record& mine) : all_(at::empty({group.size(), sizeof(Record)}, at::kByte)) {
    const at::Tensor bytes = at::empty({sizeof(Record)}, at::kByte);
    *static_cast<Record*>(bytes.data_ptr()) = mine;
    wait_ = group.all_gather(all_, bytes);
  }

  std::vector<Record> finish() const {
    wait_();
    const auto* first = static_cast<const Record*>(all_.const_data_ptr());
    return {first, first + all_.size(0)};
  }

 private:
  at::Tensor all_;
  Wait wait_;
};

Record record_of(const Job& job, const Claim& claim) {
  return {job.rank(),
          static_cast<int64_t>(claim.call),
          claim.model,
          claim.replica,
          claim.failure ? 1 : 0,
          claim.arguments,
          claim.rows,
          claim.graph,
          claim.known,
          claim.flag ? 1 : 0};
}

std::string name_of(const Record& record) {
  static constexpr std::array kNames{"World::barrier",
                                     "World::all_gather",
                                     "the DistributedModel constructor",
                                     "train_step",
                                     "train_step with accumulate",
                                     "eval_step",
                                     "run",
                                     "clip_grad_norm",
                                     "update",
                                     "gather_replicas",
                                     "gather_state",
                                     "gather_gradients",
                                     "prepare",
                                     "load_weights",
                                     "save_weights",
                                     "save_checkpoint",
                                     "resume",
                                     "wait_for_checkpoint",
                                     "verify",
                                     "gather_weights",
                                     "gradient_norms",
                                     "parameter_norms"};
  return kNames.at(record.call);
}

// A dispute names two members that differ, or one that failed.
struct Dispute {
  size_t first;
  size_t second;
  uint64_t Record::* digest = nullptr;
};

std::optional<Dispute> find_dispute(std::span<const Record> records) {
  for (size_t i = 0; i < records.size(); ++i) {
    if (records[i].failed != 0) return Dispute{i, i};
  }
  for (size_t i = 0; i < records.size(); ++i) {
    if (records[i].call != records[0].call || records[i].model != records[0].model) return Dispute{0, i};
  }
  std::map<int64_t, size_t> first_of_replica;
  for (size_t i = 0; i < records.size(); ++i) {
    if (records[i].arguments != records[0].arguments) return Dispute{0, i, &Record::arguments};
    const size_t first = first_of_replica.try_emplace(records[i].replica, i).first->second;
    for (const auto digest : {&Record::rows, &Record::graph, &Record::known}) {
      if (records[i].*digest != records[first].*digest) return Dispute{first, i, digest};
    }
  }
  return std::nullopt;
}

std::string explain(const Dispute& dispute, std::span<const Record> records, std::span<const std::string> details,
                    const Claim& claim) {
  const Record& a = records[dispute.first];
  const Record& b = records[dispute.second];
  if (dispute.digest == nullptr) {
    const auto side = [&](const Record& record) {
      const bool name_model = a.call == b.call;
      return absl::StrCat(
          "rank ", record.rank, " called ", name_of(record),
          name_model ? absl::StrCat(" on model ", record.model + 1, " (in the order of their making)") : "");
    };
    return absl::StrCat(side(b), ", but ", side(a),
                        ". Every rank must make the same collective calls, in the same order.");
  }
  const std::string sides = details[dispute.first] == details[dispute.second]
                                ? ""
                                : absl::StrCat(" Rank ", a.rank, " has ", details[dispute.first], "; rank ", b.rank,
                                               " has ", details[dispute.second], ".");
  const std::string who = absl::StrCat("rank ", b.rank, " and rank ", a.rank);
  if (dispute.digest == &Record::arguments) {
    return absl::StrCat(who, " called ", name_of(a), " with different ", claim.arguments_are, ".", sides,
                        " They must be the same on every rank.");
  }
  const char* what = dispute.digest == &Record::rows ? "were given batches of different sizes"
                     : dispute.digest == &Record::graph
                         ? "recorded different operators or shapes"
                         : "have different contents in their batches, or in a tensor made from them";
  return absl::StrCat(
      who, " are in one pipeline, but in ", name_of(a), " they ", what, ".", sides,
      " Load batches by replica(), not by rank, and let nothing in the step function depend on the rank "
      "or on random numbers that are not LibTorch's.");
}

// Returns what the program itself threw, without the Error that says where.
std::exception_ptr original(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::nested_exception& wrapper) {
    return wrapper.nested_ptr() ? wrapper.nested_ptr() : failure;
  } catch (...) {
    return failure;
  }
}

void judge(Job& job, Group& group, std::span<const Record> records, const Claim& claim) {
  const std::optional<Dispute> dispute = find_dispute(records);
  if (!dispute) return;
  std::string detail;
  if (claim.failure) {
    detail = message_of(claim.failure);
  } else if (claim.describe) {
    detail = claim.describe();
  }
  const std::vector<std::string> details = job.abort_on_error([&] { return all_gather(group, detail); });
  if (records[dispute->first].failed == 0) throw Error(explain(*dispute, records, details, claim));
  const auto culprit = static_cast<int>(records[dispute->first].rank);
  if (!claim.failure) throw Blame(culprit, details[dispute->first]);
  try {
    std::rethrow_exception(original(claim.failure));
  } catch (...) {
    std::throw_with_nested(Blame(culprit, details[dispute->first]));
  }
}

// A rank of the same pipeline may be waiting in agree_within, so the claim goes to each pipeline's group as well.
bool agree_with_world(Job& job, const Claim& claim, const Group* told) {
  const std::vector<Record> records = job.abort_on_error([&] {
    const Record mine = record_of(job, claim);
    std::vector<Exchange> exchanges;
    for (Group* pipeline : job.pipelines()) {
      if (pipeline != told) exchanges.emplace_back(*pipeline, mine);
    }
    const Exchange with_world(job.world(), mine);
    for (const Exchange& exchange : exchanges) exchange.finish();
    return with_world.finish();
  });
  judge(job, job.world(), records, claim);
  return std::ranges::any_of(records, [](const Record& record) { return record.flag != 0; });
}

}  // namespace

bool agree(Job& job, const Claim& claim) { return agree_with_world(job, claim, nullptr); }

void agree_within(Job& job, Group& pipeline, const Claim& claim, const std::function<void()>& on_failure) {
  if (&pipeline == &job.world()) {
    agree(job, claim);
    return;
  }
  const std::vector<Record> records =
      job.abort_on_error([&] { return Exchange(pipeline, record_of(job, claim)).finish(); });
  const auto in_run = [](const Record& record) { return record.call == static_cast<int64_t>(Call::kRun); };
  if (!find_dispute(records)) return;
  on_failure();
  if (!std::ranges::all_of(records, in_run)) agree_with_world(job, claim, &pipeline);
  judge(job, pipeline, records, claim);
}

}  // namespace pipewright
