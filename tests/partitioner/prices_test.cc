#include "partitioner/prices.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>

#include "partitioner/fabric.h"
#include "proto/config.h"
#include "proto/profiles.h"
#include "proto/validation.h"

namespace pipewright {
namespace {

template <class Message>
Message parse(std::string_view text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message));
  return message;
}

double seconds(const proto::Hardware& hardware, std::string_view task) {
  return seconds_of(hardware, parse<proto::Trace::Task>(task));
}

proto::Hardware simple_hardware() {
  return parse<proto::Hardware>(R"(
    rates { size: 9 flops_per_second: 100 } rates { size: 999 flops_per_second: 300 }
    rates { dtype: BF16 flops_per_second: 1000 } rates { arithmetic: ATTENTION flops_per_second: 50 }
    memory_bytes_per_second: 10 launch_seconds: 0.5 ranks_per_machine: 4 links_per_machine: 2
    within_machine { bytes_per_second: 100 } between_machines { bytes_per_second: 10 })");
}

TEST(Prices, ARateFollowsTheSizeAndFallsBackToTheNearestKind) {
  const auto rate = [](std::string_view task) {
    return flops_per_second(simple_hardware(), parse<proto::Trace::Task>(task));
  };
  EXPECT_DOUBLE_EQ(rate("size: 1"), 100);
  EXPECT_DOUBLE_EQ(rate("size: 99"), 200);
  EXPECT_DOUBLE_EQ(rate("size: 1e6"), 300);
  EXPECT_DOUBLE_EQ(rate("dtype: BF16 arithmetic: CONVOLUTION"), 1000);
  EXPECT_DOUBLE_EQ(rate("dtype: FP64 arithmetic: ATTENTION"), 50);
}

TEST(Prices, TheSlowerOfArithmeticAndMemoryCountsAndAGpuHidesItsLaunches) {
  proto::Hardware hardware = simple_hardware();
  EXPECT_DOUBLE_EQ(seconds(hardware, "flops: 200 bytes: 10"), 2.5);
  EXPECT_DOUBLE_EQ(seconds(hardware, "flops: 200 bytes: 30"), 3.5);
  hardware.set_device(proto::Config::GPU);
  EXPECT_DOUBLE_EQ(seconds(hardware, "flops: 200"), 2);
  EXPECT_DOUBLE_EQ(seconds(hardware, "flops: 1"), 0.5);
}

TEST(Prices, ARingAcrossMachinesUsesALinkForEachMember) {
  proto::Trace trace;
  *trace.mutable_hardware() = simple_hardware();
  const Cluster cluster{8, {0, 0, 0, 0, 1, 1, 1, 1}};
  const auto fabric = [&](std::string_view config) {
    return Fabric(trace, proto::resolve(proto::parse_config(config), 8), cluster);
  };
  EXPECT_DOUBLE_EQ(fabric("tensor_parallel_degree=4").tensor_ranks().pass(400).seconds, 3);
  EXPECT_DOUBLE_EQ(fabric("tensor_parallel_degree=4,sharded_data_parallel_degree=2").sharers().pass(400).seconds, 20);
  EXPECT_DOUBLE_EQ(fabric("sharded_data_parallel_degree=8").sharers().pass(400).seconds, 17.5);
}

TEST(Profiles, TheBuiltInOnesAreValidAndAGpuIsKnownByItsName) {
  for (const char* name : {"core", "a100", "H100", "h200"})
    EXPECT_NO_THROW(proto::validate(proto::find_hardware(name)));
  EXPECT_EQ(proto::hardware_of_gpu("NVIDIA H100 80GB HBM3").name(), "H100 SXM");
  EXPECT_EQ(proto::hardware_of_gpu("NVIDIA A100-SXM4-40GB").name(), "A100 SXM 80GB");
  for (const char* name : {"NVIDIA L40S", "NVIDIA RTX A1000"}) {
    const proto::Hardware other = proto::hardware_of_gpu(name);
    EXPECT_EQ(other.device(), proto::Config::GPU);
    EXPECT_THAT(other.source(), testing::HasSubstr("assumed"));
  }
}

}  // namespace
}  // namespace pipewright
