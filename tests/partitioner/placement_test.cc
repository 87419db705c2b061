#include "partitioner/placement.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "partitioner/layout.h"
#include "proto/config.h"

namespace pipewright {
namespace {

using testing::ElementsAre;
using Uses = std::vector<ParameterUse>;

// Three stages. Parameter 0 is used on stage 0 and then on stage 2; parameter 1 on stage 1.
Placement tied() {
  proto::Plan plan;
  for (const int partition : {0, 1, 2}) plan.add_stages()->set_partition(partition);
  plan.add_parameters()->add_stages(0);
  plan.mutable_parameters(0)->add_stages(2);
  plan.add_parameters()->add_stages(1);
  return Placement(plan);
}

TEST(Placement, AnOperatorWaitsForItsInputsAndParameters) {
  EXPECT_EQ(tied().assign({}, {}), 0);
  EXPECT_EQ(tied().assign(std::vector{0}, Uses{{1, 0}}), 1);
  EXPECT_EQ(tied().assign(std::vector{0, 2}, Uses{{1, 0}}), 2);
}

TEST(Placement, UsesBeyondThePlanGoWithTheLast) {
  EXPECT_EQ(tied().assign({}, Uses{{0, 0}}), 0);
  EXPECT_EQ(tied().assign({}, Uses{{0, 7}}), 2);
}

TEST(Placement, AParameterTravelsOnlyToWhereThereIsNoCopy) {
  const Placement placement = tied();
  EXPECT_THAT(placement.holders(0), ElementsAre(0, 2));
  EXPECT_EQ(placement.source_of({0, 0}, 2), 2);
  EXPECT_EQ(placement.source_of({0, 0}, 1), 0);
}

TEST(Placement, BeforeAPlanAllHoldEverythingAndTheFirstRuns) {
  const Placement placement = Placement::unplanned(3, 2);
  EXPECT_EQ(placement.stages(), 1);
  EXPECT_EQ(placement.partition_of(placement.assign({}, Uses{{1, 4}})), 0);
  EXPECT_THAT(placement.holders(1), ElementsAre(0, 1, 2));
}

TEST(Layout, NeighbouringRanksDifferInTheLastLetter) {
  for (const std::string order : {"DPT", "DTP", "TDP", "TPD", "PTD", "PDT"}) {
    const Layout layout(
        proto::resolve(
            proto::parse_config("ddp=true,partitions=2,tensor_parallel_degree=2,placement_strategy=" + order), 8),
        8);
    const auto stride = [&](char letter) { return 4 >> order.find(letter); };
    EXPECT_EQ(layout.rank_of({.partition = 1}), stride('P')) << order;
    EXPECT_EQ(layout.rank_of({.replica = 1}), stride('D')) << order;
    EXPECT_EQ(layout.rank_of({.tensor_rank = 1}), stride('T')) << order;
    for (int rank = 0; rank < 8; ++rank) EXPECT_EQ(layout.rank_of(layout.place_of(rank)), rank);
  }
}

TEST(Layout, ClusterKeepsAPipelineTogetherAndSpreadTheReplicas) {
  const auto second_pipeline = [](const std::string& strategy) {
    const Layout layout(proto::resolve(proto::parse_config("ddp=true,partitions=4,placement_strategy=" + strategy), 8),
                        8);
    return layout.ranks_where([](Place place) { return place.replica == 1; });
  };
  EXPECT_THAT(second_pipeline("cluster"), ElementsAre(4, 5, 6, 7));
  EXPECT_THAT(second_pipeline("spread"), ElementsAre(1, 3, 5, 7));
}

}  // namespace
}  // namespace pipewright
