#include <fstream>

#include "launcher/background_task.h"
#include "tests/engine/resumable.h"

namespace pipewright::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
namespace fs = std::filesystem;
namespace optim = torch::optim;

TEST(Checkpoint, UnderTheSameLayoutARunGoesOnBitForBit) {
  for (const std::string& config : all_layouts()) {
    SCOPED_TRACE(config);
    const SharedFolder folder;
    Start whole(config, 1, adamw(), 0.3);
    whole.train(2, /*own_draws=*/true);
    whole.save(folder / "run");
    whole.train(3, /*own_draws=*/true);

    Start second(config, 2, adamw(0.5), 0.3);
    second.resume(folder / "run");
    second.train(3, /*own_draws=*/true);
    EXPECT_EQ(difference(second.model.gather_state(), whole.model.gather_state(), 0), "");
  }
}

void expect_any_layout_resumes(const MakeOptimizer& make) {
  Start whole(pipeline(""), 1, make);
  whole.train(5);
  const NamedTensors expected = whole.model.gather_state();
  for (const std::string& saving : all_layouts()) {
    const SharedFolder folder;
    Start first(saving, 1, make);
    first.train(2);
    first.save(folder / "run");
    for (const std::string& resuming : all_layouts()) {
      SCOPED_TRACE(absl::StrCat(saving, " to ", resuming));
      Start second(resuming, 2, make);
      second.resume(folder / "run");
      second.train(3);
      EXPECT_EQ(difference(second.model.gather_state(), expected), "");
    }
  }
}

TEST(Checkpoint, AnyLayoutResumesAnyOtherWithEveryStockOptimizer) {
  expect_any_layout_resumes(optimizer_with<optim::AdamW>(optim::AdamWOptions(0.01).eps(1e-4).amsgrad(true)));
  expect_any_layout_resumes(optimizer_with<optim::Adam>(optim::AdamOptions(0.01).eps(1e-4)));
  expect_any_layout_resumes(optimizer_with<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9)));
  expect_any_layout_resumes(
      optimizer_with<optim::RMSprop>(optim::RMSpropOptions(0.01).eps(1e-4).momentum(0.5).centered(true)));
  expect_any_layout_resumes(optimizer_with<optim::Adagrad>(optim::AdagradOptions(0.01).eps(1e-4)));
}

// It keeps a float for each row, in a type of LibTorch's.
struct RowMomentum final : optim::SGD {
  explicit RowMomentum(const std::vector<at::Tensor>& parameters) : SGD(parameters, 0.1) {}

  at::Tensor step(LossClosure /*closure*/) override {
    for (const at::Tensor& parameter : param_groups()[0].params()) {
      if (!parameter.grad().defined()) continue;
      auto& slot = state()[parameter.unsafeGetTensorImpl()];
      if (slot == nullptr) slot = std::make_unique<optim::SGDParamState>();
      at::Tensor& rows = static_cast<optim::SGDParamState&>(*slot).momentum_buffer();
      const at::Tensor mean = parameter.grad().mean(-1, true).mul(1024).round().div(1024).to(at::kFloat);
      rows = rows.defined() ? 0.5 * rows.to(mean.device()) + mean : mean;
      EXPECT_EQ(rows.scalar_type(), at::kFloat);
      parameter.detach().sub_(rows + parameter.grad(), 0.1);
    }
    return {};
  }
};

TEST(Checkpoint, StateOfAnotherShapeAndDtypeThanItsParameterIsKeptAsItIs) {
  const MakeOptimizer make = [](const auto& parameters) { return std::make_unique<RowMomentum>(parameters); };
  const SharedFolder folder;
  Start whole(pipeline(""), 1, make);
  whole.train(2);
  whole.save(folder / "run");
  whole.train(2);
  Start second("ddp=true", 2, make);
  second.resume(folder / "run");
  second.train(2);
  EXPECT_EQ(difference(second.model.gather_state(), whole.model.gather_state()), "");
}

