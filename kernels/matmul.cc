#include "kernels/matmul.h"

#include "kernels/cpu/rows.h"
#include "kernels/loops.h"
#include "kernels/onednn.h"

namespace pipewright::kernels {
namespace {

constexpr int64_t kFewestMultiplications = 1 << 19;
constexpr int64_t kFewestColumnsForAvx2 = 3072;

bool has_avx512() {
  constexpr auto kAvx512 = static_cast<unsigned>(dnnl::cpu_isa::avx512_core);
  static const bool has = (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & kAvx512) == kAvx512;
  return has;
}

// Without AVX-512, oneDNN beats LibTorch's BLAS only where both factors are packed along the summed axis, and the
// second is as wide as a head's. dnnl_sgemm is no remedy: fast in a program of its own, it falls back to a reference
// loop in ours.
bool suits_onednn(const at::Tensor& a, const at::Tensor& b) {
  return a.is_cpu() && a.scalar_type() == at::kFloat && a.numel() * b.size(1) >= kFewestMultiplications &&
         std::min({a.size(0), a.size(1), b.size(1)}) > 1 &&
         (has_avx512() || (a.stride(1) == 1 && b.stride(0) == 1 && b.size(1) >= kFewestColumnsForAvx2));
}

// oneDNN's fast kernels want a matrix that is packed by rows or by columns.
at::Tensor without_gaps(const at::Tensor& matrix) {
  return matrix.is_non_overlapping_and_dense() ? matrix : matrix.contiguous();
}

// `out` is contiguous.
void multiply(const at::Tensor& out, bool add, const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  const onednn::Key key{a.size(0), a.size(1), b.size(1), a.stride(0), b.stride(0), add, bias.defined()};
  const onednn::Routine& routine = *onednn::remembered(key, [&] {
    const dnnl::memory::desc row = bias.defined() ? onednn::describe(bias.view({1, -1})) : dnnl::memory::desc();
    return onednn::Routine(dnnl::matmul::primitive_desc(onednn::engine(), onednn::describe(a), onednn::describe(b), row,
                                                        onednn::describe(out), onednn::attributes(add)),
                           {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST});
  });
  routine.run({{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, out}});
}

void add_wide_product(at::Tensor sum, bool empty, const at::Tensor& a, const at::Tensor& b, double factor) {
  at::addmm_out(sum, sum, a, b, sum.scalar_type(), empty ? 0 : 1, factor);
}

// Only a GPU multiplies 16-bit factors into an fp32 sum, and in bf16 only from compute capability 8.0 on.
bool has_wide_products(const at::Tensor& factor) {
  const auto works = [&](at::ScalarType dtype) {
    const at::Tensor small = at::zeros({8, 8}, factor.options().dtype(dtype));
    try {
      add_wide_product(at::empty_like(small, at::kFloat), true, small, small, 1);
      return true;
    } catch (const c10::Error&) {
      return false;
    }
  };
  if (factor.is_cpu()) return false;
  static const std::array found{works(at::kHalf), works(at::kBFloat16)};
  return found[factor.scalar_type() == at::kHalf ? 0 : 1];
}

}  // namespace

at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  if (!suits_onednn(a, b)) return bias.defined() ? at::addmm(bias, a, b) : at::mm(a, b);
  at::Tensor out = at::empty({a.size(0), b.size(1)}, at::kFloat);
  multiply(out, false, without_gaps(a), without_gaps(b), packed(bias));
  return out;
}

void add_matmul(const at::Tensor& sum, bool empty, const at::Tensor& a, const at::Tensor& b, double factor) {
  if (sum.is_meta()) return;
  if (sum.dtype() != a.dtype() && has_wide_products(a)) {
    add_wide_product(sum, empty, a, b, factor);
  } else if (sum.dtype() != a.dtype() && a.scalar_type() == at::kHalf) {
    add_matmul(sum, empty, a.to(sum.dtype()), b.to(sum.dtype()), factor);
  } else if (sum.dtype() != a.dtype()) {
    (empty ? sum.zero_() : sum).add_(a.mm(b), factor);
  } else if (!suits_onednn(a, b) || !sum.is_non_overlapping_and_dense() || factor != 1) {
    sum.addmm_(a, b, empty ? 0 : 1, factor);
  } else if (sum.is_contiguous()) {
    multiply(sum, !empty, without_gaps(a), without_gaps(b), {});
  } else {
    add_matmul(sum.t(), empty, b.t(), a.t());
  }
}

void add_rows(const at::Tensor& sum, bool empty, const at::Tensor& a) {
  const int64_t width = a.size(1);
  const auto add = [&](int64_t begin, int64_t end, float* sums) {
    cpu::sum_columns(floats(a, begin * width), end - begin, width, sums);
  };
  const at::Tensor rows = a.is_cpu() && a.scalar_type() == at::kFloat && a.is_contiguous()
                              ? sum_over_rows(a.size(0), width, add)
                              : a.sum(0, false, sum.scalar_type());
  empty ? sum.copy_(rows) : sum.add_(rows);
}

}  // namespace pipewright::kernels
