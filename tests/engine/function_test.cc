// torch::autograd::Function, which the dispatcher does not see.
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::Function;
using torch::autograd::variable_list;

// No backward here is the true derivative, so one that was lost would show.
struct Reverse : Function<Reverse> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, double factor) {
    context->saved_data["factor"] = factor;
    return x;
  }
  static variable_list backward(AutogradContext* context, const variable_list& dy) {
    return {-context->saved_data["factor"].toDouble() * dy[0], {}};
  }
};

struct Gate : Function<Gate> {
  static variable_list forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& unused) {
    const at::Tensor y = (x * weight + unused).sigmoid();
    const at::Tensor mask = x.gt(0);
    context->save_for_backward({x, weight, y});
    context->mark_non_differentiable({mask});
    return {y, mask, x.round()};
  }
  static variable_list backward(AutogradContext* context, const variable_list& dy) {
    const variable_list saved = context->get_saved_variables();
    at::Tensor dx = dy[0] * saved[2] * saved[1] + dy[2];
    dx.select(1, 0).zero_();
    return {dx, (dy[0] * saved[0]).sum(0), {}};
  }
};

struct DoubleInPlace : Function<DoubleInPlace> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x) {
    context->mark_dirty({x.mul_(2)});
    return x;
  }
  static variable_list backward(AutogradContext* /*context*/, const variable_list& dy) { return {dy[0] * 5}; }
};

struct Total : Function<Total> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x) {
    context->saved_data["sizes"] = x.sizes();
    return x.mean();
  }
  static variable_list backward(AutogradContext* context, const variable_list& dy) {
    const std::vector<int64_t> sizes = context->saved_data["sizes"].toIntVector();
    return {(dy[0] * 7 / sizes[0]).expand(sizes)};
  }
};

TEST(Function, HasItsOwnBackwardAlsoWhenChained) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor h = Reverse::apply(Reverse::apply(net.through(0, 2, b.at("x")), 2.0), 3.0);
    return at::cross_entropy_loss(net.through(2, 4, Reverse::apply(h, 0.5) + h), b.at("y"));
  });
}

TEST(Function, MayTakeParametersSaveTensorsAndReturnSeveral) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const variable_list gate = Gate::apply(net.layer(0, b.at("x")), net.layers[1]->bias, net.layers[2]->bias);
    return at::cross_entropy_loss(net.layer(3, gate[0] * gate[1]) + gate[2], b.at("y"));
  });
}

TEST(Function, MayWorkInPlace) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor h = net.layer(0, b.at("x"));
    DoubleInPlace::apply(DoubleInPlace::apply(h));
    return at::cross_entropy_loss(net.through(1, 4, h), b.at("y"));
  });
}

TEST(Function, KeepsItsInputAsItWasBeforeALaterWrite) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor h = net.layer(0, b.at("x"));
    const at::Tensor total = Total::apply(h);
    h.mul_(3);
    return at::cross_entropy_loss(net.through(1, 4, h), b.at("y")) + total;
  });
}

TEST(Function, MayBeTheLoss) {
  expect_trains_as_plain([](Toy& net, const Batch& b) { return Total::apply(net.through(0, 4, b.at("x"))); });
}

TEST(Function, SeesThatAKnownTensorHasBecomeTrainable) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor sum = torch::zeros_like(b.at("x")).add_(net.through(0, 2, b.at("x")));
    return at::cross_entropy_loss(net.through(2, 4, Reverse::apply(sum, 2.0)), b.at("y"));
  });
}

}  // namespace
}  // namespace pipewright::testing