TEST(Checkpoint, ResumesInMidRunAndCanBeSavedAgainBeforeAStep) {
  for (const std::string& config : all_layouts()) {
    SCOPED_TRACE(config);
    const SharedFolder folder;
    Start first(config, 1);
    first.train(2);
    first.save(folder / "a");
    first.train(2);
    const NamedTensors expected = first.model.gather_state();
    first.resume(folder / "a");
    first.train(2);
    EXPECT_EQ(difference(first.model.gather_state(), expected, 0), "");

    Start copier(config + ",pipeline=simple", 2);
    copier.resume(folder / "a");
    copier.save(folder / "b");
    Start last(config, 3);
    last.resume(folder / "b/checkpoint-000001");
    last.train(2);
    EXPECT_EQ(difference(last.model.gather_state(), expected), "");
  }
}

TEST(Checkpoint, KeepsEachReplicasDataAndOnlyTheNewest) {
  const SharedFolder folder;
  Start start("ddp=true", 1);
  EXPECT_FALSE(start.model.resume(folder / "run", {*start.optimizer}));
  folder.alone([&] { fs::create_directories(folder / "run/checkpoint-500"); });
  const auto data_of = [](int replica) { return absl::StrCat(std::string("\0\xff", 2), replica); };
  for (int i = 0; i < 4; ++i) start.model.save_checkpoint(folder / "run", {}, {data_of(start.model.replica())});
  EXPECT_THAT(names_in(folder / "run"), ElementsAre("checkpoint-000003", "checkpoint-000004", "checkpoint-500"));
  const std::vector<std::string> data = start.model.resume(folder / "run", {}).value().user_data;
  ASSERT_EQ(data.size(), World::join().size());
  for (int replica = 0; replica < std::ssize(data); ++replica) EXPECT_EQ(data[replica], data_of(replica));
}

TEST(Checkpoint, ADamagedOneIsNamedAndPassedOverButNeverAllOfThem) {
  const std::function<void(const fs::path&)> damages[] = {
      [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) / 2); },
      [](const fs::path& file) { fs::resize_file(file, 0); }, [](const fs::path& file) { fs::remove(file); },
      [](const fs::path& file) { std::fstream(file).seekp(-20, std::ios::end) << "altered"; },
      [](const fs::path& file) {
        fs::rename(file, file.parent_path().string() + ".outside");
        fs::create_symlink(file.parent_path().string() + ".outside", file);
      }};
  for (const std::string& file :
       {std::string("manifest.pb"), absl::StrCat("part-0000", World::join().size() - 1, ".safetensors")}) {
    for (const auto& damage : damages) {
      SCOPED_TRACE(absl::StrCat(file, ", damage ", &damage - damages));
      const SharedFolder folder;
      Start start(pipeline(""), 1);
      for (int i = 0; i < 2; ++i) {
        start.train(1);
        start.save(folder / "run");
      }
      folder.alone([&] { damage(folder / "run/checkpoint-000002" / file); });
      const Warnings warnings;
      start.resume(folder / "run");
      EXPECT_EQ(start.done, 1);
      EXPECT_EQ(warnings.count("checkpoint-000002/" + file), 1);

      folder.alone([&] { damage(folder / "run/checkpoint-000001" / file); });
      EXPECT_THAT(error_of([&] { start.resume(folder / "run"); }),
                  AllOf(HasSubstr("is whole"), HasSubstr("checkpoint-000001/" + file)));
    }
  }
}

TEST(Checkpoint, ADamagedOneDoesNotPushAWholeOneOut) {
  const SharedFolder folder;
  Start start(pipeline(""), 1);
  for (int i = 0; i < 2; ++i) start.save(folder / "run");
  folder.alone([&] { fs::remove(folder / "run/checkpoint-000002/manifest.pb"); });
  start.resume(folder / "run");
  start.save(folder / "run");
  folder.alone([&] { EXPECT_TRUE(fs::exists(folder / "run/checkpoint-000001")); });
  start.save(folder / "run");
  EXPECT_THAT(names_in(folder / "run"), ElementsAre("checkpoint-000003", "checkpoint-000004"));
}

TEST(Checkpoint, ARankThatCannotWriteLosesNothing) {
  for (const std::string& config : all_layouts()) {
    SCOPED_TRACE(config);
    const SharedFolder folder;
    Start start(config, 1);
    start.train(1);
    start.save(folder / "run", 1);
    start.train(1);
    {
      const FullDisk full;
      EXPECT_THAT(error_of([&] { start.save(folder / "run", 1); }),
                  AllOf(HasSubstr("cannot write"), HasSubstr("Make room")));
    }
    folder.alone([&] { EXPECT_THAT(names_in(folder / "run"), ElementsAre("checkpoint-000001")); });
    start.resume(folder / "run");
    EXPECT_EQ(start.done, 1);
  }
}

