// Every rank of a launched job runs the same tests, in the same order. Rank 0 reports as usual, and the others report
// failures only.
#include <gmock/gmock.h>

#include <iostream>

#include "pipewright/pipewright.h"

namespace {

class FailurePrinter final : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.failed()) std::cerr << "rank " << pw::World::join().rank() << ": " << result << '\n';
  }
};

class Silence final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  if (pw::World::join().rank() != 0) {
    testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
    delete listeners.Release(listeners.default_result_printer());
    listeners.Append(new FailurePrinter);
  }
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  torch::set_default_dtype(caffe2::TypeMeta::Make<double>());
  return RUN_ALL_TESTS();
}
