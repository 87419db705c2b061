#include "engine/execution/evaluator.h"

#include <ATen/ATen.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>

#include "engine/device/rank_device.h"
#include "engine/transport/exchange.h"
#include "tracer/deferred.h"
#include "tracer/replay.h"

namespace pipewright {
namespace {

// Without gradients, a torch::autograd::Function only hands on its forward's results.
std::span<const ValueId> forward_inputs(const Node& node) {
  return std::span(node.inputs).first(node.function ? node.outputs.size() : node.inputs.size());
}

}  // namespace

void Evaluator::begin(const Recording& recording) {
  if (!frames_.empty() && frames_.back().recording->graph.states.empty()) frames_.pop_back();
  frames_.push_back({&recording});
}

std::vector<at::Tensor> Evaluator::read(std::span<const ValueId> wanted, std::span<const ValueId> live) {
  const c10::InferenceMode ordinary(false);
  const ModeGuard modes(false, std::nullopt);
  std::vector<ValueId> keep(live.begin(), live.end());
  keep.insert(keep.end(), wanted.begin(), wanted.end());
  advance(frames_.size() - 1, keep);

  Frame& frame = frames_.back();
  const Graph& graph = frame.recording->graph;
  std::vector<Shared> shared;
  std::vector<at::Tensor> contents;
  for (const ValueId value : wanted) {
    const int from = site_.placement.partition_of(place_result(graph, value, site_.placement, frame.stage_of));
    const at::Tensor mine = bring(frame, value, from);
    contents.push_back(graph.type(value).empty());
    if (mine.defined()) contents.back().copy_(mine.to_dense());
    shared.push_back({contents.back(), from});
  }
  broadcast_all(site_.pipeline, shared);
  return contents;
}

void Evaluator::advance(size_t index, std::span<const ValueId> keep) {
  Frame& frame = frames_[index];
  const Graph& graph = frame.recording->graph;
  const auto first_value = static_cast<ValueId>(frame.stage_of.size());
  frame.stage_of.resize(graph.values.size(), -1);
  for (ValueId value = first_value; value < std::ssize(graph.values); ++value) {
    if (graph.values[value].source == Value::Source::kState) inherit_state(index, value);
  }

  const std::span<const Node> nodes =
      std::span(graph.nodes).subspan(std::exchange(frame.next_node, graph.nodes.size()));
  const absl::flat_hash_set<ValueId> kept(keep.begin(), keep.end());
  absl::flat_hash_map<ValueId, const Node*> last_user;
  for (const Node& node : nodes) {
    for (const ValueId input : forward_inputs(node)) last_user[input] = &node;
  }
  for (const Node& node : nodes) {
    ValueIds last_uses;
    for (const ValueId input : forward_inputs(node)) {
      if (last_user[input] == &node && !kept.contains(input)) last_uses.push_back(input);
    }
    run(frame, node, last_uses);
  }
  absl::erase_if(frame.values, [&](const auto& entry) { return !kept.contains(entry.first); });
}

void Evaluator::inherit_state(size_t index, ValueId value) {
  Frame& frame = frames_[index];
  const int buffer = frame.recording->graph.values[value].index;
  for (size_t earlier = index; earlier-- > 0;) {
    const Graph& graph = frames_[earlier].recording->graph;
    const auto written = graph.states.find(buffer);
    if (written == graph.states.end()) continue;
    if (frames_[earlier].next_node < graph.nodes.size()) advance(earlier, graph.results());
    frame.stage_of[value] = frames_[earlier].stage_of[written->second];
    frame.values[value] = frames_[earlier].values.at(written->second);
    return;
  }
}

void Evaluator::run(Frame& frame, const Node& node, std::span<const ValueId> last_uses) {
  const Graph& graph = frame.recording->graph;
  const int partition = site_.placement.partition_of(place_node(graph, node, site_.placement, frame.stage_of));
  Tensors inputs;
  for (const ValueId input : forward_inputs(node)) inputs.push_back(bring(frame, input, partition));
  for (const ValueId value : last_uses) frame.values.erase(value);

  Tensors outputs(node.outputs.size());
  if (partition == site_.pipeline.rank()) {
    try {
      outputs = replay(graph, node, std::move(inputs), frame.recording->random);
    } catch (const std::exception&) {
      rethrow_with_place(graph, node, site_.model);
    }
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (node.outputs[i] != kNoValue) frame.values[node.outputs[i]] = {std::move(outputs[i]), {partition}};
  }
}

at::Tensor Evaluator::bring(Frame& frame, ValueId value, int partition) {
  const int me = site_.pipeline.rank();
  const Value& source = frame.recording->graph.values[value];
  if (!frame.values.contains(value)) {
    if (source.source == Value::Source::kKnown)
      return partition == me ? upload(frame.recording->known[source.index], site_.device) : at::Tensor();
    if (source.source == Value::Source::kState)
      return partition == me ? upload(site_.model.buffers()[source.index].tensor, site_.device) : at::Tensor();
    ABSL_CHECK(source.source == Value::Source::kParameter);
    // Before there is a plan all hold it and only one uses it, and a deferred one costs something to make.
    const bool here = site_.placement.holds(me, source.index) && (me == 0 || site_.placement.stages() > 1);
    frame.values[value] = {here ? contents_of(site_.model.unveiled(source.index)) : at::Tensor(),
                           site_.placement.holders(source.index)};
  }
  Held& held = frame.values.at(value);
  if (std::ranges::find(held.partitions, partition) == held.partitions.end()) {
    const int from = held.partitions.front();
    if (me == from || me == partition) site_.links.connect(me == from ? partition : from);
    if (me == from) site_.links.send(for_sending(held.tensor), partition)();
    if (me == partition) {
      held.tensor = source.type.empty(site_.device);
      site_.links.receive(held.tensor, from)();
    }
    held.partitions.push_back(partition);
  }
  return partition == me ? held.tensor : at::Tensor();
}

}  // namespace pipewright
