#include "kernels/convolution.h"

#include "kernels/loops.h"
#include "kernels/matmul.h"
#include "kernels/onednn.h"

namespace pipewright::kernels {
namespace {

using Layout = dnnl::memory::desc;

bool is_image(const at::Tensor& tensor) { return tensor.dim() == 4 && tensor.scalar_type() == at::kFloat; }

at::Tensor empty_image(at::IntArrayRef sizes) { return at::empty(sizes, at::kFloat, at::MemoryFormat::ChannelsLast); }

// A Pass is one of the three computations of a convolution from `source` to `target`: the forward, the source's
// gradient or the weight's gradient. A transposed convolution has the same three, with source and target swapped.
// Calling oneDNN directly spares two copies of the weight that LibTorch makes.
struct Pass {
  enum Kind : uint8_t { kToTarget, kToSource, kToWeight, kAddToWeight };

  static void run(const Convolution& settings, Kind kind, const at::Tensor& source, const at::Tensor& w,
                  const at::Tensor& target, const at::Tensor& bias = {}) {
    onednn::Key key{kind, bias.defined()};
    for (const at::IntArrayRef part :
         std::initializer_list<at::IntArrayRef>{source.sizes(), w.sizes(), w.strides(), target.sizes(), settings.stride,
                                                settings.padding, settings.dilation}) {
      key.insert(key.end(), part.begin(), part.end());
    }
    const Pass& pass = *onednn::remembered(key, [&] { return make(settings, kind, source, w, target, bias); });
    const at::Tensor blocked = at::empty({static_cast<int64_t>(pass.weight_layout.get_size())}, at::kByte);
    if (kind >= kToWeight) {
      pass.routine.run({{DNNL_ARG_SRC, source}, {DNNL_ARG_DIFF_DST, target}, {DNNL_ARG_DIFF_WEIGHTS, blocked}});
      return pass.reorder.run({{DNNL_ARG_FROM, blocked}, {DNNL_ARG_TO, w}});
    }
    pass.reorder.run({{DNNL_ARG_FROM, w}, {DNNL_ARG_TO, blocked}});
    if (kind == kToSource)
      return pass.routine.run({{DNNL_ARG_DIFF_SRC, source}, {DNNL_ARG_WEIGHTS, blocked}, {DNNL_ARG_DIFF_DST, target}});
    pass.routine.run(
        {{DNNL_ARG_SRC, source}, {DNNL_ARG_WEIGHTS, blocked}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, target}});
  }

  onednn::Routine routine;
  Layout weight_layout;  // `routine` wants the weight in this layout.
  onednn::Routine reorder;

  static Pass make(const Convolution& settings, Kind kind, const at::Tensor& source, const at::Tensor& w,
                   const at::Tensor& target, const at::Tensor& bias) {
    using Tag = dnnl::memory::format_tag;
    const auto layout = [](const at::Tensor& tensor, Tag tag) {
      return Layout(tensor.sizes().vec(), dnnl::memory::data_type::f32, tag);
    };
    const Layout from = layout(source, Tag::nhwc);
    const Layout any = layout(w, Tag::any);
    const Layout to = layout(target, Tag::nhwc);
    const dnnl::memory::dims gaps{settings.dilation[0] - 1, settings.dilation[1] - 1};
    const auto& [stride, padding] = std::tie(settings.stride, settings.padding);
    const dnnl::engine& engine = onednn::engine();
    constexpr auto kDirect = dnnl::algorithm::convolution_direct;

    const dnnl::convolution_forward::primitive_desc forward(engine, dnnl::prop_kind::forward_training, kDirect, from,
                                                            any, bias.defined() ? layout(bias, Tag::a) : Layout(), to,
                                                            stride, gaps, padding, padding, onednn::attributes());
    const onednn::Routine product =
        kind == kToTarget ? onednn::Routine(forward, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST})
        : kind == kToSource
            ? onednn::Routine(
                  dnnl::convolution_backward_data::primitive_desc(engine, kDirect, from, any, to, stride, gaps, padding,
                                                                  padding, forward, onednn::attributes()),
                  {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST})
            : onednn::Routine(
                  dnnl::convolution_backward_weights::primitive_desc(engine, kDirect, from, any, to, stride, gaps,
                                                                     padding, padding, forward, onednn::attributes()),
                  {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST});

