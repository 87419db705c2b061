#include "tests/engine/random_model.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <random>

#include "tracer/interception.h"

namespace pipewright::testing {
namespace {

constexpr int64_t kWidth = 4;
constexpr int kLayers = 8;

struct Operands {
  const at::Tensor& a;
  const at::Tensor& b;
  torch::nn::LinearImpl& layer;
  const Batch& batch;
};
using O = const Operands&;

struct Scale : torch::autograd::Function<Scale> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x, const at::Tensor& y) {
    context->save_for_backward({y.clone()});
    return x * y;
  }
  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& dy) {
    return {dy[0] * context->get_saved_variables()[0].cos(), -dy[0]};
  }
};

at::Tensor route(O o) {
  const at::Tensor chosen = o.b.select(1, 0).gt(0.01).nonzero().squeeze(1);
  return o.a.index_add(0, chosen, o.layer.forward(o.a.index_select(0, chosen)));
}

at::Tensor fill_known(O o) {
  const at::Tensor known = torch::ones({2, o.a.size(0), kWidth});
  const at::Tensor alias = known[1];
  known[1].slice(1, 1, 3).copy_(o.a.slice(1, 0, 2));
  return alias;
}

at::Tensor without_gradients(O o) {
  const at::NoGradGuard no_grad;
  return o.layer.forward(o.a);
}

struct Region {
  Region() { enter_region(); }
  Region(const Region&) = delete;
  ~Region() { leave_region(); }
};

// A clone keeps what autograd saves apart from what a later statement writes to.
struct Kind {
  const char* name;
  at::Tensor (*run)(O);
};
constexpr Kind kKinds[] = {
    {"linear", [](O o) { return o.layer.forward(o.a.clone()); }},
    {"transposed product", [](O o) { return at::matmul(o.a.clone(), o.layer.weight.t()); }},
    {"product", [](O o) { return at::mm(o.layer.weight, o.a.clone().t()).t(); }},
    {"lookup", [](O o) { return o.a + at::embedding(o.layer.weight, o.batch.at("ids")); }},
    {"lookup by activation",
     [](O o) { return at::embedding(o.layer.weight, (o.a + at::arange(kWidth) * 0.01).argmax(1)); }},
    {"bias", [](O o) { return o.a + o.layer.bias; }},
    {"row of a weight", [](O o) { return o.a.clone() * o.layer.weight[1]; }},
    {"no_grad linear", without_gradients},
    {"branch on the batch",
     [](O o) { return o.batch.at("flag").all().item<bool>() ? o.layer.forward(o.a.clone()) : o.b; }},
    {"branch on a weight", [](O o) { return o.layer.weight.sum().item<double>() > 0 ? o.a + o.layer.bias : o.b; }},
    {"route rows", route},
    {"tanh", [](O o) { return o.a.tanh().clone(); }},
    {"add", [](O o) { return o.a + o.b; }},
    {"multiply", [](O o) { return o.a.clone() * o.b.clone().sin(); }},
    {"where", [](O o) { return at::where(o.a.gt(0.01), o.a, o.b); }},
    {"integers", [](O o) { return o.a + o.b.gt(0.01).cumsum(1); }},
    {"known mask", [](O o) { return o.a.masked_fill(o.batch.at("x").gt(1), 0); }},
    {"chunk and cat", [](O o) { return at::cat({o.a.chunk(2, 1)[1], o.b.chunk(2, 1)[0]}, 1); }},
    {"layer norm", [](O o) { return at::layer_norm(o.a.clone(), {kWidth}, {}, {}, 0.1); }},
    {"custom backward", [](O o) { return Scale::apply(o.a, o.b); }},
    {"alias", [](O o) { return o.a.unsqueeze(0).transpose(1, 2).squeeze(0).t(); }},
    {"reshape", [](O o) { return o.a.t().clone(at::MemoryFormat::Contiguous).view({-1}).view({kWidth, -1}).t(); }},
    {"expand", [](O o) { return o.a.slice(1, 1, 2).expand({-1, kWidth}); }},
    {"detach", [](O o) { return o.a.detach(); }},
    {"fill a known tensor", fill_known},
    {"add in place", [](O o) { return o.a.add_(o.b.clone()); }},
    {"add a bias in place", [](O o) { return o.a.add_(o.layer.bias); }},
    {"scale a column in place", [](O o) { return o.a.select(1, 2).mul_(0.5), o.b; }},
    {"copy columns", [](O o) { return o.a.slice(1, 0, 2).copy_(o.b.slice(1, 2, 4).clone()), o.b; }},
    {"write through data()", [](O o) { return o.a.data().add_(0.25), o.b; }},
    {"write under a mask",
     [](O o) { return at::Tensor(o.a).index_put_({o.a.lt(-0.01)}, o.a.index({o.a.lt(-0.01)}) * 0.5); }},
    {"mix rows", [](O o) { return o.a - o.b.mean(0); }},
};
// The first few use a parameter, and so make a place to cut.
constexpr int kKindsWithParameter = 11;
constexpr int kMixing = std::size(kKinds) - 1;

}  // namespace

