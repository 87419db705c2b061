#include "engine/step/kept_tensors.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include <set>

#include "engine/loss/comparison.h"
#include "engine/transport/collectives.h"
#include "tensors/transfers.h"
#include "tracer/placeholder.h"

namespace pipewright {
namespace {

constexpr std::string_view kPrefix = "(kept) ";

}  // namespace

bool forget_dropped(Recording& recording) {
  std::erase_if(recording.kept, [](const KeptTensor& kept) { return kept.tensor.expired(); });
  return !recording.kept.empty();
}

void hand_over_kept(Recording& whole, Recording& microbatch) {
  if (!forget_dropped(whole)) return;
  const Alignment alignment(whole, microbatch);
  for (KeptTensor& kept : std::exchange(whole.kept, {})) {
    if (kept.view || whole.graph.producer(kept.value) == nullptr) continue;
    kept.value = alignment.find(kept.value);
    if (kept.value != kNoValue) microbatch.kept.push_back(std::move(kept));
  }
}

void add_kept_outputs(Group& replica, std::deque<Recording>& recordings) {
  // Each of these is a microbatch and one of its values.
  using Places = std::set<std::pair<size_t, ValueId>>;
  Places own;
  for (size_t i = 0; i < recordings.size(); ++i) {
    for (const KeptTensor& kept : recordings[i].kept) own.emplace(i, kept.value);
  }
  Places all;
  for (const std::string& text : all_gather(replica, nlohmann::json(own).dump()))
    all.merge(nlohmann::json::parse(text).get<Places>());
  for (const auto& [microbatch, value] : all) {
    Graph& graph = recordings[microbatch].graph;
    graph.outputs[absl::StrCat(kPrefix, value)] = value;
    graph.structure.add(kPrefix).add(value);
  }
}

bool is_kept_output(const std::string& name) { return name.starts_with(kPrefix); }

void fill_kept(std::span<const KeptTensor> kept, const std::string& output, const TensorType& type,
               const at::Tensor& contents, std::optional<at::Device> device) {
  // A pass may give the output another value, so only its name says which one was recorded.
  const ValueId value = std::stoi(output.substr(kPrefix.size()));
  for (const auto& [weak, its_value, view] : kept) {
    auto held = its_value == value ? weak.lock() : nullptr;
    if (!held) continue;
    const at::Tensor placeholder(std::move(held));
    at::Tensor own = upload(contents, device.value_or(placeholder.device()));
    if (view)
      own = at::empty_strided(type.sizes, type.strides, own.options())
                .copy_(own)
                .as_strided(view->sizes, view->strides, view->offset);
    Placeholder::fill(placeholder, own);
  }
}

void fill_kept_for_hooks(Microbatch& microbatch) {
  if (microbatch.hooks.empty()) return;
  microbatch.on_output = [kept = microbatch.kept, graph = microbatch.graph](const std::string& name,
                                                                            const at::Tensor& contents) {
    if (is_kept_output(name))
      fill_kept(kept, name, graph->type(graph->outputs.at(name)), contents.clone(), contents.device());
  };
}

}  // namespace pipewright
