// What a step function may do, each across every cut.
#include <ATen/autocast_mode.h>

#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

at::Tensor finish(Toy& net, int from, const at::Tensor& h, const Batch& b) {
  return at::cross_entropy_loss(net.through(from, 4, h), b.at("y"));
}

TEST(Cuts, CarryASkipFromTheFirstStageToTheLastTwoUnderEverySchedule) {
  for (const std::string& schedule : schedules()) {
    expect_trains_as_plain(
        [](Toy& net, const Batch& b) {
          const at::Tensor first = net.layer(0, b.at("x"));
          const at::Tensor third = net.layer(2, net.layer(1, first).tanh()) * first;
          return at::cross_entropy_loss(net.layer(3, third) + first, b.at("y"));
        },
        "microbatches=4," + schedule);
  }
}

TEST(Cuts, LeaveAMaskThatEveryStageReadsWhereItIs) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor padding = b.at("x").gt(0.8);
    at::Tensor h = b.at("x");
    for (int i = 0; i < 4; ++i) h = net.layer(i, h).masked_fill(padding, 0);
    return at::cross_entropy_loss(h, b.at("y"));
  });
}

TEST(Cuts, CarryBoolIntegerAndFloatActivationsTogether) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor h = net.layer(0, b.at("x"));
    const at::Tensor positive = h.gt(0);
    const at::Tensor order = h.argsort();
    return finish(net, 3, at::where(positive, net.through(1, 3, h).gather(1, order), h), b);
  });
}

TEST(Cuts, FallRightAfterTransposeOrExpandAndRightBeforeAWrite) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor turned = net.layer(0, b.at("x")).t();
    const at::Tensor wide = at::mm(net.layers[1]->weight, turned).unsqueeze(0).expand({2, -1, -1}).transpose(1, 2);
    at::Tensor h = net.layer(2, wide).sum(0);
    h.add_(net.layers[3]->bias).relu_();
    // Only the recorded strides allow this view, not those that `turned` arrives with.
    return finish(net, 3, h + (turned * net.layers[3]->bias[0]).t().view({-1}).view_as(h), b);
  });
}

TEST(Writes, ThroughAViewReachEveryAliasOnAnyStage) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor h = net.layer(0, b.at("x"));
    const at::Tensor left = h.slice(1, 0, 4);
    const at::Tensor before = net.layer(1, h.clone());
    h.slice(1, 2, 6).add_(net.layer(2, before).slice(1, 0, 4));
    h.select(1, 0).mul_(3);
    return finish(net, 3, h + left.sum(1, true), b);
  });
}

TEST(Writes, IntoAKnownTensorMakeItAndItsViewsUnknown) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    at::Tensor steps = torch::empty({3, b.at("x").size(0), kWidth});
    const at::Tensor last = steps[2];
    at::Tensor h = b.at("x");
    for (int i = 0; i < 3; ++i) steps[i] = h = net.layer(i, h);
    EXPECT_TRUE(steps.requires_grad() && last.requires_grad());
    return finish(net, 3, steps.mean(0) + last, b);
  });
}

TEST(Writes, ToAKnownTensorAfterItsUseDoNotReachThatUse) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor offset = torch::ones({kWidth});
    at::Tensor h = net.layer(0, b.at("x")) + offset;
    offset.mul_(2);
    h = net.layer(1, h) + offset;
    offset.data_ptr<double>()[0] = 9;
    return finish(net, 2, h + offset, b);
  });
}

TEST(Writes, ToTheBatchLeaveOtherMicrobatchesAlone) {
  expect_trains_as_plain(
      [](Toy& net, const Batch& b) { return finish(net, 1, b.at("x").add_(net.layers[0]->bias), b); });
}

TEST(Writes, WithoutGradientsChangeValuesAndNotHistories) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor h = net.layer(0, b.at("x"));
    h.data().mul_(2);
    const at::Tensor next = net.layer(1, h.clone());
    h.detach().add_(next.detach());
    {
      const at::NoGradGuard no_grad;
      next.slice(1, 0, 2).clamp_(-0.1, 0.1);
    }
    at::Tensor cut_off = net.layer(2, h.clone()).detach();
    cut_off += next;
    return finish(net, 3, cut_off + h + h.data(), b);
  });
}

