// Each kernel beside the operators that it replaces, forward and backward, on one thread.
#include <benchmark/benchmark.h>

#include "kernels/attention.h"
#include "kernels/batch_norm.h"
#include "kernels/convolution.h"
#include "kernels/cross_entropy.h"
#include "kernels/matmul.h"
#include "kernels/rows/builder.h"

namespace pipewright::kernels {
namespace {

using Inputs = std::vector<at::Tensor>;

struct Pair {
  const char* name;
  std::vector<std::vector<int64_t>> shapes;
  at::Tensor (*unfused)(const Inputs& in);
  // `sums` stand for the gradient buckets.
  void (*fused)(const Inputs& in, const at::Tensor& dy, const Inputs& sums);
};

void run(benchmark::State& state, const Pair& pair, bool fused) {
  Inputs inputs;
  Inputs sums;
  for (const std::vector<int64_t>& shape : pair.shapes) {
    inputs.push_back(at::randn(shape).div_(4).requires_grad_(!fused));
    sums.push_back(at::zeros(shape));
  }
  const at::Tensor dy = at::randn_like(pair.unfused(inputs));
  while (state.KeepRunning()) {
    inputs[0].mutable_grad().reset();
    fused ? pair.fused(inputs, dy, sums) : pair.unfused(inputs).backward(dy);
  }
}

at::Tensor labels_for(const at::Tensor& x) { return at::arange(x.size(0)); }

// `kWrite` gives the program. Its inputs are matrices or weights.
template <rows::Row (*kWrite)(std::span<const rows::Row>)>
void row_program(const Inputs& in, const at::Tensor& dy, const Inputs& /*sums*/) {
  const RowSpace space(dy.sizes(), dy.strides());
  static const RowFunction function = [&] {
    rows::Builder builder;
    std::vector<rows::Row> loaded;
    for (const at::Tensor& input : in) loaded.push_back(builder.load(space.port_for(TensorType::of(input))));
    builder.store(space.port_for(TensorType::of(dy)), kWrite(loaded));
    const rows::Program forward = builder.finish();
    return RowFunction{forward, rows::derive(forward, std::vector(in.size(), true), {true})};
  }();
  RowCall call(function, space, {0});
  call.forward(in);
  call.backward({&dy, 1});
}

using Rows = std::span<const rows::Row>;
rows::Row gelu(Rows x) { return x[0] * ((x[0] * 0.70710678).apply(rows::Op::kErf) * 0.5 + 0.5); }
rows::Row swiglu(Rows x) { return x[0] * x[0].apply(rows::Op::kSigmoid) * x[1]; }
rows::Row dropped_sum(Rows x) { return x[0] * x[0].builder->mask(0, 0.1, x[0].width()) + x[1]; }
rows::Row rms_norm(Rows x) { return x[0] * ((x[0] * x[0]).mean() + 1e-5).apply(rows::Op::kRsqrt) * x[1]; }
rows::Row layer_norm(Rows x) { return rms_norm(std::array{x[0] - x[0].mean(), x[1]}) + x[2]; }

const Pair kPairs[] = {
    {"linear",
     {{256, 768}, {3072, 768}, {3072}},
     [](const Inputs& in) { return at::linear(in[0], in[1], in[2]); },
     [](const Inputs& in, const at::Tensor& dy, const Inputs& sums) {
       kernels::matmul(in[0], in[1].t(), in[2]);
       kernels::matmul(dy, in[1]);
       add_matmul(sums[1], false, dy.t(), in[0]);
       add_rows(sums[2], false, dy);
     }},
    {"cross_entropy",
     {{256, 256}, {8000, 256}},
     [](const Inputs& in) {
       return at::cross_entropy_loss(at::linear(in[0], in[1]), labels_for(in[0]), {}, at::Reduction::None);
     },
     [](const Inputs& in, const at::Tensor& dy, const Inputs& sums) {
       LinearCrossEntropy head(in[0], in[1].t(), {}, labels_for(in[0]), -100);
       head.forward(true);
       head.x_gradient(dy);
       head.add_w_gradient(sums[1].t(), false, dy);
     }},
    {"attention",
     {{2, 12, 128, 64}, {2, 12, 128, 64}, {2, 12, 128, 64}},
     [](const Inputs& in) { return at::scaled_dot_product_attention(in[0], in[1], in[2], {}, 0.1, true); },
     [](const Inputs& in, const at::Tensor& dy, const Inputs&) {
       const Attention attention{in[0], in[1], in[2], {}, true, 0.125, {0.1}};
       attention.forward();
       attention.backward(dy);
     }},
    {"gelu", {{256, 512}}, [](const Inputs& in) { return at::gelu(in[0]); }, row_program<gelu>},
    {"swiglu", {{256, 512}, {256, 512}}, [](const Inputs& in) { return at::silu(in[0]) * in[1]; }, row_program<swiglu>},
    {"dropout",
     {{256, 768}, {256, 768}},
     [](const Inputs& in) { return at::dropout(in[0], 0.1, true) + in[1].detach(); },
     row_program<dropped_sum>},
    {"layer_norm",
     {{256, 768}, {768}, {768}},
     [](const Inputs& in) { return at::layer_norm(in[0], {768}, in[1], in[2]); },
     row_program<layer_norm>},
    {"rms_norm",
     {{256, 768}, {768}},
     [](const Inputs& in) { return at::rms_norm(in[0], {768}, in[1]); },
     row_program<rms_norm>},
    // The images are drawn as [batch, height, width, channels], so both sides have them channels-last.
    {"batch_norm",
     {{2, 64, 64, 32}, {32}, {32}},
     [](const Inputs& in) {
       return at::batch_norm(in[0].movedim(3, 1), in[1], in[2], {}, {}, true, 0.1, 1e-5, false).relu_();
     },
     [](const Inputs& in, const at::Tensor& dy, const Inputs&) {
       const BatchNorm norm(in[0].movedim(3, 1), in[1], in[2], 1e-5, true);
       norm.forward();
       norm.backward(dy);
     }},
    {"convolution",
     {{2, 16, 16, 128}, {128, 128, 3, 3}},
     [](const Inputs& in) { return at::conv2d(in[0].movedim(3, 1), in[1], {}, 1, 1); },
     [](const Inputs& in, const at::Tensor& dy, const Inputs& sums) {
       const Convolution convolution{{1, 1}, {1, 1}, {1, 1}, {0, 0}};
       const at::Tensor x = in[0].movedim(3, 1);
       convolution.forward(x, in[1], {});
       convolution.x_gradient(x, in[1], dy);
       convolution.add_w_gradient(sums[1], false, x, in[1], dy);
     }}};

const bool kRegistered = [] {
  for (const Pair& pair : kPairs) {
    for (const bool fused : {false, true}) {
      benchmark::RegisterBenchmark(absl::StrCat("kernel/", pair.name, fused ? "/fused" : "/unfused"), run, pair, fused)
          ->Unit(benchmark::kMicrosecond);
    }
  }
  return true;
}();

}  // namespace
}  // namespace pipewright::kernels
