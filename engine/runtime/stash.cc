#include "engine/runtime/stash.h"

#include <ATen/ATen.h>
#include <absl/container/flat_hash_set.h>

#include <ranges>

#include "proto/limits.h"
#include "tensors/backward_node.h"
#include "tensors/contents.h"
#include "tensors/modes.h"

namespace pipewright {
namespace {

bool offloads(const PipelineRank& rank) { return rank.mesh.config().offload_activations() && !rank.device.is_cpu(); }

bool can_evict(const at::Tensor& tensor) {
  return tensor.has_storage() && !lacks_contents(tensor) && tensor.numel() > 0 && !tensor.is_conj() &&
         !tensor.is_neg() && !tensor._is_zerotensor() && fills_storage(tensor);
}

}  // namespace

Stash::Stash(const Executable& executable, int stage, const PipelineRank& rank, ShardExchange* shards,
             Interpreter& interpreter, bool has_backward)
    : executable_(executable),
      code_(executable.stages[stage]),
      shards_(shards),
      interpreter_(interpreter),
      has_backward_(has_backward),
      runs_whole_regions_(rank.mesh.layout().splits_parameters()),
      regions_(code_.regions.size()) {
  for (const auto& [parameter, dtype, last_use] : code_.weights) {
    if (rank.parts.shard_of(parameter)) weights_.push_back({{parameter, dtype}, code_.instructions.data() + last_use});
  }
  if (has_backward && offloads(rank)) lane_.emplace(rank.device);
}

bool Stash::is_needed(const StageCode& code, const PipelineRank& rank, bool has_backward) {
  return rank.mesh.layout().shards() > 1 || (has_backward && (!code.regions.empty() || offloads(rank)));
}

void Stash::receive(ValueId value, const at::Tensor& tensor) {
  const auto readers = code_.checkpoints.find(value);
  if (!has_backward_ || readers == code_.checkpoints.end()) return;
  for (const int region : readers->second) regions_[region].inputs[value] = tensor.tensor_data();
}

void Stash::note(const Interpreter::Ran& ran) {
  const Node& node = *ran.instruction.node;
  std::vector<Memory*> touched;
  for (const c10::StorageImpl* storage : ran.read) touched.push_back(find(storage));
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (node.outputs[i] == kNoValue) continue;
    receive(node.outputs[i], ran.outputs[i]);
    touched.push_back(track(ran, node.outputs[i], ran.outputs[i]));
  }
  std::erase(touched, nullptr);
  for (const ValueId value : ran.instruction.last_uses) {
    if (const auto used = memory_of_.extract(value)) --used.mapped()->users;
  }
  for (Memory* memory : touched) evict(*memory, ran.instruction);

  if (!has_backward_ || (node.op != nullptr && node.is_view)) return;
  before_backward(ran.outputs, ran.first_autograd_node, [this, touched, region = ran.instruction.region] {
    const ModeGuard untracked(false);
    if (region != kNoRegion) run_again(region);
    for (Memory* memory : std::views::reverse(touched)) restore(*memory);
  });
}

void Stash::seal() {
  is_sealed_ = true;
  // A weight that was never evicted has been sent on, or a view of it has.
  for (Gathered& gathered : weights_) {
    if (std::exchange(gathered.held, {}).defined()) gathered.memory = nullptr;
  }
}

Stash::Memory* Stash::find(const c10::StorageImpl* storage) {
  const auto found = memories_.find(storage);
  return found != memories_.end() ? &found->second : nullptr;
}

Stash::Memory& Stash::add(const at::Tensor& tensor, Way way, int index) {
  return memories_.try_emplace(storage_of(tensor), Memory{Evictable(tensor), way, index}).first->second;
}

// Which results share a memory is seen here, and not taken from the recording, since it may depend on strides.
Stash::Memory* Stash::track(const Interpreter::Ran& ran, ValueId value, const at::Tensor& tensor) {
  const Node& node = *ran.instruction.node;
  const bool is_dropped = executable_.is_dropped[value];
  const Way unless_dropped = lane_ ? Way::kOffloaded : Way::kStays;
  Memory* memory = find(storage_of(tensor));
  if (memory == nullptr) {
    const bool is_new =
        std::ranges::count(ran.read, storage_of(tensor)) == 0 && !(node.op != nullptr && node.op->is_custom());
    if (!has_backward_ || !is_new || !can_evict(tensor)) return nullptr;
    memory = &add(tensor, is_dropped ? Way::kRecomputed : unless_dropped, value);
    if (is_dropped) regions_[ran.instruction.region].memories.push_back(memory);
  } else if (memory->way == Way::kRecomputed) {
    if (!is_dropped) memory->way = unless_dropped;
    if (!node.writes.empty()) memory->index = value;
  }
  ++memory->users;
  return memory_of_[value] = memory;
}

