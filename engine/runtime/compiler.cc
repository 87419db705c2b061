#include "engine/runtime/compiler.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/str_cat.h>

#include <algorithm>

namespace pipewright {
namespace {

// Returns whether the structure digest covers the argument's value. For any other argument, such as an object that a
// custom operator takes, it covers only the presence. Generators are never passed on; see Node::bind.
bool is_in_digest(const c10::IValue& argument) {
  if (argument.isList()) return std::ranges::all_of(argument.toListRef(), is_in_digest);
  return argument.isNone() || argument.isTensor() || argument.isInt() || argument.isBool() || argument.isDouble() ||
         argument.isComplexDouble() || argument.isString() || argument.isDevice() || argument.isGenerator();
}

bool is_cacheable(std::span<const Node> nodes) {
  return std::ranges::all_of(nodes, [](const Node& node) {
    return node.function ? is_cacheable(node.function->backward) : std::ranges::all_of(node.arguments, is_in_digest);
  });
}

bool uses_buffers(const Graph& graph) {
  return std::ranges::count(graph.values, Value::Source::kState, &Value::source) > 0;
}

}  // namespace

Compiler::Compiler(const proto::Config& resolved)
    : rules_(rules_of(resolved)), on_gpu_(resolved.device() == proto::Config::GPU) {}

Compiler::Compiler(Mesh& mesh) : Compiler(mesh.config()) {
  for (const auto& [name, fault] : mesh.device().faulty_fusions()) {
    std::erase_if(rules_, [&](const NamedRule& rule) { return rule.name == name; });
    mesh.warn_once(name, absl::StrCat("the GPU kernel for ", name,
                                      " failed its check, so LibTorch's operators are used instead: ", fault));
  }
}

Compiler Compiler::without_rewrites() const { return {share_, splits_}; }

void Compiler::adopt(Share share, std::span<const std::optional<Split>> splits) {
  if (share.count == 1) return;
  share_ = share;
  splits_.assign(splits.begin(), splits.end());
  graphs_.clear();
}

std::shared_ptr<const Graph> Compiler::optimize(const Graph& recorded, bool may_draw) {
  const std::pair key(recorded.structure.value(), may_draw);
  if (const auto* cached = graphs_.find(key)) return *cached;
  auto graph = std::make_shared<const Graph>(run_passes(recorded, options(may_draw)));
  if (is_cacheable(recorded.nodes)) graphs_.insert(key, graph, recorded.nodes.size());
  return graph;
}

// The graphs of a step that write to buffers must agree on where each buffer lives, so those are placed as one group.
void Compiler::place(std::span<Microbatch> microbatches, const Placement& placement) {
  absl::flat_hash_map<const Graph*, std::shared_ptr<const Executable>> placed;
  Graphs stateful;
  for (const Microbatch& microbatch : microbatches) {
    const auto [entry, fresh] = placed.try_emplace(microbatch.graph.get());
    if (!fresh) continue;
    if (uses_buffers(*microbatch.graph)) {
      stateful.push_back(microbatch.graph);
    } else {
      entry->second = executables_of({microbatch.graph}, placement).front();
    }
  }
  if (!stateful.empty()) {
    for (const auto& executable : executables_of(stateful, placement)) placed[executable->graph.get()] = executable;
  }
  for (Microbatch& microbatch : microbatches) microbatch.executable = placed.at(microbatch.graph.get());
}

const Executables& Compiler::executables_of(const Graphs& graphs, const Placement& placement) {
  if (const Executables* cached = executables_.find(graphs)) return *cached;
  size_t nodes = 0;
  for (const auto& graph : graphs) nodes += graph->nodes.size();
  return executables_.insert(graphs, make_executables(graphs, placement), nodes);
}

}  // namespace pipewright
