#include "engine/device/gpu_choice.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "engine/device/accelerator.h"
#include "engine/transport/collectives.h"

namespace pipewright {
namespace {

struct Matching {
  const std::vector<VisibleGpus>& ranks;
  std::vector<std::optional<int>> indices;
  std::map<std::string, std::vector<int>> ranks_on;
  size_t room = 1;

  // Puts the rank on a GPU that has room, or else in the place of a rank that can move to another GPU.
  bool place(int rank, std::set<std::string>& tried) {
    const auto& [local_rank, identities] = ranks[rank];
    const auto count = static_cast<int>(identities.size());
    for (int step = 0; step < count; ++step) {
      const int index = (local_rank + step) % count;
      std::vector<int>& holders = ranks_on[identities[index]];
      if (holders.size() == room) continue;
      holders.push_back(rank);
      indices[rank] = index;
      return true;
    }
    for (int index = 0; index < count; ++index) {
      if (!tried.insert(identities[index]).second) continue;
      for (int& holder : ranks_on[identities[index]]) {
        if (!place(holder, tried)) continue;
        holder = rank;
        indices[rank] = index;
        return true;
      }
    }
    return false;
  }
};

}  // namespace

std::vector<std::optional<int>> assign_gpus(const std::vector<VisibleGpus>& ranks) {
  Matching matching{.ranks = ranks, .indices = std::vector<std::optional<int>>(ranks.size())};
  for (bool any_left = true; std::exchange(any_left, false); ++matching.room) {
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      if (matching.indices[rank] || ranks[rank].identities.empty()) continue;
      if (std::set<std::string> tried; !matching.place(rank, tried)) any_left = true;
    }
  }
  return matching.indices;
}

std::optional<int> choose_gpu(Job& job) {
  const Accelerator* accelerator = Accelerator::get();
  std::vector<std::string> own(accelerator != nullptr ? accelerator->count() : 0);
  for (int index = 0; index < std::ssize(own); ++index) own[index] = accelerator->describe(index).identity;

  std::vector<VisibleGpus> ranks;
  for (const std::string& text :
       all_gather(job.world(), nlohmann::json{{"local_rank", job.local_rank()}, {"gpus", own}}.dump())) {
    const nlohmann::json rank = nlohmann::json::parse(text);
    ranks.push_back({rank["local_rank"].get<int>(), rank["gpus"].get<std::vector<std::string>>()});
  }
  return assign_gpus(ranks)[job.rank()];
}

std::optional<std::string> warning_of_shared_gpus(const std::vector<std::string>& gpus) {
  std::map<std::string, std::vector<int>> ranks_on;
  for (int rank = 0; const std::string& gpu : gpus) ranks_on[gpu].push_back(rank++);
  std::erase_if(ranks_on, [](const auto& entry) { return entry.second.size() == 1; });
  if (ranks_on.empty()) return std::nullopt;
  const auto& [gpu, ranks] = *std::ranges::min_element(ranks_on, {}, [](const auto& entry) { return entry.second[0]; });
  return absl::StrCat("ranks ", absl::StrJoin(ranks, ", "), " share a GPU, ", gpu,
                      ranks_on.size() > 1 ? absl::StrCat("; ", ranks_on.size(), " GPUs are shared in all") : "",
                      ". NCCL cannot serve such ranks, so all transfers go through Gloo and host memory, which is "
                      "slower. Start no more ranks on a machine than it has GPUs, and check that CUDA_VISIBLE_DEVICES, "
                      "or srun's --gpus-per-task and --gpu-bind, leave one for each.");
}

}  // namespace pipewright
