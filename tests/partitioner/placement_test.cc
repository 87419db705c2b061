#include "partitioner/placement.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "partitioner/layout.h"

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

Layout four_by_two(proto::Config::PlacementStrategy strategy) {
  proto::Config config;
  config.set_partitions(4);
  config.set_placement_strategy(strategy);
  return Layout(config, 8);
}

TEST(Layout, ClusterKeepsAPipelineTogether) {
  const Layout layout = four_by_two(proto::Config::CLUSTER);
  EXPECT_THAT(layout.pipeline(1), ElementsAre(4, 5, 6, 7));
  EXPECT_THAT(layout.ranks_of({3, 0}), ElementsAre(0, 3, 4, 7));
}

TEST(Layout, SpreadKeepsReplicasTogether) {
  const Layout layout = four_by_two(proto::Config::SPREAD);
  EXPECT_THAT(layout.pipeline(1), ElementsAre(1, 3, 5, 7));
  EXPECT_THAT(layout.ranks_of({3, 0}), ElementsAre(0, 1, 6, 7));
}

TEST(Layout, ARankIsFoundFromItsPartitionAndReplica) {
  for (const Layout& layout : {four_by_two(proto::Config::CLUSTER), four_by_two(proto::Config::SPREAD)}) {
    for (int rank = 0; rank < 8; ++rank) {
      EXPECT_EQ(layout.rank_of(layout.partition_of(rank), layout.replica_of(rank)), rank);
    }
  }
}

}  // namespace
}  // namespace pipewright
