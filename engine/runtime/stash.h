// A Stash frees what a forward has saved for its backward, and brings it back just before that needs it.
//
// Autograd and the kernels save tensors as they always do. Once the forward is done with a memory, the stash evicts its
// contents from under them, and a hook before the backward of each node that touched the memory restores them. There
// are three ways back: the region that made the memory runs again, a copy returns from the host, or the replicas gather
// a sharded weight. The stash keeps no such memory alive, so each is freed for good with the last backward that has
// saved it, and one that nothing saved costs nothing.
#pragma once

#include <absl/container/node_hash_map.h>

#include "engine/parameters/shard_exchange.h"
#include "engine/runtime/executable.h"
#include "tensors/copy_lane.h"
#include "tensors/evictable.h"

namespace pipewright {

class Stash {
 public:
  // `shards` is null unless the weights are sharded. The interpreter runs the forward, and later the regions again.
  Stash(const Executable& executable, int stage, const PipelineRank& rank, ShardExchange* shards,
        Interpreter& interpreter, bool has_backward);
  Stash(const Stash&) = delete;
  Stash& operator=(const Stash&) = delete;

  static bool is_needed(const StageCode& code, const PipelineRank& rank, bool has_backward);

  // The forward calls these for each value that it receives and for each instruction, and then `seal`.
  void receive(ValueId value, const at::Tensor& tensor);
  void note(const Interpreter::Ran& ran);
  void seal();

  // Returns a sharded weight, gathered.
  at::Tensor weight(ShardExchange::Weight weight);

 private:
  enum class Way : uint8_t { kStays, kRecomputed, kOffloaded, kGathered };
  struct Memory {
    Evictable contents;
    Way way;
    int index = 0;  // This is the value to make again, or the place in `offloaded_` or in `weights_`.
    int users = 0;  // The forward still has this many values in it.
  };
  struct Offloaded {
    Memory* memory;
    CopyLane::Copy on_host;
    std::optional<CopyLane::Copy> coming_back;
  };
  struct Gathered {
    ShardExchange::Weight weight;
    const Instruction* last_use;
    Memory* memory = nullptr;
    at::Tensor held;  // The forward holds the weight until its last use.
  };
  struct Region {
    std::map<ValueId, at::Tensor> inputs;
    std::vector<Memory*> memories;
    bool has_run = false;
  };

  Memory* find(const c10::StorageImpl* storage);
  Memory& add(const at::Tensor& tensor, Way way, int index);
  Memory* track(const Interpreter::Ran& ran, ValueId value, const at::Tensor& tensor);
  void evict(Memory& memory, const Instruction& now);

  void restore(Memory& memory);
  void load_offloaded(int index);
  // Starts to gather the nearest weight in this direction that will be needed.
  void prefetch(int from, int direction);
  void run_again(int region);

  const Executable& executable_;
  const StageCode& code_;
  ShardExchange* shards_;
  Interpreter& interpreter_;
  bool has_backward_;
  // Ranks that share collectives must run the same nodes again, whichever of their memories are missed.
  bool runs_whole_regions_;
  bool is_sealed_ = false;

  absl::node_hash_map<const c10::StorageImpl*, Memory> memories_;
  absl::flat_hash_map<ValueId, Memory*> memory_of_;  // This has the values that the forward still uses.
  std::vector<Region> regions_;
  std::vector<Gathered> weights_;  // They are in the order of their first use.
  std::optional<CopyLane> lane_;
  std::vector<Offloaded> offloaded_;
};

}  // namespace pipewright
