#include "kernels/gpu_checks.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include "kernels/cpu/rows.h"
#include "kernels/gpu/fusions.h"
#include "kernels/row_function.h"
#include "kernels/rows/builder.h"

namespace pipewright::kernels {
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

  // A residual sum with dropout, and its RMS norm, has every kind of instruction and port.
  void row_program() {
    const at::Tensor x = matrix(), residual = matrix(), weight = draw({width_}), dy = matrix();
    const rows::Port port{row_dtype(dtype_).value(), static_cast<int>(width_)};
    rows::Builder builder;
    const rows::Row dropped = builder.load(port) * builder.mask(0, 0.5, port.width);
    const rows::Row sum = dropped + builder.load(port);
    const rows::Row normed = sum * ((sum * sum).mean() + 1e-5).apply(rows::Op::kRsqrt);
    builder.store(port, normed * builder.load({port.dtype, port.width, rows::Port::Rows::kOne}));
    const rows::Program forward = builder.finish();
    const RowFunction function{forward, rows::derive(forward, {true, true, true}, {true})};

    at::Tensor mask = at::ones({kRows, width_}, at::kFloat);
    for (int64_t row = 0; row < kRows; ++row) cpu::drop({0.5, kSeed}, row, 0, mask[row].data_ptr<float>(), width_);
    const at::Tensor y = at::rms_norm(x * mask + residual, {width_}, weight, 1e-5);
    RowCall call(function, {mask.sizes(), mask.strides()}, {kSeed});
    expect_near(call.forward(Tensors{there(x), there(residual), there(weight)}).front(), y);
    expect_gradients(call.backward(Tensors{there(dy)}), y, dy, {x, residual, weight});
  }

  void loss() {
    const at::Tensor x = matrix();
    x.detach().select(1, 1).fill_(-INFINITY);
    const at::Tensor labels = at::tensor({int64_t{0}, width_ - 1, int64_t{-100}, width_ / 2, int64_t{2}});
    const at::Tensor y = at::cross_entropy_loss(x, labels, {}, at::Reduction::None);
    const at::Tensor logits = there(x).contiguous();
    const at::Tensor losses = at::empty({kRows}, at::device(device_).dtype(at::kFloat));
    gpu::cross_entropy(logits, labels.to(device_), -100, losses);
    expect_near(losses, y);
    expect_gradients(std::array{logits}, y, at::ones_like(y), {x});
  }

  void gradient_pass() {
    const at::Tensor x = matrix();
    const at::Tensor scaled = there(x);
    expect_near(gpu::scale_and_square(scaled, 0.25).sum(), (x / 4).square().sum());
    expect_near(scaled, x / 4);
  }

 private:
  static constexpr uint64_t kSeed = 7;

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

std::map<std::string, std::string> check_gpu_kernels(c10::Device device) {
  const at::AutoGradMode tracked(true);
  std::map<std::string, std::string> faults;
  for (const auto& [name, run] :
       {std::pair("row_programs", &Check::row_program), std::pair("cross_entropy", &Check::loss),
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

}  // namespace pipewright::kernels
