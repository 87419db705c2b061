#include "launcher/cores.h"

#include <gtest/gtest.h>

namespace pipewright {
namespace {

// Each rank may use the cores [first, second) of 32. Returns the threads of the first.
int threads_of(int alone, const std::vector<std::pair<int, int>>& ranges) {
  std::vector<std::string> all;
  for (const auto& [begin, end] : ranges) all.emplace_back(32, 0).replace(begin, end - begin, end - begin, 1);
  return share_of_threads(alone, all.front(), all);
}

TEST(Cores, RanksThatAreNotBoundDivideThem) {
  EXPECT_EQ(threads_of(32, {{0, 32}, {0, 32}, {0, 32}, {0, 32}}), 8);
  EXPECT_EQ(threads_of(16, {{0, 32}, {0, 32}, {0, 32}, {0, 32}}), 4);
  EXPECT_EQ(threads_of(30, {{0, 30}, {0, 30}, {0, 30}}), 10);
  EXPECT_EQ(threads_of(2, {{0, 2}, {0, 2}, {0, 2}}), 1);
}

TEST(Cores, ARankThatIsBoundToItsOwnUsesThemAll) {
  EXPECT_EQ(threads_of(8, {{0, 8}, {8, 16}, {16, 24}, {24, 32}}), 8);
  EXPECT_EQ(threads_of(32, {{0, 8}, {8, 32}}), 8);
}

TEST(Cores, RanksThatAreBoundToASocketDivideThatAlone) {
  EXPECT_EQ(threads_of(16, {{0, 16}, {16, 32}, {0, 16}, {16, 32}}), 8);
}

}  // namespace
}  // namespace pipewright