    const Layout blocked = product.layout_of(kind >= kToWeight ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS);
    const Layout plain = onednn::describe(w);
    const dnnl::reorder::primitive_desc reorder(engine, kind >= kToWeight ? blocked : plain, engine,
                                                kind >= kToWeight ? plain : blocked,
                                                onednn::attributes(kind == kAddToWeight));
    return {product, blocked, onednn::Routine(reorder, {DNNL_ARG_FROM, DNNL_ARG_TO})};
  }
};

bool suits_onednn(const Convolution& settings, const at::Tensor& x, const at::Tensor& w) {
  const auto is_zero = [](int64_t padding) { return padding == 0; };
  return is_image(x) && settings.groups == 1 && w.is_non_overlapping_and_dense() &&
         std::ranges::all_of(settings.output_padding, is_zero);
}

at::Tensor backward_by_libtorch(const Convolution& settings, const at::Tensor& x, const at::Tensor& w,
                                const at::Tensor& dy, bool to_x) {
  const auto [dx, dw, dbias] =
      at::convolution_backward(dy, x, w, std::nullopt, settings.stride, settings.padding, settings.dilation,
                               settings.transposed, settings.output_padding, settings.groups, {to_x, !to_x, false});
  return to_x ? dx : dw;
}

}  // namespace

at::Tensor Convolution::laid_out(const at::Tensor& tensor) {
  return tensor.contiguous(is_image(tensor) ? at::MemoryFormat::ChannelsLast : tensor.suggest_memory_format());
}

at::Tensor Convolution::forward(const at::Tensor& x, const at::Tensor& w, const at::Tensor& bias) const {
  if (!suits_onednn(*this, x, w))
    return at::convolution(x, w, bias, stride, padding, dilation, transposed, output_padding, groups);
  const auto side = [&](int axis) {
    const int64_t reach = dilation[axis] * (w.size(2 + axis) - 1) + 1 - 2 * padding[axis];
    return transposed ? (x.size(2 + axis) - 1) * stride[axis] + reach : (x.size(2 + axis) - reach) / stride[axis] + 1;
  };
  at::Tensor y = empty_image({x.size(0), w.size(transposed ? 1 : 0), side(0), side(1)});
  transposed ? Pass::run(*this, Pass::kToSource, y, w, x) : Pass::run(*this, Pass::kToTarget, x, w, y, packed(bias));
  if (transposed && bias.defined()) y.add_(bias.reshape({-1, 1, 1}));
  return y;
}

at::Tensor Convolution::x_gradient(const at::Tensor& x, const at::Tensor& w, const at::Tensor& dy) const {
  if (!suits_onednn(*this, x, w)) return backward_by_libtorch(*this, x, w, dy, true);
  at::Tensor dx = empty_image(x.sizes());
  transposed ? Pass::run(*this, Pass::kToTarget, dy, w, dx) : Pass::run(*this, Pass::kToSource, dx, w, dy);
  return dx;
}

void Convolution::add_w_gradient(const at::Tensor& sum, bool empty, const at::Tensor& x, const at::Tensor& w,
                                 const at::Tensor& dy) const {
  if (suits_onednn(*this, x, sum)) {
    Convolution settings = *this;
    at::Tensor source = transposed ? dy : x;
    // For a strided 1 x 1 filter, oneDNN gathers the pixels that it reads, and overruns its scratch memory if the
    // channels do not fill a vector. So they are gathered here.
    if (sum.size(2) * sum.size(3) == 1 && padding[0] == 0 && padding[1] == 0) {
      source = laid_out(source.slice(2, 0, {}, stride[0]).slice(3, 0, {}, stride[1]));
      settings.stride = {1, 1};
    }
    return Pass::run(settings, empty ? Pass::kToWeight : Pass::kAddToWeight, source, sum, transposed ? x : dy);
  }
  const at::Tensor gradient = backward_by_libtorch(*this, x, w, dy, false);
  empty ? sum.copy_(gradient) : sum.add_(gradient);
}

void Convolution::add_bias_gradient(const at::Tensor& sum, bool empty, const at::Tensor& dy) {
  add_rows(sum, empty, dy.movedim(1, -1).reshape({-1, dy.size(1)}));
}

}  // namespace pipewright::kernels
