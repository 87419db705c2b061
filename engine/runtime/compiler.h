// The compiler takes recorded graphs to executables in two phases, because planning comes between them: `optimize`
// runs the passes, and `place` cuts the result into stages. Both are cached by the graph's structure, so a step that
// looks like a recent one pays for neither.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "engine/device/mesh.h"
#include "engine/runtime/lru_cache.h"
#include "engine/runtime/microbatch.h"
#include "passes/fusion.h"

namespace pipewright {

class Compiler {
 public:
  // It uses the fusion rules that the config leaves on, less those whose kernels failed their check on the device.
  explicit Compiler(Mesh& mesh);
  // This one fuses nothing.
  Compiler() = default;

  // See PassOptions for `may_draw`.
  std::shared_ptr<const Graph> optimize(const Graph& recorded, bool may_draw);
  // Gives each of a step's microbatches its executable. The placement must be the same until `forget_placement`.
  void place(std::span<Microbatch> microbatches, const Placement& placement);
  void forget_placement() { executables_.clear(); }

 private:
  static constexpr size_t kMostGraphs = 64;
  static constexpr size_t kMostNodes = 100'000;

  const Executables& executables_of(const Graphs& graphs, const Placement& placement);

  std::vector<NamedRule> rules_;
  bool on_gpu_ = false;
  LruCache<std::pair<uint64_t, bool>, std::shared_ptr<const Graph>> graphs_{kMostGraphs, kMostNodes};
  LruCache<Graphs, Executables> executables_{kMostGraphs, kMostNodes};
};

}  // namespace pipewright