std::string name_of(const Statement& statement) { return kKinds[statement.kind].name; }

RandomCase RandomCase::from_seed(uint64_t seed, int ranks) {
  std::mt19937_64 random(seed);
  const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
  RandomCase result{.seed = seed};
  for (int count = 6 + below(18); count > 0; --count) {
    result.statements.push_back(
        {below(below(3) == 0 ? kKindsWithParameter : kMixing), below(3), below(12), below(kLayers)});
  }
  if (below(12) == 0) result.statements[below(result.statements.size())].kind = kMixing;
  result.loss = random_loss(random);
  result.calls = below(4) == 0 ? 2 + below(2) : 1;
  if (below(2) != 0) {
    result.frozen = below(1 << (2 * kLayers));
    result.frozen &= below(1 << (2 * kLayers));
  }
  result.rows = {1 + below(9), 1 + below(9)};
  result.partitions = std::max(1, ranks >> (below(5) / 2));
  result.microbatches = 1 + below(5);
  const std::vector<std::string> all = schedules(2 + below(2));
  result.settings = {all[below(all.size())]};
  for (const char* setting : {"placement_strategy=spread", "optimize=memory", "rewrites=false", "bucket_cap_mb=0.0001",
                              "active_microbatches=2", "static_mode=true"}) {
    if (below(4) == 0) result.settings.emplace_back(setting);
  }

  for (int* degree : {&result.tensor_ranks, &result.shards}) {
    while (below(5) < 2 && 2 * result.tensor_ranks * result.shards <= ranks) *degree *= 2;
  }
  result.partitions = std::min(result.partitions, ranks / result.tensor_ranks / result.shards);
  if (below(3) == 0) result.regions = below(64);
  for (const char* setting : {"shard_optimizer_state=true", "offload_activations=true", "offload_optimizer=true"}) {
    if (below(4) == 0) result.settings.emplace_back(setting);
  }
  return result;
}

Subject RandomCase::make_subject() const {
  torch::nn::ModuleList layers;
  for (int i = 0; i < kLayers; ++i) layers->push_back(torch::nn::Linear(kWidth, kWidth));
  for (int bit = 0; at::Tensor& parameter : layers->parameters())
    parameter.set_requires_grad((frozen >> bit++ & 1) == 0);

  return {layers.ptr(), [layers, statements = statements, loss = loss, regions = regions](const Batch& batch) mutable {
            std::vector<at::Tensor> tensors{batch.at("x").clone()};
            std::optional<Region> region;
            for (size_t i = 0; const auto& [kind, first, second, layer] : statements) {
              if (i % 4 == 0) region.reset();
              if (i % 4 == 0 && (regions >> i / 4 & 1) != 0) region.emplace();
              ++i;
              const auto back = [&](int steps) { return tensors[tensors.size() - 1 - steps % tensors.size()]; };
              tensors.push_back(
                  kKinds[kind].run({back(first), back(second), layers->at<torch::nn::LinearImpl>(layer), batch}));
            }
            const at::Tensor& bias = layers->at<torch::nn::LinearImpl>(0).bias;
            tensors.push_back(tensors.back() + bias);
            return compute_loss(loss, tensors, bias, batch);
          }};
}

