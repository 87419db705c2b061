// What each release stored must open in every later one. tests/formats/N holds files of format N, and never changes.
#include <absl/strings/str_cat.h>

#include "tests/engine/shared_folder.h"
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

const std::filesystem::path kFormats = PIPEWRIGHT_FORMATS;

// Nothing here is drawn, so no change to LibTorch's generator can matter.
at::Tensor wave(at::IntArrayRef sizes, double phase) {
  return (at::arange(c10::multiply_integers(sizes)) * 1.7 + phase).sin().view(sizes);
}

struct FixedRun {
  explicit FixedRun(const std::string& config)
      : twins(
            [] {
              Subject subject = toy(toy_loss)();
              for (double phase = 0; const at::Tensor& parameter : subject.module->parameters())
                parameter.detach().copy_(wave(parameter.sizes(), ++phase));
              return subject;
            },
            config) {}

  static Batch batch(int step) {
    return {{"x", wave({8, kWidth}, step)}, {"y", (at::arange(8, at::kLong) + step) % kWidth}};
  }
  void freeze_first_layer() const {
    for (const Subject* subject : {&twins.plain, &twins.spread})
      subject->module->named_parameters()["l0.weight"].requires_grad_(false);
  }
  void step_ours(int step) {
    twins.model.train_step(slice_batch(batch(step), twins.model.replica_slice()), twins.spread.loss);
    twins.model.update(ours);
  }
  void step_theirs(int step) {
    twins.plain.loss(batch(step)).backward();
    theirs.step();
    theirs.zero_grad();
  }

  Twins twins;
  torch::optim::AdamW ours{twins.spread.module->parameters(), torch::optim::AdamWOptions(0.01).eps(1e-4)};
  torch::optim::AdamW theirs{twins.plain.module->parameters(), torch::optim::AdamWOptions(0.01).eps(1e-4)};
};

// Run on 4 ranks when a format changes. It writes into ./formats.
TEST(Formats, DISABLED_WriteTheCurrentOnes) {
  FixedRun run(pipeline("microbatches=4,seed=1,report_dir=formats"));
  for (int step = 0; step < 2; ++step) run.step_ours(step);
  run.twins.model.save_checkpoint("formats", {run.ours}, {"two steps"});
}

TEST(Formats, DISABLED_WriteOneThatLeavesOutWeights) {
  FixedRun run(pipeline("microbatches=4,seed=1"));
  run.freeze_first_layer();
  for (int step = 0; step < 2; ++step) run.step_ours(step);
  run.twins.model.save_checkpoint("formats", {run.ours}, {.user_data = "two steps", .frozen = false});
}

TEST(Formats, ACheckpointFromFourPartitionsGoesOnAsAdamWould) {
  for (const std::string_view format : {"1", "2", "3"}) {
    for (const std::string& config : layouts("microbatches=2")) {
      FixedRun run(config);
      if (format == "3") run.freeze_first_layer();
      EXPECT_THAT(run.twins.model.resume(kFormats / format, {run.ours}).value().user_data,
                  ::testing::ElementsAre("two steps"));
      for (int step = 0; step < 4; ++step) run.step_theirs(step);
      for (int step = 2; step < 4; ++step) run.step_ours(step);
      run.twins.expect_same_state();
    }
  }
}

TEST(Formats, APlanForFourPartitionsTrains) {
  if (World::join().size() != 4) GTEST_SKIP();
  FixedRun run(absl::StrCat("microbatches=4,plan_file=", (kFormats / "1/plan.txtpb").string()));
  run.twins.expect_same_step(FixedRun::batch(0));
}

}  // namespace
}  // namespace pipewright::testing
