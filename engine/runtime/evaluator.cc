#include "engine/runtime/evaluator.h"

#include <ATen/ATen.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>

#include "engine/device/rank_device.h"
#include "engine/parameters/shard_exchange.h"
#include "engine/runtime/executable.h"
#include "engine/transport/collectives.h"
#include "tensors/modes.h"
#include "tensors/transfers.h"

namespace pipewright {

at::Tensor Evaluator::Frame::load(ValueId value) {
  ABSL_CHECK(graph.values[value].source == Value::Source::kState);
  return upload(rank.model.buffers()[graph.values[value].index].tensor, rank.device);
}

void Evaluator::begin(const Recording& recording) {
  if (!frames_.empty() && frames_.back().graph.states.empty()) frames_.pop_back();
  frames_.emplace_back(recording, rank_);
}

std::vector<at::Tensor> Evaluator::read(std::span<const ValueId> wanted, std::span<const ValueId> live) {
  const c10::InferenceMode ordinary(false);
  const ModeGuard modes(false);
  std::vector<ValueId> keep(live.begin(), live.end());
  keep.insert(keep.end(), wanted.begin(), wanted.end());
  advance(frames_.size() - 1, keep);

  Frame& frame = frames_.back();
  const Graph& graph = frame.graph;
  std::vector<Shared> shared;
  std::vector<at::Tensor> contents;
  for (const ValueId value : wanted) {
    const int from = rank_.placement.partition_of(place_result(graph, value, rank_.placement, frame.stage_of));
    bring(frame, value, from);
    contents.push_back(graph.type(value).empty());
    if (from == rank_.pipeline.rank()) contents.back().copy_(frame.interpreter.fetch(value).to_dense());
    shared.push_back({contents.back(), from});
  }
  broadcast_all(rank_.pipeline, shared);
  return contents;
}

void Evaluator::advance(size_t index, std::span<const ValueId> keep) {
  Frame& frame = frames_[index];
  const Graph& graph = frame.graph;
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
    for (const ValueId input : inputs_read(node, false)) last_user[input] = &node;
  }
  for (const Node& node : nodes) {
    ValueIds last_uses;
    for (const ValueId input : inputs_read(node, false)) {
      if (last_user[input] == &node && !kept.contains(input)) last_uses.push_back(input);
    }
    run(frame, {&node, {}, std::move(last_uses)});
  }
  absl::erase_if(frame.holders, [&](const auto& entry) { return !kept.contains(entry.first); });
  frame.interpreter.release_all_but([&](ValueId value) { return kept.contains(value); });
}

void Evaluator::inherit_state(size_t index, ValueId value) {
  Frame& frame = frames_[index];
  const int buffer = frame.graph.values[value].index;
  for (size_t earlier = index; earlier-- > 0;) {
    const Graph& graph = frames_[earlier].graph;
    const auto written = graph.states.find(buffer);
    if (written == graph.states.end()) continue;
    if (frames_[earlier].next_node < graph.nodes.size()) advance(earlier, graph.results());
    frame.stage_of[value] = frames_[earlier].stage_of[written->second];
    frame.holders[value] = frames_[earlier].holders.at(written->second);
    if (std::ranges::count(frame.holders[value], rank_.pipeline.rank()) > 0)
      frame.interpreter.bind(value, frames_[earlier].interpreter.fetch(written->second));
    return;
  }
}

void Evaluator::run(Frame& frame, const Instruction& instruction) {
  const Node& node = *instruction.node;
  const int partition = rank_.placement.partition_of(place_node(frame.graph, node, rank_.placement, frame.stage_of));
  for (const ValueId input : inputs_read(node, false)) bring(frame, input, partition);
  if (partition == rank_.pipeline.rank()) frame.interpreter.run(instruction);
  for (const ValueId value : instruction.last_uses) {
    frame.holders.erase(value);
    frame.interpreter.release(value);
  }
  for (const ValueId output : node.outputs) {
    if (output != kNoValue) frame.holders[output] = {partition};
  }
}

void Evaluator::load(Frame& frame, ValueId value) const {
  const int me = rank_.pipeline.rank();
  const int parameter = frame.graph.values[value].index;
  const at::ScalarType dtype = frame.graph.type(value).dtype;
  // Every partition asks for a sharded weight, so that the ranks of all replicas meet in one order.
  at::Tensor weight;
  if (rank_.parts.shard_of(parameter))
    weight = ShardExchange(rank_, nullptr, /*are_in_step=*/false).gather({parameter, dtype});
  // Before there is a plan all hold it and only one uses it, and a deferred one costs something to make.
  if (!rank_.placement.holds(me, parameter) || (me > 0 && rank_.placement.stages() == 1)) return;
  if (!weight.defined())
    weight = rank_.copies.get(parameter, rank_.model.real_parameter(parameter), dtype).to(rank_.device);
  const std::optional<Split>& split = rank_.parts.split_of(parameter);
  frame.interpreter.bind(value, split ? gather(rank_.mesh.tensor_ranks(), weight, *split) : weight);
}

void Evaluator::bring(Frame& frame, ValueId value, int partition) {
  const int me = rank_.pipeline.rank();
  const Value& source = frame.graph.values[value];
  if (!frame.holders.contains(value)) {
    if (source.source != Value::Source::kParameter) return;
    frame.holders[value] = rank_.placement.holders(source.index);
    load(frame, value);
  }
  std::vector<int>& holders = frame.holders.at(value);
  if (std::ranges::count(holders, partition) > 0) return;
  const int from = holders.front();
  if (me == from || me == partition) rank_.links.connect(me == from ? partition : from);
  if (me == from) rank_.links.send(for_sending(frame.interpreter.fetch(value)), partition)();
  if (me == partition) {
    const at::Tensor tensor = source.type.empty(rank_.device);
    rank_.links.receive(tensor, from)();
    frame.interpreter.bind(value, tensor);
  }
  holders.push_back(partition);
}

}  // namespace pipewright
