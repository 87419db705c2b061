// Traces without weights, against those of a job that runs its operators.
#include "models/gpt2.h"
#include "models/token_loss.h"
#include "proto/files.h"
#include "tests/engine/shared_folder.h"
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::HasSubstr;

proto::Trace read_back(const Trace& trace) {
  const SharedFolder folder;
  const std::filesystem::path file = folder / (std::to_string(World::join().rank()) + ".pb");
  trace.save(file);
  return proto::load_trace(file);
}

int64_t kept_bytes(const proto::Trace& trace) {
  int64_t bytes = 0;
  for (const proto::Trace::Operator& op : trace.operators()) bytes += op.kept_bytes();
  return bytes;
}

struct Tiny {
  Tiny() { net->to(at::kFloat); }

  models::Gpt2 net{models::Gpt2Options{96, 32, 64, 4, 4, 0}};
  at::Tensor ids = at::ones({4, 32}, at::kLong);
  std::function<at::Tensor(const at::Tensor&)> step = [net = net](const at::Tensor& b) mutable {
    return models::token_loss(net(b), b);
  };
};

TEST(Trace, KeepsTheMemoryThatRealOperatorsKeep) {
  const SharedFolder folder;
  Tiny tiny;
  const proto::Trace weightless =
      read_back(trace(tiny.net.ptr(), tiny.ids, tiny.step, parse_config("microbatches=1"), {.ranks = 1}));
  DistributedModel model(World::join(), tiny.net.ptr(),
                         parse_config("ddp=true").set("report_dir", (folder / "").string()));
  model.prepare(tiny.ids, tiny.step);
  const proto::Trace real = proto::load_trace(folder / "trace.pb");
  EXPECT_EQ(weightless.operators_size(), real.operators_size());
  EXPECT_EQ(weightless.flops(), real.flops());
  // Attention is only guessed at, and on the safe side.
  EXPECT_GE(kept_bytes(weightless), kept_bytes(real));
  EXPECT_LE(kept_bytes(weightless), 1.1 * kept_bytes(real));
}

TEST(Trace, CountsTheWorkOfAModuleOnTheMetaDeviceAndLeavesItThere) {
  constexpr int64_t kSide = 1 << 17;
  const auto net = std::make_shared<torch::nn::Module>();
  const at::Tensor weight =
      net->register_parameter("weight", at::empty({kSide, kSide}, at::dtype(at::kFloat).device(at::kMeta)));
  const auto step = [&](const at::Tensor& x) { return at::linear(x, weight).square().mean(); };
  const proto::Trace found =
      read_back(trace(net, at::ones({4, kSide}, at::kFloat), step, parse_config("hardware=h100,bf16=true")));
  EXPECT_TRUE(weight.is_meta());
  EXPECT_EQ(found.rows(), 1);
  EXPECT_EQ(found.flops(), 4.0 * kSide * kSide);
  EXPECT_EQ(found.dtype(), proto::Hardware::BF16);
  EXPECT_EQ(found.parameters(0).cast_bytes(), 2 * kSide * kSide);
  EXPECT_EQ(found.alternatives_size(), 3 * 4 - 1);
}

TEST(Trace, SaysWhatItCannotDo) {
  const auto net = std::make_shared<torch::nn::Module>();
  const at::Tensor weight = net->register_parameter("weight", at::empty({2, 2}, at::kMeta));
  const auto reading = [&](const at::Tensor& x) { return x.mm(weight).sum() * x.mm(weight).sum().item<double>(); };
  EXPECT_THAT(error_of([&] { trace(net, at::ones({2, 2}), reading); }), HasSubstr("no weights to compute it with"));
  EXPECT_THAT(error_of([&] { trace(net, at::ones({0, 2}), reading); }), HasSubstr("no rows"));
  EXPECT_THAT(error_of([&] { trace(net, at::ones({2, 2}, at::kMeta), reading); }), HasSubstr("Make it on the CPU"));
  EXPECT_THAT(error_of([&] { trace(net, at::ones({2, 2}), reading, parse_config("hardware=h10")); }),
              HasSubstr("a100, h100"));
  EXPECT_TRUE(weight.is_meta());
}

}  // namespace
}  // namespace pipewright::testing
