#include "engine/saving/optimizer_options.h"

#include <absl/strings/str_cat.h>
#include <torch/optim.h>

#include "engine/parameters/foreign_optimizer.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

namespace optim = torch::optim;

// Calls `visit` with the name and the place of each number or flag.
template <class Options, class Visit>
void for_fields(Options& options, Visit visit) {
  visit("lr", options.lr());
  visit("weight_decay", options.weight_decay());
  if constexpr (requires { options.eps(); }) visit("eps", options.eps());
  if constexpr (requires { options.momentum(); }) visit("momentum", options.momentum());
  if constexpr (requires { options.betas(); }) {
    visit("beta1", std::get<0>(options.betas()));
    visit("beta2", std::get<1>(options.betas()));
    visit("amsgrad", options.amsgrad());
  }
  if constexpr (requires { options.nesterov(); }) {
    visit("dampening", options.dampening());
    visit("nesterov", options.nesterov());
  }
  if constexpr (requires { options.alpha(); }) {
    visit("alpha", options.alpha());
    visit("centered", options.centered());
  }
  if constexpr (requires { options.lr_decay(); }) {
    visit("lr_decay", options.lr_decay());
    visit("initial_accumulator_value", options.initial_accumulator_value());
  }
}

// Visits the fields of the options, and returns the optimizer's kind.
template <class Visit>
std::string for_options(optim::OptimizerOptions& any, Visit visit) {
  const auto is = [&]<class Options>(Options* options) {
    if (options != nullptr) for_fields(*options, visit);
    return options != nullptr;
  };
  if (is(dynamic_cast<optim::AdamOptions*>(&any))) return "adam";
  if (is(dynamic_cast<optim::AdamWOptions*>(&any))) return "adamw";
  if (is(dynamic_cast<optim::SGDOptions*>(&any))) return "sgd";
  if (is(dynamic_cast<optim::RMSpropOptions*>(&any))) return "rmsprop";
  if (is(dynamic_cast<optim::AdagradOptions*>(&any))) return "adagrad";
  try {
    double rate = any.get_lr();
    visit("lr", rate);
    any.set_lr(rate);
  } catch (const c10::Error&) {
    return "custom, without a learning rate";
  }
  return "custom";
}

}  // namespace

proto::Checkpoint::Optimizer describe_optimizer(const optim::Optimizer& optimizer) {
  proto::Checkpoint::Optimizer saved;
  const auto* foreign = ForeignOptimizer::of(optimizer);
  if (foreign != nullptr) saved.set_kind(foreign->kind());
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    auto& numbers = *saved.add_groups()->mutable_options();
    if (foreign != nullptr) continue;
    saved.set_kind(for_options(*group.options().clone(), [&](const char* name, auto value) { numbers[name] = value; }));
  }
  return saved;
}

void check_same_optimizer(const optim::Optimizer& optimizer, const proto::Checkpoint::Optimizer& saved) {
  const auto describe = [](const proto::Checkpoint::Optimizer& one) {
    return absl::StrCat(one.kind(), " with ", one.groups_size(), one.groups_size() == 1 ? " group" : " groups");
  };
  if (const std::string ours = describe(describe_optimizer(optimizer)); ours != describe(saved)) {
    throw Error(absl::StrCat("the checkpoint's optimizer is ", describe(saved), ", but resume was given ", ours,
                             ". Make the same optimizers, in the same order, or pass none to take the weights alone."));
  }
}

void restore_options(optim::Optimizer& optimizer, const proto::Checkpoint::Optimizer& saved) {
  for (int index = 0; optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    const auto& numbers = saved.groups(index++).options();
    for_options(group.options(), [&]<class Field>(const char* name, Field& field) {
      if (numbers.contains(name)) field = static_cast<Field>(numbers.at(name));
    });
  }
}

}  // namespace pipewright
