#include "kernels/gpu/checks.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include "kernels/gpu/fusions.h"

namespace pipewright::kernels::gpu {
namespace {

constexpr int64_t kRows = 5;

struct Layout {
  int64_t width;
  int64_t offset = 0;  // If it is not zero, each input is contiguous and starts this many elements into its storage.
};

// The widths are less than a pack, a few warps of packs, and more than the largest block takes at once. In the last two
// layouts, all the inputs' packs are whole and aligned, and then none is aligned with the outputs'.
constexpr Layout kLayouts[] = {{7}, {647}, {4201}, {264}, {264, 3}};

class Check {
 public:
  Check(c10::Device device, at::ScalarType dtype, Layout layout)
      : device_(device), dtype_(dtype), width_(layout.width), offset_(layout.offset) {}

  void activation() {
    for (const Activation kind : {Activation::kGelu, Activation::kGeluTanh, Activation::kSilu}) {
      const at::Tensor x = matrix(), bias = draw({width_}), gate = matrix(), dy = matrix();
      const at::Tensor y =
          (kind == Activation::kSilu ? at::silu(x + bias)
                                     : at::gelu(x + bias, kind == Activation::kGelu ? "none" : "tanh")) *
          gate;
      const BiasActivation fused{kind, there(x), there(bias), there(gate)};
      expect_near(fused.forward(dtype_), y);
      expect_gradients(fused.backward(there(dy)), y, dy, {x, bias, gate});
    }
  }

  void dropout() {
    const at::Tensor x = matrix(), residual = matrix();
    expect_near(drop(kDropout, there(x), there(residual), dtype_), x * mask() + residual);
  }

  void norm() {
    for (const bool centered : {true, false}) {
      const at::Tensor x = matrix(), residual = matrix(), weight = draw({width_}), bias = draw({width_}), dy = matrix();
      const at::Tensor sum = x * mask() + residual;
      const at::Tensor y = centered ? at::layer_norm(sum, {width_}, weight, bias, 1e-5)
                                    : at::rms_norm(sum, {width_}, weight, 1e-5) + bias;
      ResidualNorm fused(kDropout, {1e-5, centered}, there(weight));
      expect_near(fused.forward(there(x), there(residual), there(bias), dtype_), y);
      expect_gradients(fused.backward(there(dy)), y, dy, {x, residual, weight, bias});
    }
  }

  void loss() {
    const at::Tensor x = matrix();
    x.detach().select(1, 1).fill_(-INFINITY);
    const at::Tensor labels = at::tensor({int64_t{0}, width_ - 1, int64_t{-100}, width_ / 2, int64_t{2}});
    const at::Tensor y = at::cross_entropy_loss(x, labels, {}, at::Reduction::None);
    const at::Tensor logits = there(x).contiguous();
    const at::Tensor losses = at::empty({kRows}, at::device(device_).dtype(at::kFloat));
    cross_entropy(logits, labels.to(device_), -100, losses);
    expect_near(losses, y);
    expect_gradients(std::array{logits}, y, at::ones_like(y), {x});
  }

  void gradient_pass() {
    const at::Tensor x = matrix();
    const at::Tensor scaled = there(x);
    expect_near(scale_and_square(scaled, 0.25), (x / 4).square().sum());
    expect_near(scaled, x / 4);
  }

 private:
  static constexpr Dropout kDropout{0.5, 7};

  // Returns random doubles that the dtype holds exactly.
  at::Tensor draw(at::IntArrayRef sizes) {
    return at::randn(sizes, generator_, at::kDouble).to(dtype_).to(at::kDouble).requires_grad_();
  }
  at::Tensor matrix() { return draw({width_, kRows}).t(); }
  at::Tensor there(const at::Tensor& tensor) const {
    if (offset_ == 0) return tensor.detach().to(device_, dtype_);
    const at::Tensor padded = at::constant_pad_nd(tensor.detach().flatten(), {offset_, 0}).to(device_, dtype_);
    return padded.slice(0, offset_).view(tensor.sizes());
  }
  at::Tensor mask() const { return drop(kDropout, at::ones({kRows, width_}, at::kFloat), {}, at::kFloat); }

  void expect_near(const at::Tensor& found, const at::Tensor& expected) const {
    const double error = ((found.cpu().to(at::kDouble) - expected).abs().max() / expected.abs().max()).item<double>();
    TORCH_CHECK(error < (dtype_ == at::kFloat ? 1e-4 : 3e-2), "it is off by ", error, " of the largest value, in ",
                dtype_, " at width ", width_, " and offset ", offset_);
  }

  void expect_gradients(std::span<const at::Tensor> found, const at::Tensor& y, const at::Tensor& dy,
                        const std::vector<at::Tensor>& inputs) const {
    for (size_t i = 0; const at::Tensor& expected : torch::autograd::grad({y}, inputs, {dy.detach()}))
      expect_near(found[i++], expected);
  }

  c10::Device device_;
  at::ScalarType dtype_;
  int64_t width_;
  int64_t offset_;
  at::Generator generator_ = at::detail::createCPUGenerator(0);
};

}  // namespace

std::map<std::string, std::string> check_fusions(c10::Device device) {
  const at::AutoGradMode tracked(true);
  std::map<std::string, std::string> faults;
  for (const auto& [name, run] : {std::pair("activation", &Check::activation), std::pair("dropout", &Check::dropout),
                                  std::pair("norm", &Check::norm), std::pair("cross_entropy", &Check::loss),
                                  std::pair("gradient_pass", &Check::gradient_pass)}) {
    try {
      for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
        for (const Layout layout : kLayouts) (Check(device, dtype, layout).*run)();
      }
    } catch (const c10::Error& error) {
      faults[name] = error.what_without_backtrace();
    }
  }
  return faults;
}

}  // namespace pipewright::kernels::gpu