Batch RandomCase::make_batch(int step) const {
  const at::Generator generator = at::detail::createCPUGenerator(2 * seed + step);
  const auto classes = [&] { return at::randint(kWidth, {rows[step]}, generator, at::kLong); };
  Batch batch{{"x", at::randn({rows[step], kWidth}, generator)}, {"ids", classes()}, {"y", classes()}};
  batch["y"].slice(0, 1).masked_fill_(classes().slice(0, 1).eq(0), -100);
  batch["mask"] = at::arange(kWidth).lt(classes().unsqueeze(1));
  batch["mask"][0][0] = true;
  batch["flag"] = at::full({rows[step]}, (seed + step) % 2, at::kBool);
  return batch;
}

std::string RandomCase::config() const {
  return absl::StrCat("ddp=true,timeout_seconds=60,partitions=", partitions, ",microbatches=", microbatches,
                      tensor_ranks > 1 ? absl::StrCat(",tensor_parallel_degree=", tensor_ranks) : "",
                      shards > 1 ? absl::StrCat(",sharded_data_parallel_degree=", shards) : "",
                      settings.empty() ? "" : ",", absl::StrJoin(settings, ","));
}

std::string RandomCase::to_string() const {
  std::string text = absl::StrCat("seed ", seed, ": ", config(), "; rows ", absl::StrJoin(rows, ", "), "; frozen ",
                                  frozen, "; calls ", calls, "; regions ", regions, "\n");
  for (const Statement& statement : statements) {
    absl::StrAppend(&text, "  ", name_of(statement), "(-", statement.first, ", -", statement.second, ", layer ",
                    statement.layer, ")\n");
  }
  for (const LossPiece& piece : loss) absl::StrAppend(&text, "  ", describe(piece), "\n");
  return text;
}

bool RandomCase::may_differ(int ranks) const {
  const bool has_parts = partitions * tensor_ranks < ranks || calls > 1;
  return std::ranges::count(statements, kMixing, &Statement::kind) > 0 ||
         (has_parts && std::ranges::any_of(loss, mixes_rows));
}

std::vector<RandomCase> RandomCase::simpler() const {
  std::vector<RandomCase> cases;
  const auto add = [&](bool possible, auto change) {
    if (possible) change(cases.emplace_back(*this));
  };
  add(partitions > 1, [](RandomCase& c) { c.partitions /= 2; });
  add(tensor_ranks > 1, [](RandomCase& c) { c.tensor_ranks /= 2; });
  add(shards > 1, [](RandomCase& c) { c.shards /= 2; });
  add(regions != 0, [](RandomCase& c) { c.regions = 0; });
  add(rows.size() > 1, [](RandomCase& c) { c.rows.pop_back(); });
  for (int i = 0; i < std::ssize(statements); ++i)
    add(true, [&](RandomCase& c) { c.statements.erase(c.statements.begin() + i); });
  for (int i = 0; i < std::ssize(loss); ++i)
    add(loss.size() > 1, [&](RandomCase& c) { c.loss.erase(c.loss.begin() + i); });
  add(calls > 1, [](RandomCase& c) { --c.calls; });
  for (int i = 0; i < std::ssize(settings); ++i)
    add(true, [&](RandomCase& c) { c.settings.erase(c.settings.begin() + i); });
  for (size_t i = 0; i < rows.size(); ++i) add(rows[i] > 1, [&](RandomCase& c) { --c.rows[i]; });
  add(microbatches > 1, [](RandomCase& c) { --c.microbatches; });
  add(frozen != 0, [](RandomCase& c) { c.frozen = 0; });
  return cases;
}

}  // namespace pipewright::testing