void Stash::evict(Memory& memory, const Instruction& now) {
  if (memory.users > 0 || memory.way == Way::kStays || memory.contents.is_missed()) return;
  if (memory.way == Way::kGathered) {
    if (&now < weights_[memory.index].last_use) return;
    weights_[memory.index].held.reset();
  }
  if (memory.way == Way::kOffloaded && lane_ && memory.contents.is_alive()) {
    memory.index = static_cast<int>(offloaded_.size());
    offloaded_.push_back({&memory, lane_->to_host(memory.contents.tensor())});
  }
  memory.contents.evict();
}

// Whether a weight is still alive decides whether it is gathered, so that must be the same on all replicas. A transport
// may hold a tensor for a while after its transfer, and so must not be seen to hold this one.
at::Tensor Stash::weight(ShardExchange::Weight weight) {
  const auto index = static_cast<int>(std::ranges::find(weights_, weight, &Gathered::weight) - weights_.begin());
  Gathered& gathered = weights_.at(index);
  const bool is_alive = gathered.memory != nullptr && gathered.memory->contents.is_alive();
  if (is_alive && !gathered.memory->contents.is_missed()) return gathered.memory->contents.tensor();

  const at::Tensor tensor = with_own_storage(shards_->gather(weight));
  if (is_alive) {
    gathered.memory->contents.refill(tensor);
  } else if (!is_sealed_) {
    gathered.memory = &add(gathered.held = tensor, Way::kGathered, index);
  }
  prefetch(index, 1);
  return tensor.tensor_data();
}

void Stash::restore(Memory& memory) {
  if (!memory.contents.is_missed()) return;
  ABSL_CHECK(memory.way != Way::kRecomputed) << "%" << memory.index << " is missed outside its region";
  if (memory.way == Way::kOffloaded) return load_offloaded(memory.index);
  memory.contents.refill(shards_->gather(weights_[memory.index].weight));
  prefetch(memory.index, -1);
}

void Stash::load_offloaded(int index) {
  const CopyLane& lane = lane_.value();
  for (int ahead = index; ahead >= std::max(index - proto::kLoadedAhead, 0); --ahead) {
    Offloaded& next = offloaded_[ahead];
    if (next.memory->contents.is_missed() && !next.coming_back) next.coming_back = lane.to_device(next.on_host.tensor);
  }
  Offloaded& own = offloaded_[index];
  own.memory->contents.refill(lane.await(own.coming_back.value()));
  own.coming_back.reset();
  own.on_host.tensor.reset();
}

void Stash::prefetch(int from, int direction) {
  for (int index = from + direction; index >= 0 && index < std::ssize(weights_); index += direction) {
    const Memory* memory = weights_[index].memory;
    if (memory == nullptr ? !is_sealed_ : is_sealed_ && memory->contents.is_missed())
      return shards_->prefetch(weights_[index].weight);
  }
}

void Stash::run_again(int region) {
  Region& own = regions_[region];
  if (std::exchange(own.has_run, true)) return;
  absl::flat_hash_map<ValueId, Memory*> missed;
  for (Memory* memory : own.memories) {
    if (memory->way == Way::kRecomputed && memory->contents.is_missed()) missed[memory->index] = memory;
  }

  std::vector<Instruction> instructions;
  absl::flat_hash_set<ValueId> read_later;
  for (const Node* node : std::views::reverse(code_.regions[region])) {
    const auto is_needed = [&](ValueId output) {
      return output != kNoValue && executable_.is_dropped[output] &&
             (missed.contains(output) || read_later.contains(output));
    };
    if (!runs_whole_regions_ && std::ranges::none_of(node->outputs, is_needed)) continue;
    ValueIds& last_uses = instructions.emplace_back(node).last_uses;
    for (const ValueIds* values : {&node->outputs, &node->inputs}) {
      for (const ValueId value : *values) {
        if (value != kNoValue && read_later.insert(value).second) last_uses.push_back(value);
      }
    }
  }

  // The order must be the same on all ranks, since restoring a view of a weight is collective.
  for (auto& [value, tensor] : std::exchange(own.inputs, {})) {
    if (Memory* memory = find(storage_of(tensor))) restore(*memory);
    interpreter_.bind(value, std::move(tensor));
  }
  const Interpreter::OnRan refill = [&](const Interpreter::Ran& ran) {
    for (size_t i = 0; const ValueId output : ran.instruction.node->outputs) {
      if (missed.contains(output)) missed[output]->contents.refill(ran.outputs[i]);
      ++i;
    }
  };
  for (const Instruction& instruction : std::views::reverse(instructions)) interpreter_.run(instruction, refill);
  interpreter_.release_all();
}

}  // namespace pipewright
