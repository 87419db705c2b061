#include "engine/device/gpu_choice.h"

#include <gmock/gmock.h>

#include <map>
#include <set>

namespace pipewright {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

// A letter is a GPU, and each string is what one rank of a machine sees. Returns what each gets, or a dash.
std::string gpus_of(const std::vector<std::string>& views) {
  std::vector<VisibleGpus> ranks;
  for (const std::string& view : views) {
    ranks.push_back({static_cast<int>(ranks.size()), {}});
    for (const char gpu : view) ranks.back().identities.emplace_back(1, gpu);
  }
  std::string chosen;
  for (const std::optional<int>& index : assign_gpus(ranks)) chosen += index ? views[chosen.size()].at(*index) : '-';
  return chosen;
}

TEST(GpuChoice, RanksThatSeeTheSameTakeThemInTurn) {
  EXPECT_EQ(gpus_of({"abcd", "abcd", "abcd"}), "abc");
  EXPECT_EQ(gpus_of({"ab", "ab", "ab", "ab", "ab"}), "ababa");
}

TEST(GpuChoice, LocalRanksDecideWhenMachinesTakeRanksInTurn) {
  EXPECT_THAT(assign_gpus({{1, {"a", "b"}}, {0, {"c", "d"}}, {0, {"a", "b"}}, {1, {"c", "d"}}}),
              ::testing::ElementsAre(1, 0, 0, 1));
}

TEST(GpuChoice, ARankThatSeesOnlyItsOwnTakesOneOfThose) {
  EXPECT_EQ(gpus_of({"c", "a", "b"}), "cab");
  EXPECT_EQ(gpus_of({"ab", "cd"}), "ad");
}

TEST(GpuChoice, RanksThatAreBoundToSocketsInTurnGetOneEach) { EXPECT_EQ(gpus_of({"ab", "cd", "ab", "cd"}), "adbc"); }

TEST(GpuChoice, RanksMakeWayForOneThatHasNoOther) { EXPECT_EQ(gpus_of({"ab", "cb", "a"}), "bca"); }

TEST(GpuChoice, ARankWithoutGpusGetsNone) { EXPECT_EQ(gpus_of({"", "ab", ""}), "-b-"); }

int most_ranks_on_a_gpu(const std::string& chosen) {
  std::map<char, int> counts;
  int most = 0;
  for (const char gpu : chosen) most = std::max(most, ++counts[gpu]);
  return most;
}

int fewest_possible(const std::vector<std::string>& views, const std::string& chosen = "") {
  if (chosen.size() == views.size()) return most_ranks_on_a_gpu(chosen);
  std::set<int> outcomes;
  for (const char gpu : views[chosen.size()]) outcomes.insert(fewest_possible(views, chosen + gpu));
  return *outcomes.begin();
}

TEST(GpuChoice, NoOtherChoiceLeavesFewerRanksOnTheBusiestGpu) {
  const std::vector<std::string> sets{"a", "b", "c", "ab", "ca", "bc", "abc"};
  for (const size_t ranks : {3, 4}) {
    for (int code = 0; code < 7 * 7 * 7 * 7; ++code) {
      std::vector<std::string> views;
      for (int rest = code; views.size() < ranks; rest /= 7) views.push_back(sets[rest % 7]);
      ASSERT_EQ(most_ranks_on_a_gpu(gpus_of(views)), fewest_possible(views)) << ::testing::PrintToString(views);
    }
  }
}

TEST(GpuChoice, TheWarningNamesTheRanksTheGpuAndTheRemedy) {
  EXPECT_EQ(warning_of_shared_gpus({"H100 (a)", "H100 (b)"}), std::nullopt);
  EXPECT_THAT(warning_of_shared_gpus({"H100 (c)", "H100 (b)", "H100 (a)", "H100 (b)", "H100 (a)"}).value_or(""),
              AllOf(HasSubstr("ranks 1, 3 share a GPU, H100 (b)"), HasSubstr("2 GPUs"), HasSubstr("--gpus-per-task")));
}

}  // namespace
}  // namespace pipewright
