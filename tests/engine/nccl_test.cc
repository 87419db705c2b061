// These tests cover the parts of the NCCL back end that need no CUDA.
#include <absl/log/absl_check.h>

#include <cstdlib>
#include <fstream>
#include <thread>

#include "engine/device/nccl_settings.h"
#include "engine/transport/gloo_group.h"
#include "engine/transport/job.h"
#include "launcher/nccl_error.h"
#include "partitioner/cluster.h"
#include "tests/engine/shared_folder.h"
#include "tests/engine/twins.h"

namespace pipewright::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using Kind = NcclError::Kind;

TEST(Nccl, ErrorsAreToldApart) {
  const auto kind_of = [](std::string_view text) { return NcclError::from_c10d(text).kind(); };
  EXPECT_EQ(kind_of("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2)"), Kind::kTimeout);
  EXPECT_EQ(kind_of("[1] is setting up NCCL communicator, but got error: wait timeout after 5ms"), Kind::kTimeout);
  EXPECT_EQ(kind_of("[1] is setting up NCCL communicator, but got error: Connection reset"), Kind::kRemote);
  EXPECT_EQ(kind_of("NCCL error\nncclRemoteError: Connection timed out"), Kind::kRemote);
  EXPECT_EQ(kind_of("NCCL error\nncclSystemError: No space left on device"), Kind::kSystem);
  EXPECT_EQ(kind_of("NCCL error\nncclUnhandledCudaError: out of memory"), Kind::kLocal);
  EXPECT_EQ(kind_of("watchdog thread terminated with exception: CUDA error: the launch timed out"), Kind::kLocal);
}

TEST(Nccl, AnErrorHasItsRemedyAndItsCauseButNoBacktrace) {
  EXPECT_THAT(NcclError::from_c10d("ncclSystemError:\nNo space left\n\nException raised from f\nframe #0").what(),
              AllOf(HasSubstr("/dev/shm"), HasSubstr("(ncclSystemError: No space left)"), Not(HasSubstr("frame"))));
}

class NcclDefaults : public ::testing::Test {
 protected:
  void SetUp() override {
    for (const char* name : {"NCCL_SOCKET_IFNAME", "NCCL_LAUNCH_ORDER_IMPLICIT", "NCCL_CONF_FILE"}) {
      const char* value = std::getenv(name);
      before_[name] = value != nullptr ? std::optional<std::string>(value) : std::nullopt;
      unsetenv(name);
    }
  }
  void TearDown() override {
    for (const auto& [name, value] : before_) value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }

  void set_defaults_beside(const std::string& conf) const {
    folder_.alone([&] { std::ofstream(folder_ / "nccl.conf") << conf; });
    set_nccl_defaults("eth7", {folder_ / "missing.conf", folder_ / "nccl.conf"});
  }

 private:
  SharedFolder folder_;
  std::map<std::string, std::optional<std::string>> before_;
};

TEST_F(NcclDefaults, HoldUnlessALineSetsThatVeryName) {
  set_defaults_beside("#NCCL_SOCKET_IFNAME=ib0\nNCCL_SOCKET_IFNAME_X=1\nNCCL_LAUNCH_ORDER_IMPLICIT = 0\n");
  EXPECT_STREQ(std::getenv("NCCL_SOCKET_IFNAME"), "=eth7");
  EXPECT_STREQ(std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT"), "1");
}

TEST_F(NcclDefaults, GiveWayToAConfFileAndToTheEnvironment) {
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "0", 1);
  set_defaults_beside("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib0");
  EXPECT_STREQ(std::getenv("NCCL_SOCKET_IFNAME"), nullptr);
  EXPECT_STREQ(std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT"), "0");
}

TEST_F(NcclDefaults, ANamedConfFileTakesThePlaceOfTheUsersOwn) {
  setenv("NCCL_CONF_FILE", "site.conf", 1);
  EXPECT_THAT(nccl_conf_files(), ElementsAre("site.conf", "/etc/nccl.conf"));
}

TEST(Nccl, CommunicatorsAreCountedByTheLayout) {
  const auto count = [](int partitions, int ranks, bool timed = false, bool several_machines = false) {
    proto::Config config;
    config.set_partitions(partitions);
    config.set_trace_execution_times(timed);
    return expected_communicators(config, ranks, several_machines);
  };
  EXPECT_EQ(count(1, 1, /*timed=*/true), 0);
  EXPECT_EQ(count(1, 8), 1);
  EXPECT_EQ(count(2, 2), 4);
  EXPECT_EQ(count(8, 8), 6);
  EXPECT_EQ(count(8, 16), 7);
  EXPECT_EQ(count(8, 16, /*timed=*/true, /*several_machines=*/true), 13);
}

// A back end gets the membership when it makes a group, which takes a name that is new and two ranks or more.
Membership& membership_of(Job& job, std::string_view back_end) {
  std::vector<int> everyone(job.size());
  for (int rank = 0; rank < job.size(); ++rank) everyone[rank] = rank;
  Membership* found = nullptr;
  job.group(Job::Purpose::kControl, everyone, back_end, [&](Membership& membership, const auto&... arguments) {
    found = &membership;
    return make_gloo_group(membership, arguments...);
  });
  ABSL_CHECK(found != nullptr);
  return *found;
}

TEST(Nccl, TheStoreFollowsTheJobsTimeout) {
  Job& job = *job_of(World::join());
  if (job.size() == 1) GTEST_SKIP();
  const Membership& membership = membership_of(job, "store");
  for (const std::chrono::seconds timeout : {std::chrono::seconds(77), std::chrono::seconds(600)}) {
    job.set_timeout(timeout);
    EXPECT_EQ(membership.store()->getTimeout(), timeout);
  }
}

// Rank 1 makes no call until it has found the error, as if its host were waiting for the GPU. Transfers are under way
// on every rank but rank 2, which makes no call either.
std::string error_after_poll_throws(Kind kind) {
  const World world = World::join();
  Membership& membership = membership_of(*job_of(world), "polled");
  membership.monitor([kind, rank = world.rank(), polls = 0]() mutable {
    if (rank == 1 && ++polls == 20) throw NcclError(kind, "in a test");
    return rank != 2;
  });
  while ((world.rank() == 1 || world.rank() == 2) && !membership.has_failed())
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return error_of([&] { world.barrier(); });
}

TEST(Ending, ASystemErrorOfNcclReachesEveryRankAndIsNoTimeout) {
  EXPECT_THAT(error_after_poll_throws(Kind::kSystem),
              AllOf(HasSubstr("rank 1: a system call"), HasSubstr("in a test"), Not(HasSubstr("timeout_seconds"))));
}

TEST(Ending, ATimeoutOfNcclNamesTheRankWithoutTransfers) {
  EXPECT_THAT(error_after_poll_throws(Kind::kTimeout),
              AllOf(HasSubstr("rank 2: it is alive"), HasSubstr("timeout_seconds")));
}

}  // namespace
}  // namespace pipewright::testing
