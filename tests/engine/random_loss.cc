#include "tests/engine/random_loss.h"

#include <absl/strings/str_cat.h>

namespace pipewright::testing {
namespace {

using T = const at::Tensor&;

struct Inject : torch::autograd::Function<Inject> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, T x, T /*auxiliary*/) { return x.clone(); }
  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* /*context*/,
                                          const std::vector<at::Tensor>& dy) {
    return {dy[0], at::full({}, 0.3)};
  }
};

// `t` is the operand, `m` the mask as numbers, and `p` a parameter.
struct Reduction {
  const char* text;
  at::Tensor (*run)(T t, T m, T p, const Batch& b);
};
#define REDUCTION(expression)                                                    \
  Reduction {                                                                    \
    #expression,                                                                 \
        []([[maybe_unused]] T t, [[maybe_unused]] T m, [[maybe_unused]] T p,     \
           [[maybe_unused]] const Batch& b) -> at::Tensor { return expression; } \
  }

constexpr Reduction kReductions[] = {
    // These mix rows.
    REDUCTION(t.mm(t.t()).log_softmax(1).mean()),
    REDUCTION(at::cross_entropy_loss(t.mm(b.at("x").t()), at::arange(t.size(0)))),
    REDUCTION((t - t.mean(0)).square().sum()),
    REDUCTION((t * t.flip(0)).mean()),
    REDUCTION(t.cumsum(0).cos().mean()),
    REDUCTION(t[0].sum()),
    REDUCTION(t.index({t.gt(t.mean())}).sum()),
    REDUCTION((t * (b.at("x") - b.at("x").mean(0)).abs().softmax(0)).sum()),
    // These are sums over rows, or functions of such sums.
    REDUCTION(at::cross_entropy_loss(t, b.at("y"))),
    REDUCTION(at::cross_entropy_loss(t, b.at("y"), {}, at::Reduction::Sum)),
    REDUCTION(at::cross_entropy_loss(t, b.at("y"), {}, at::Reduction::None).sum() / b.at("y").ge(0).sum()),
    REDUCTION(at::cross_entropy_loss(t, b.at("y")).nan_to_num()),
    REDUCTION(at::mse_loss(t, b.at("x"))),
    REDUCTION(t.mean()),
    REDUCTION(t.sum()),
    REDUCTION(t.sum(1).mean()),
    REDUCTION(t.mean(0).sum()),
    REDUCTION(t.t().reshape({-1}).sum() / 37),
    REDUCTION(t.sum() / t.size(0)),
    REDUCTION(t.sum() * (0.5 / t.numel())),
    REDUCTION(t.mean() * t.size(0)),
    REDUCTION((t / t.size(0)).sum()),
    REDUCTION((t * m).sum() / m.sum()),
    REDUCTION((t * m).sum() * (1 / m.sum().clamp_min(1))),
    REDUCTION((t * m).sum() / std::max(m.sum().item<double>(), 1.0)),
    REDUCTION((t * m).mean() / m.mean()),
    REDUCTION((t * (m / m.sum())).sum()),
    REDUCTION(((t * m).sum(0) / (m.sum(0) + 1)).mean()),
    REDUCTION(((t * m).sum(1) / (m.sum(1) + 1)).mean()),
    REDUCTION(t.index({b.at("mask")}).mean()),
    REDUCTION(t.index({b.at("y").ge(0)}).square().sum(-1).mean()),
    REDUCTION(t.masked_select(b.at("mask")).sum()),
    REDUCTION(at::cat({t, t.cos()}).mean()),
    REDUCTION(at::einsum("ij,ij->", {t, m})),
    REDUCTION(p.square().sum()),
    REDUCTION(at::cross_entropy_loss(b.at("x"), b.at("y")) * p.sum()),
    REDUCTION((t * p).mean().detach()),
    REDUCTION(Inject::apply(t, t.square().mean()).mean()),
    REDUCTION(Inject::apply(t, t.mean(0).square().sum()).sum()),
    REDUCTION((t + 2).norm()),
    REDUCTION((t + b.at("x")).std()),
    REDUCTION(t.exp().sum().log()),
    REDUCTION((t + b.at("x")).max()),
    REDUCTION((t.softmax(1).mean(0) * t.gt(0.01).to(at::kDouble).mean(0)).sum()),
    REDUCTION(t.t().mm(t).square().mean()),
    REDUCTION((t * m).sum() / (t.square().sum() + m.sum())),
};
#undef REDUCTION
constexpr int kMixingReductions = 8;

struct Join {
  const char* text;
  at::Tensor (*run)(T loss, T piece);
};
#define JOIN(expression)                                                  \
  Join {                                                                  \
    #expression, [](T loss, T piece) -> at::Tensor { return expression; } \
  }

constexpr Join kJoins[] = {
    // These are linear.
    JOIN(loss + piece),
    JOIN(0.25 * loss - piece / 0.7 + 1),
    JOIN(loss.clone().add_(piece, 0.1)),
    JOIN(at::stack({loss, piece}).mean()),
    // These are not.
    JOIN(loss* piece.tanh()),
    JOIN(loss / (1 + piece.square())),
    JOIN((1 + loss.square()).sqrt() + piece.sigmoid()),
};
#undef JOIN
constexpr int kLinearJoins = 4;

}  // namespace

std::vector<LossPiece> random_loss(std::mt19937_64& random) {
  const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
  const bool is_linear = below(3) != 0;
  std::vector<LossPiece> pieces;
  for (int count = 1 + below(4); count > 0; --count) {
    const int reduction = below(12) == 0 ? below(kMixingReductions)
                                         : kMixingReductions + below(std::size(kReductions) - kMixingReductions);
    pieces.push_back({pieces.empty() ? 0 : below(24), reduction, below(is_linear ? kLinearJoins : std::size(kJoins))});
  }
  return pieces;
}

at::Tensor compute_loss(std::span<const LossPiece> pieces, std::span<const at::Tensor> tensors, T parameter,
                        const Batch& batch) {
  at::Tensor loss;
  for (const auto& [operand, reduction, join] : pieces) {
    const at::Tensor t = (tensors[tensors.size() - 1 - operand % tensors.size()] + parameter).sin();
    const at::Tensor piece = kReductions[reduction].run(t, batch.at("mask").to(at::kDouble), parameter, batch);
    loss = loss.defined() ? kJoins[join].run(loss, piece) : piece;
  }
  return loss;
}

bool mixes_rows(const LossPiece& piece) { return piece.reduction < kMixingReductions; }

std::string describe(const LossPiece& piece) {
  return absl::StrCat(kJoins[piece.join].text, ", of ", kReductions[piece.reduction].text, " on -", piece.operand);
}

}  // namespace pipewright::testing
