#include "tests/rows/random_rows.h"

#include <absl/strings/str_cat.h>

#include <random>

#include "kernels/cpu/rows.h"
#include "kernels/gpu/cuda_source.h"

namespace pipewright::testing {
namespace {

using T = const at::Tensor&;

// A step's operands are earlier results, of one shape. The others are parameters.
struct Operands {
  at::Tensor a, b;
  at::Tensor weight;     // It has the last axis alone.
  at::Tensor positions;  // It lacks the first axis.
  at::Tensor per_row;    // Its last axis has size 1.
  at::Tensor number;
  std::function<at::Tensor(T)> drop;
  at::ScalarType narrow, wide;

  int64_t width() const { return a.size(-1); }
  at::Tensor columns() const { return at::arange(width(), at::kLong); }
};
using X = const Operands&;

at::Tensor above_zero(T x) { return x.square() + 0.5; }
at::Tensor rotated(T x) { return at::cat({-x.slice(-1, x.size(-1) / 2), x.slice(-1, 0, x.size(-1) / 2)}, -1); }

constexpr at::Tensor (*kSteps[])(X) = {
    [](X x) { return x.a + x.b; },
    [](X x) { return x.a.sub(x.b, 0.5); },
    [](X x) { return 1 - x.a; },
    [](X x) { return at::rsub(x.a, x.b, 2); },
    [](X x) { return x.a * x.b; },
    [](X x) { return x.a * (1 + x.weight); },
    [](X x) { return x.a + x.positions; },
    [](X x) { return x.a * x.per_row.sigmoid() + x.number; },
    [](X x) { return x.a / above_zero(x.b); },
    [](X x) { return at::addcmul(x.a, x.b, x.weight, 0.5); },
    [](X x) { return x.a.clone().mul_(x.b).add_(x.weight); },
    [](X x) { return x.a.neg().abs(); },
    [](X x) { return above_zero(x.a).reciprocal() + above_zero(x.b).pow(-2); },
    [](X x) { return above_zero(x.a).sqrt() - above_zero(x.b).pow(-0.5); },
    [](X x) { return x.a.tanh().pow(3); },
    [](X x) { return x.a.tanh().exp() - above_zero(x.b).log(); },
    [](X x) { return x.a.sin() * x.b.cos(); },
    [](X x) { return x.a.erf(); },
    [](X x) { return at::gelu(x.a); },
    [](X x) { return at::gelu(x.a, "tanh"); },
    [](X x) { return at::silu(x.a) * x.b; },
    [](X x) { return (x.a * 2).relu_(); },
    [](X x) { return at::leaky_relu(x.a.relu() - x.b.relu(), 0.3); },
    [](X x) { return x.a.clamp(-0.5, 0.75) + x.b.clamp_min(0.25) + x.b.clamp_max(-0.25); },
    [](X x) { return at::hardtanh(x.a.relu(), 0, 1) + at::relu6(x.b * 5); },
    [](X x) { return at::where(x.a > x.b, x.a, x.b * 0.5); },
    [](X x) { return at::where(x.a.le(0.25), x.b, 0.5) + x.a * x.b.ge(0.125) * x.a.lt(1); },
    [](X x) { return x.a.masked_fill(x.columns().remainder(3).eq(1), -2) * x.columns().remainder(2); },
    [](X x) { return x.drop(x.a) + x.b; },
    [](X x) { return rotated(x.drop(x.a)); },
    [](X x) { return x.a.to(x.narrow); },
    [](X x) { return x.a.to(x.wide).square().type_as(x.b); },
    [](X x) { return x.a - x.b.mean(-1, true); },
    [](X x) { return x.a * x.b.sum(x.b.dim() - 1, true).tanh(); },
    [](X x) { return x.a * (x.a.pow(2).mean(-1, true) + 0.1).rsqrt() * x.weight; },
    [](X x) { return x.a / (x.b.var(-1, false, true) + 0.1).sqrt(); },
    [](X x) { return x.width() > 2 ? x.a / (x.a.std(-1, true, true) + 0.5) : x.a; },
    [](X x) { return x.a / (x.a.relu().norm(2, {-1}, true) + 0.5); },
    [](X x) { return at::layer_norm(x.a, {x.width()}, x.weight.to(x.a.dtype()), x.weight.to(x.a.dtype()).cos(), 0.1); },
    [](X x) { return at::layer_norm(x.a, {x.width()}, {}, {}, 0.1); },
    [](X x) { return at::rms_norm(x.a, {x.width()}, x.weight.to(x.a.dtype()), 0.1); },
    [](X x) { return x.a.softmax(-1) * x.width(); },
    [](X x) { return rotated(x.a).log_softmax(-1, x.wide); },
    [](X x) { return x.a * x.positions.cos() + rotated(x.a) * x.positions.sin(); },
    [](X x) { return at::cat({x.a, x.b}, -1).tanh().narrow(-1, x.width() / 3, x.width()); },
    [](X x) {
      const TensorList halves = at::cat({x.a.sin(), x.b}, -1).chunk(2, -1);
      return halves[0] * halves[1].sigmoid();
    },
    [](X x) { return x.a * x.b.split_with_sizes({1, x.width() - 1}, -1)[0]; },
    [](X x) { return at::cat({at::empty({0}, x.wide), x.a.tanh()}, 0).to(x.a.dtype()); },
    // These are the near misses.
    [](X x) { return x.a - x.b.mean(0, true); },
    [](X x) { return x.a - x.b.mean(-1).unsqueeze(-1); },
    [](X x) { return x.a + x.b.unsqueeze(0).mean(at::IntArrayRef{0, -1}, true)[0]; },
    [](X x) { return x.a.softmax(0); },
    [](X x) { return at::layer_norm(x.a, x.a.sizes(), {}, {}, 0.1); },
    [](X x) { return at::cat({x.a.slice(-1, 1, {}, 2), x.a.slice(-1, 0, {}, 2)}, -1) * 2; },
    [](X x) { return at::cat({x.a.slice(0, 1), x.b.slice(0, 0, 1)}, 0) * 2; },
    [](X x) { return x.a.transpose(0, -1).contiguous().transpose(0, -1) * x.b; },
    [](X x) { return x.a * x.b.detach(); },
    [](X x) { return x.a * x.positions.gt(0); },
    [](X x) { return above_zero(x.a).pow(0.3) + at::pow(1.5, x.b.tanh()); },
    [](X x) { return x.a.clamp_min(x.b * 0.5 - 0.3) * 2; },
    [](X x) { return x.a / (x.b.norm(1, {-1}, true) + 1); },
    [](X x) { return (x.a.to(at::kDouble) * 2).to(x.a.dtype()); },
    [](X x) {
      const at::Tensor y = x.a * 2;
      y.slice(-1, 0, 1).mul_(3);
      return y + x.b;
    },
    [](X x) {
      at::Tensor y = x.a * 2;
      {
        const at::NoGradGuard no_grad;
        y.tanh_();
      }
      return y * x.b;
    },
};

at::Tensor mask_like(T x, int draw) {
  at::Tensor mask = at::ones(x.sizes(), at::kFloat);
  for (int64_t row = 0, width = x.size(-1); row < x.numel() / width; ++row)
    kernels::cpu::drop({0.25, RandomKey().child(draw).value}, row, 0, mask.data_ptr<float>() + row * width, width);
  return mask;
}

double distance(T a, T b) { return (a.to(at::kDouble) - b).norm().item<double>(); }
double size_of(T a) { return a.norm().item<double>() + 0.01; }

}  // namespace

RandomRows::RandomRows(uint64_t seed) : seed_(seed), has_16_bits_(seed % 3 == 0) {
  std::mt19937 random(seed);
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  constexpr int64_t kWidths[] = {1, 2, 5, 8, 16, 24, 33, 64, 100, 264, 1100, 4200};
  std::vector<int64_t> sizes(random() % 5);
  const int64_t width = kWidths[random() % std::size(kWidths)];
  for (int64_t& size : sizes) size = 1 + random() % (width > 100 ? 2 : sizes.size() > 2 ? 3 : 19);
  sizes.push_back(width);
  const at::IntArrayRef all = sizes;
  std::vector<int64_t> one_column = sizes;
  one_column.back() = 1;
  for (const at::IntArrayRef shape : {all, all, all.slice(all.size() - 1), all.slice(all.size() > 1 ? 1 : 0),
                                      at::IntArrayRef(one_column), at::IntArrayRef()})
    values_.push_back(at::randn(shape, generator));
  // This is how attention's heads lie in memory.
  if (sizes.size() > 2 && random() % 2 == 0) values_[0] = values_[0].transpose(0, 1).contiguous().transpose(0, 1);

  TensorList doubles;
  for (T value : values_) doubles.push_back(value.to(at::kDouble));
  plain_ = run_plain([&](const TensorList& p) { return loss(p, Mode::kPlain); }, values_);
  exact_ = run_plain([&](const TensorList& p) { return loss(p, Mode::kDouble); }, doubles);
  fused_.emplace([&](const TensorList& p) { return loss(p, Mode::kRecorded); }, values_, /*on_gpu=*/seed % 2 == 0);
}

at::Tensor RandomRows::loss(const TensorList& parameters, Mode mode) const {
  std::mt19937 random(~seed_);
  int draws = 0;
  const at::ScalarType wide = parameters[0].scalar_type();
  const at::ScalarType narrow = mode == Mode::kDouble || !has_16_bits_ ? wide : seed_ % 2 ? at::kBFloat16 : at::kHalf;
  // Only a row program draws these masks, so its input is given the layout that one needs.
  const auto drop = [&](T x) {
    const at::Tensor rows = x.clone(at::MemoryFormat::Contiguous);
    return mode == Mode::kRecorded ? at::dropout(rows, 0.25, true) : (rows * mask_like(x, draws++)).to(x.dtype());
  };
  TensorList results{parameters[0].to(narrow), parameters[1]};
  for (int steps = 1 + random() % 7; steps > 0; --steps) {
    const at::Tensor a = random() % 4 == 0 ? results[random() % results.size()] : results.back();
    const at::Tensor b = results[random() % results.size()];
    results.push_back(kSteps[random() % std::size(kSteps)](
        {a, b, parameters[2], parameters[3], parameters[4], parameters[5], drop, narrow, wide}));
  }
  // In some cases the loss reads only part of the rows, so that the others are dead.
  const auto weighed = [&](T all) {
    const at::Tensor x = seed_ % 5 < 2 && all.dim() > 1 ? all.slice(-2, all.size(-2) / 2, {}, 1 + seed_ % 5) : all;
    std::normal_distribution<float> normal;
    std::vector<float> numbers(x.numel());
    for (float& number : numbers) number = normal(random);
    return x.to(wide).reshape({-1}).dot(at::tensor(numbers, wide));
  };
  at::Tensor total = weighed(results.back());
  for (size_t i = 2; i + 1 < results.size(); ++i) {
    if (random() % 3 == 0) total = total + weighed(results[i]);
  }
  return total;
}

bool RandomRows::is_well_conditioned() const {
  for (size_t i = 0; i < exact_.size(); ++i) {
    if (exact_[i].defined() && !(distance(plain_[i], exact_[i]) < (has_16_bits_ ? 0.05 : 1e-3) * size_of(exact_[i])))
      return false;
  }
  return true;
}

// The fused result must be about as near to the exact one as LibTorch's own is.
std::string RandomRows::mismatch() {
  const TensorList found = fused_->run();
  double scale = 0;
  for (T exact : exact_) scale = std::max(scale, exact.defined() ? size_of(exact) : 0);
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i].defined() != exact_[i].defined())
      return absl::StrCat("seed ", seed_, ": only one side has result ", i, "\n", fused_->text());
    if (!found[i].defined()) continue;
    const double error = distance(found[i], exact_[i]);
    if (!(error <= 4 * distance(plain_[i], exact_[i]) + (has_16_bits_ ? 8e-3 : 5e-6) * scale)) {
      return absl::StrCat("seed ", seed_, ": result ", i, " of size ", size_of(exact_[i]), " is off by ", error,
                          ", and LibTorch's by ", distance(plain_[i], exact_[i]), "\n", fused_->text());
    }
  }
  return "";
}

void RandomRows::add_kernels(std::set<std::string>& texts) {
  const ProgramLauncher collector([&](const kernels::rows::Launch& launch) {
    texts.insert(kernels::gpu::CudaSource(launch.program).text());
    return kernels::gpu::launch_program_on_cpu(launch, at::kCPU);
  });
  fused_->run();
}

int count_of_cases(int usual) {
  const char* asked = std::getenv("PIPEWRIGHT_CASES");
  return asked != nullptr ? std::stoi(asked) : usual;
}

}  // namespace pipewright::testing
