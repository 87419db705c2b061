#include "engine/parameters/same_module.h"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <map>
#include <set>

#include "engine/transport/collectives.h"
#include "tensors/deferred.h"

namespace pipewright {
namespace {

constexpr std::string_view kSeparator("\0", 1);

// A listing pairs each name with a description of all that must be the same about its tensor on every rank.
using Listing = std::vector<std::pair<std::string, std::string>>;

std::string describe(const ModelTensors::Entry& entry, bool is_parameter) {
  const at::Tensor& tensor = entry.tensor;
  const TensorType type = TensorType::of(tensor);
  std::string text = absl::StrCat("a ", source_of(tensor) != nullptr ? "deferred " : "",
                                  is_parameter && !tensor.requires_grad() ? "frozen " : "",
                                  is_parameter ? "parameter " : "buffer ", type.to_string());
  if (tensor.layout() != at::kStrided || !tensor.is_contiguous())
    absl::StrAppend(&text, " with strides [", absl::StrJoin(type.strides, ", "), "]");
  if (entry.names.size() > 1)
    absl::StrAppend(&text, " that ties '", absl::StrJoin(std::set(entry.names.begin(), entry.names.end()), "', '"),
                    "'");
  return text;
}

Listing list(const ModelTensors& tensors) {
  Listing listing;
  for (const auto* entries : {&tensors.parameters(), &tensors.buffers()}) {
    for (const ModelTensors::Entry& entry : *entries) {
      const std::string description = describe(entry, entries == &tensors.parameters());
      for (const std::string& name : entry.names) listing.emplace_back(name, description);
    }
  }
  return listing;
}

Listing listing_of_rank_zero(Group& world, const Listing& own) {
  const std::string text = broadcast(world, absl::StrJoin(own, kSeparator, absl::PairFormatter(kSeparator)), 0);
  const std::vector<std::string> words = absl::StrSplit(text, kSeparator);
  Listing listing;
  for (size_t i = 0; i + 1 < words.size(); i += 2) listing.emplace_back(words[i], words[i + 1]);
  return listing;
}

void check_same(const Listing& own, const Listing& first) {
  std::map<std::string_view, std::pair<std::string, std::string>> sides;
  for (const auto& [name, description] : own) sides[name].first += description;
  for (const auto& [name, description] : first) sides[name].second += description;
  for (const auto& [name, side] : sides) {
    if (side.first == side.second) continue;
    throw Error(absl::StrCat("its module differs from rank 0's: '", name, "' is ",
                             side.first.empty() ? "missing" : side.first, " here, and ",
                             side.second.empty() ? "missing" : side.second, " there. Build the same on every rank."));
  }
}

}  // namespace

void agree_on_module(Job& job, Claim claim, ModelTensors& tensors) {
  const Listing own = list(tensors);
  const Listing first = job.abort_on_error([&] { return listing_of_rank_zero(job.world(), own); });
  claim.arguments_are = "operators inside `deferred`";
  claim.describe = nullptr;
  agree_after(job, claim, [&] {
    check_same(own, first);
    absl::flat_hash_map<std::string_view, int> places;
    for (const auto& [name, description] : first) places.try_emplace(name, places.size());
    tensors.sort([&](const std::string& name) { return places.at(name); });
    Digest digest;
    for (const at::Tensor& tensor : contents_or_seeds(tensors)) digest.add(TensorType::of(tensor).to_string());
    claim.arguments = digest.value();
  });
}

std::vector<at::Tensor> contents_or_seeds(const ModelTensors& tensors) {
  std::vector<at::Tensor> all;
  absl::flat_hash_set<const c10::TensorImpl*> seen;
  for (const auto* entries : {&tensors.parameters(), &tensors.buffers()}) {
    for (const ModelTensors::Entry& entry : *entries) {
      const Source* source = source_of(entry.tensor);
      for (const at::Tensor& tensor : source != nullptr ? source->seeds() : std::vector{entry.tensor}) {
        if (seen.insert(tensor.unsafeGetTensorImpl()).second) all.push_back(tensor);
      }
    }
  }
  return all;
}

}  // namespace pipewright