TEST(Writes, ToOutArgumentsMayResizeThem) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor h = net.layer(0, b.at("x"));
    at::Tensor grown = torch::empty({0});
    at::Tensor sized = torch::empty_like(h);
    at::sin_out(grown, h.detach());
    at::mul_out(sized, grown, net.layer(1, h).detach());
    return finish(net, 1, h * sized + grown, b);
  });
}

TEST(Writes, ToSeveralViewsOfOneTensorAtOnceAllLand) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor scale = net.layer(0, b.at("x")).detach().clone();
    at::_foreach_mul_({scale.slice(1, 0, 2), scale.slice(1, 3, 5)}, 3);
    return finish(net, 0, scale, b);
  });
}

TEST(Views, MayBeChangedInPlaceOrTakenByStrides) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor h = net.layer(0, b.at("x")).clone();
    h.unsqueeze_(0).transpose_(1, 2).squeeze_(0).t_();
    const at::Tensor shifted = h.slice(1, 1, 2).as_strided({h.size(0), 3}, {kWidth, 2});
    at::Tensor constant = net.layer(1, h);
    constant.detach_();
    EXPECT_FALSE(constant.requires_grad());
    return finish(net, 1, h * constant + shifted.sum(1, true), b);
  });
}

TEST(KnownValues, IncludeThoseMadeFromAnActivationsShapeAlone) {
  const Warnings warnings;
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor h = net.layer(0, b.at("x"));
    const at::Tensor ones = torch::ones_like(h) + h.new_zeros({1}) + torch::full_like(h, 0);
    const at::Tensor labels = b.at("y").type_as(net.layers[3]->weight);
    EXPECT_EQ(ones.sum().item<double>(), static_cast<double>(h.numel()));
    EXPECT_EQ(labels.max().item<double>(), b.at("y").max().item<double>());
    EXPECT_EQ(at::result_type(h, labels), at::kDouble);
    return finish(net, 1, h + ones, b);
  });
  EXPECT_EQ(warnings.count("reads an activation"), 0);
}

TEST(KnownValues, DecideShapesAfreshForEachMicrobatch) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor chosen = b.at("y").gt(1);
    const at::Tensor h = net.through(0, 2, b.at("x")).narrow(1, torch::tensor(0), kWidth).index({chosen});
    return at::cross_entropy_loss(net.through(2, 4, h), b.at("y").index({chosen}));
  });
}

TEST(KnownValues, MayBeSparse) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor mixing = at::eye(kWidth).roll(1, 0).to_sparse();
    return finish(net, 1, at::_sparse_mm(mixing, net.layer(0, b.at("x")).t()).t(), b);
  });
}

TEST(KnownValues, IncludeTheBatchSizesOfAPackedSequence) {
  const auto make = []() -> Subject {
    auto net = std::make_shared<Toy>();
    auto lstm = net->register_module("lstm", torch::nn::LSTM(kWidth, kWidth));
    return {net, [=](const Batch& b) {
              namespace rnn = torch::nn::utils::rnn;
              const at::Tensor sequence = net->through(0, 2, b.at("x")).unsqueeze(0).expand({kWidth, -1, -1});
              const auto packed = rnn::pack_padded_sequence(sequence, b.at("y") + 1, false, /*enforce_sorted=*/false);
              const auto [padded, lengths] =
                  rnn::pad_packed_sequence(std::get<0>(lstm->forward_with_packed_input(packed)));
              return finish(*net, 2, padded.sum(0) / lengths.unsqueeze(1), b);
            }};
  };
  for (const std::string& config : layouts("microbatches=2")) Twins(make, config).expect_same_step(toy_batch(8));
}

TEST(Modes, GradModeBelongsToEachOperator) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor h = net.layer(0, b.at("x"));
    at::Tensor teacher;
    {
      const at::NoGradGuard no_grad;
      teacher = net.layer(1, h);
      EXPECT_FALSE(teacher.requires_grad());
    }
    {
      const c10::InferenceMode inference;
      teacher = teacher.sin() + torch::ones({1});
    }
    EXPECT_TRUE(h.requires_grad() && !h.is_leaf());
    return finish(net, 2, h + teacher, b);
  });
}

