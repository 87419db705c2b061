#include "kernels/cross_entropy.h"

#include "kernels/cpu/rows.h"
#include "kernels/gpu/fusions.h"
#include "kernels/loops.h"
#include "kernels/matmul.h"

namespace pipewright::kernels {
namespace {

// Writes the losses, and turns the logits into their gradient times `gain`.
void losses_in_place(const at::Tensor& logits, const at::Tensor& labels, int64_t ignored_label,
                     const at::Tensor& losses, float gain) {
  if (logits.is_meta()) return;
  if (!logits.is_cpu()) return gpu::cross_entropy(logits, labels, ignored_label, losses, gain);
  const int64_t classes = logits.size(1);
  if (logits.scalar_type() != at::kFloat) {
    constexpr int64_t kRowsAtOnce = 16;
    for (int64_t row = 0; row < logits.size(0); row += kRowsAtOnce) {
      const auto some = [&](const at::Tensor& rows) { return rows.slice(0, row, row + kRowsAtOnce); };
      const at::Tensor wide = some(logits).to(at::kFloat);
      losses_in_place(wide, some(labels), ignored_label, some(losses), gain);
      some(logits).copy_(wide);
    }
    return;
  }
  for_rows(logits.size(0), classes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t label = labels.data_ptr<int64_t>()[row];
      float& loss = *floats(losses, row);
      if (label == ignored_label) {
        loss = 0;
        std::fill_n(floats(logits, row * classes), classes, 0);
        continue;
      }
      TORCH_CHECK_INDEX(label >= 0 && label < classes, "Target ", label, " is out of bounds for ", classes,
                        " classes.");
      loss = cpu::cross_entropy(floats(logits, row * classes), label, classes);
    }
  });
  if (gain != 1) logits.mul_(gain);
}

}  // namespace

LinearCrossEntropy::LinearCrossEntropy(at::Tensor x, at::Tensor w, at::Tensor bias, const at::Tensor& labels,
                                       int64_t ignored_label, const RowFunction* adjustment, int64_t most_bytes,
                                       std::optional<Classes> classes)
    : x_(std::move(x)),
      w_(std::move(w)),
      bias_(std::move(bias)),
      labels_(packed(labels)),
      ignored_label_(ignored_label),
      adjustment_(adjustment),
      classes_(std::move(classes)),
      chunk_rows_(
          at::divup(x_.size(0),
                    at::divup(x_.size(0) * (classes_ ? classes_->most : w_.size(1)) * x_.element_size(), most_bytes))),
      losses_(at::empty({x_.size(0)}, x_.options().dtype(at::kFloat))) {}

void LinearCrossEntropy::take_losses(int64_t first, const at::Tensor& logits) {
  if (classes_) return take_shared_losses(first, logits, *classes_);
  losses_in_place(logits, labels_.narrow(0, first, logits.size(0)), ignored_label_,
                  losses_.narrow(0, first, logits.size(0)), gain_);
}

// The rank takes the loss over its own classes, with the nearest of them for a label that is elsewhere. Its softmax is
// then scaled by its share of the whole sum, and the one column is put right.
void LinearCrossEntropy::take_shared_losses(int64_t first, const at::Tensor& logits, const Classes& classes) {
  const at::Tensor labels = labels_.narrow(0, first, logits.size(0));
  const at::Tensor losses = losses_.narrow(0, first, logits.size(0));
  const at::Tensor is_ignored = labels.eq(ignored_label_);
  const at::Tensor is_stray = (labels.lt(0) | labels.ge(classes.all)) & ~is_ignored;
  TORCH_CHECK_INDEX(!labels.is_cpu() || !is_stray.any().item<bool>(), "Target ",
                    labels.masked_select(is_stray)[0].item(), " is out of bounds for ", classes.all, " classes.");
  const at::Tensor nearest = (labels - classes.first).clamp(0, logits.size(1) - 1);
  const at::Tensor is_own = nearest.eq(labels - classes.first).to(at::kFloat);
  const at::Tensor picked = logits.gather(1, nearest.unsqueeze(1)).squeeze(1).to(at::kFloat);
  losses_in_place(logits, nearest, -1, losses, gain_);
  const at::Tensor own_log_sum = losses + picked;

  at::Tensor& log_sum = log_sums_[first];
  if (!log_sum.defined()) {
    const at::Tensor all = classes.gather(at::stack({own_log_sum, picked * is_own}));
    log_sum = all.select(1, 0).logsumexp(0);
    losses.copy_(log_sum - all.select(1, 1).sum(0)).masked_fill_(is_ignored, 0).masked_fill_(is_stray, NAN);
  }
  const auto column = [&](const at::Tensor& rows) { return rows.masked_fill(is_ignored, 0).unsqueeze(1); };
  logits.mul_(column((own_log_sum - log_sum).exp()));
  logits.scatter_(1, nearest.unsqueeze(1), column(((picked - log_sum).exp() - is_own) * gain_).to(logits.dtype()));
}

at::Tensor LinearCrossEntropy::gradient_of_logits(int64_t first) {
  at::Tensor logits = matmul(x_.slice(0, first, first + chunk_rows_), w_, bias_);
  if (adjustment_ == nullptr) return take_losses(first, logits), logits;
  RowCall call(*adjustment_, {logits.sizes(), logits.strides()});
  logits = call.forward({&logits, 1}).front();
  const bool is_kept = adjustment_->derivative.program.reads(1);
  if (is_kept) logits = logits.clone();
  take_losses(first, logits);
  return call.backward({&logits, 1}).front();
}

void LinearCrossEntropy::for_each_chunk(absl::FunctionRef<void(int64_t, const at::Tensor&)> visit) {
  if (dlogits_.defined()) return visit(0, dlogits_);
  for (int64_t first = 0; first < x_.size(0); first += chunk_rows_) {
    const at::Tensor dlogits = gradient_of_logits(first);
    visit(first, dlogits);
    if (chunk_rows_ == x_.size(0)) dlogits_ = dlogits;
  }
}

at::Tensor LinearCrossEntropy::forward(bool x_needs_gradient) {
  if (x_needs_gradient) dx_ = at::empty(x_.sizes(), x_.options());
  for_each_chunk([&](int64_t first, const at::Tensor& dlogits) {
    if (x_needs_gradient) add_matmul(dx_.narrow(0, first, dlogits.size(0)), true, dlogits, w_.t());
  });
  return losses_.clone();
}

at::Tensor LinearCrossEntropy::x_gradient(const at::Tensor& dy) {
  return std::exchange(dx_, {}).mul_(dy.unsqueeze(1) / gain_);
}

void LinearCrossEntropy::add_w_gradient(const at::Tensor& sum, bool empty, const at::Tensor& dy) {
  const at::Tensor scaled = (x_ * dy.unsqueeze(1)).to(x_.dtype());
  for_each_chunk([&](int64_t first, const at::Tensor& dlogits) {
    add_matmul(sum, empty && first == 0, scaled.narrow(0, first, dlogits.size(0)).t(), dlogits, 1 / gain_);
  });
}

void LinearCrossEntropy::add_bias_gradient(const at::Tensor& sum, bool empty, const at::Tensor& dy) {
  for_each_chunk([&](int64_t first, const at::Tensor& dlogits) {
    add_matmul(sum.unsqueeze(0), empty && first == 0,
               dy.narrow(0, first, dlogits.size(0)).to(x_.dtype()).contiguous().unsqueeze(0), dlogits, 1 / gain_);
  });
}

}  // namespace pipewright::kernels
