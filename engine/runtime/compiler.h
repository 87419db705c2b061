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
#include "passes/pipeline.h"

namespace pipewright {

class Compiler {
 public:
  // It uses the fusion rules that the config leaves on, less those whose kernels failed their check on the device.
  explicit Compiler(Mesh& mesh);
  // This one is for the config's device, which need not be there.
  explicit Compiler(const proto::Config& resolved);
  // Returns a compiler for the same rank that fuses nothing.
  Compiler without_rewrites() const;

  // From now on, graphs become this tensor-parallel rank's share under these splits of the parameters.
  void adopt(Share share, std::span<const std::optional<Split>> splits);
  PassOptions options(bool may_draw) const { return {rules_, may_draw, on_gpu_, {share_, splits_}}; }

  // See PassOptions for `may_draw`.
  std::shared_ptr<const Graph> optimize(const Graph& recorded, bool may_draw);
  // Gives each of a step's microbatches its executable. The placement must be the same until `forget_placement`.
  void place(std::span<Microbatch> microbatches, const Placement& placement);
  void forget_placement() { executables_.clear(); }

 private:
  Compiler(Share share, std::vector<std::optional<Split>> splits) : share_(share), splits_(std::move(splits)) {}

  static constexpr size_t kMostGraphs = 64;
  static constexpr size_t kMostNodes = 100'000;

  const Executables& executables_of(const Graphs& graphs, const Placement& placement);

  std::vector<NamedRule> rules_;
  bool on_gpu_ = false;
  Share share_;
  std::vector<std::optional<Split>> splits_;
  LruCache<std::pair<uint64_t, bool>, std::shared_ptr<const Graph>> graphs_{kMostGraphs, kMostNodes};
  LruCache<Graphs, Executables> executables_{kMostGraphs, kMostNodes};
};

}  // namespace pipewright