TEST(Modes, AutocastBelongsToEachOperator) {
  const auto make = [] {
    Subject subject = toy([](Toy& net, const Batch& b) {
      at::Tensor h = net.layer(0, b.at("x").to(at::kFloat));
      at::autocast::set_autocast_enabled(at::kCPU, true);
      h = net.layer(2, net.layer(1, h));
      at::autocast::set_autocast_enabled(at::kCPU, false);
      at::autocast::clear_cache();
      EXPECT_EQ(h.scalar_type(), at::kBFloat16);
      return finish(net, 3, h.to(at::kFloat), b);
    })();
    subject.module->to(at::kFloat);
    return subject;
  };
  // With one microbatch, and no kernel that sums in fp32, even the rounding is the same.
  Twins twins(make, one_layer_each("microbatches=1,rewrites=false"));
  twins.model.train_step(toy_batch(8), twins.spread.loss);
  twins.plain.loss(toy_batch(8)).backward();
  EXPECT_EQ(difference(twins.model.gather_gradients(), gradients_of(*twins.plain.module), 1e-6), "");
}

TEST(Parameters, TravelToAUseThatThePlanDidNotForesee) {
  const auto loss = [](Toy& net, const Batch& b) {
    at::Tensor h = net.through(0, 4, b.at("x"));
    if (b.at("x").size(0) > 2) h = net.layer(1, net.layer(0, h)) + net.layers[0]->bias.data();
    return at::cross_entropy_loss(h, b.at("y"));
  };
  Twins twins(toy(loss), one_layer_each("microbatches=2"));
  twins.expect_same_step(toy_batch(2));
  twins.expect_same_update();
  twins.expect_same_step(toy_batch(8));
}

TEST(Parameters, GetTheirGradientsFromEveryFormOfProductAndLookup) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    at::Tensor h = at::embedding(net.layers[0]->weight, b.at("y"), /*padding_idx=*/2) +
                   at::embedding(net.layers[0]->weight, b.at("y"), -1, false, /*sparse=*/true);
    h = at::addmm(net.layers[1]->bias, h + b.at("x"), net.layers[1]->weight).tanh();
    h = at::matmul(h.unsqueeze(1), net.layers[2]->weight).squeeze(1) + at::mm(h, net.layers[2]->weight.transpose(0, 1));
    return finish(net, 3, h + at::linear(torch::ones({kWidth}), net.layers[3]->weight), b);
  });
}

at::Tensor cube(const at::Tensor& x) { return x * x * x; }
at::Tensor raw_signs(const at::Tensor& x) {
  at::Tensor signs = at::empty(x.sizes(), x.options());
  for (int64_t i = 0; i < x.numel(); ++i) signs.data_ptr<double>()[i] = x.data_ptr<double>()[i] > 0 ? 1 : -1;
  return signs;
}
TORCH_LIBRARY(recording_test, library) {
  library.def("cube", &cube);
  library.def("raw_signs", &raw_signs);
}

TEST(CustomOperators, AreRecordedLikeAnyOther) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const auto call = [](const char* name, const at::Tensor& x) {
      return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<at::Tensor(const at::Tensor&)>().call(x);
    };
    const at::Tensor h = call("recording_test::cube", net.layer(0, b.at("x")));
    return finish(net, 1, h * call("recording_test::raw_signs", net.layer(1, h)), b);
  });
}

TEST(Recording, KnownTensorsWithEqualContentsAreWrittenApart) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor h = net.through(0, 4, b.at("x"));
    at::Tensor low = at::zeros({h.size(0)});
    at::Tensor high = at::zeros({h.size(0)});
    at::aminmax_out(low, high, h.detach(), 1);
    return ((high - low) * h.sum(1)).mean();
  });
}

TEST(Recording, StockAttentionMayBeGivenEqualActivations) {
  // Plain LibTorch would use the query in place of the equal value, so its positions are not quite zero.
  const auto make = [start = 1e-13]() mutable -> Subject {
    auto root = std::make_shared<torch::nn::Module>();
    auto input = root->register_module("input", torch::nn::Linear(kWidth, kWidth));
    const at::Tensor positions = root->register_parameter("positions", at::full({kWidth}, std::exchange(start, 0)));
    auto attention = root->register_module("attention", torch::nn::MultiheadAttention(kWidth, 2));
    return {root, [=](const Batch& b) {
              const at::Tensor h = input->forward(at::stack({b.at("x"), b.at("x").sin()}));
              const at::Tensor query = h + positions;
              return std::get<0>(attention->forward(query, query, h)).square().mean();
            }};
  };
  Twins(make, pipeline("microbatches=2")).expect_same_step(toy_batch(8));
}

}  // namespace
}  // namespace pipewright::testing
