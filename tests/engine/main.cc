// Every rank of a launched job runs the same tests, in the same order. Rank 0 reports as usual, and the others report
// failures only. With the argument `own-gpu` or `shared-gpu`, the stages run on a simulated GPU.
#include <gmock/gmock.h>

#include <iostream>

#include "pipewright/pipewright.h"
#include "tests/engine/simulated_gpu.h"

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
  if (argc > 1) pw::testing::install_simulated_gpu(std::string_view(argv[1]) == "shared-gpu");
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