TEST(Checkpoint, OneSavedInTheBackgroundHoldsTheStateOfTheCall) {
  for (const std::string& config : all_layouts()) {
    SCOPED_TRACE(config);
    const SharedFolder folder;
    Start whole(config, 1, adamw(), 0.3);
    for (int i = 0; i < 3; ++i) {
      whole.train(1, /*own_draws=*/true);
      whole.save(folder / "run", 2, /*background=*/true);
    }
    whole.train(3, /*own_draws=*/true);
    whole.model.wait_for_checkpoint();
    EXPECT_THAT(names_in(folder / "run"), ElementsAre("checkpoint-000002", "checkpoint-000003"));

    Start second(config, 2, adamw(0.5), 0.3);
    second.resume(folder / "run");
    second.train(3, /*own_draws=*/true);
    EXPECT_EQ(difference(second.model.gather_state(), whole.model.gather_state(), 0), "");
  }
}

TEST(Checkpoint, AFailureInTheBackgroundIsThrownOnceByTheNextCall) {
  const std::function<void(Start&)> calls[] = {
      [](Start& start) { start.model.wait_for_checkpoint(); }, [](Start& start) { start.train(1); },
      [](Start& start) { start.model.update(*start.optimizer); }, [](Start& start) { start.model.gather_replicas({}); },
      [](Start& start) { start.save("not made"); }};
  const SharedFolder folder;
  Start start(pipeline(""), 1);
  start.train(1);
  start.save(folder / "run", 1);
  for (const auto& call : calls) {
    {
      const FullDisk full;
      start.save(folder / "run", 1, /*background=*/true);
      await_background_task();
    }
    EXPECT_THAT(error_of([&] { call(start); }), AllOf(HasSubstr("in the background"), HasSubstr("Make room")));
    start.train(1);
    EXPECT_THAT(names_in(folder / "run"), ElementsAre("checkpoint-000001"));
  }
  start.resume(folder / "run");
  EXPECT_EQ(start.done, 1);
}

TEST(Checkpoint, WhatDoesNotFitIsRefusedAndChangesNothing) {
  const SharedFolder folder;
  Start saved(pipeline(""), 1);
  saved.train(1);
  saved.save(folder / "run");
  EXPECT_THAT(error_of([&] { saved.save(folder / "run", 0); }), HasSubstr("keep must be 1 or more"));
  EXPECT_THAT(error_of([&] { saved.save(folder / "run/checkpoint-000001"); }), HasSubstr("is itself a checkpoint"));

  Start other(pipeline(""), 2, optimizer_with<optim::SGD>(optim::SGDOptions(0.1)));
  const NamedTensors before = other.model.gather_state();
  EXPECT_THAT(error_of([&] { other.resume(folder / "run"); }),
              HasSubstr("is adamw with 1 group, but resume was given sgd"));
  EXPECT_EQ(difference(other.model.gather_state(), before, 0), "");

  Twins smaller(toy(toy_loss), pipeline(""));
  EXPECT_THAT(error_of([&] { smaller.model.resume(folder / "run", {}); }),
              HasSubstr("The module has no \"unused\", \"wide\""));
  smaller.model.train_step(toy_batch(8), smaller.spread.loss, {.accumulate = true});
  EXPECT_THAT(error_of([&] { smaller.model.save_checkpoint(folder / "run", {}); }),
              HasSubstr("gradients are not finished"));
}

TEST(StopOnSignal, ASignalToOneRankReachesAllAtTheSameStep) {
  for (const int signal : {SIGTERM, SIGUSR1}) {
    Twins twins(toy(toy_loss), layouts("stop_on_signal=true").back());
    EXPECT_FALSE(twins.model.train_step(toy_batch(8), twins.spread.loss).stop_requested());
    if (World::join().rank() == World::join().size() - 1) std::raise(signal);
    EXPECT_TRUE(twins.model.train_step(toy_batch(8), twins.spread.loss).stop_requested());
  }
}

}  // namespace
}  // namespace pipewright::testing
