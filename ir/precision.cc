#include "ir/precision.h"

#include <ATen/autocast_mode.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

namespace pipewright {
namespace {

using enum Precision;

struct Rule {
  std::string_view names;  // Each name has a space on either side.
  Precision precision;
};

// LibTorch lists CUDA's rules in macros, each operator with its overload.
#define PIPEWRIGHT_OVERLOAD(name, ...) " " #name "." #__VA_ARGS__ " "
#define PIPEWRIGHT_SECOND(function, name, ...) " " name " "
constexpr Rule kCudaOverloads[] = {
    {AT_FORALL_LOWER_PRECISION_FP(PIPEWRIGHT_OVERLOAD), kReduced},
    {AT_FORALL_FP32(PIPEWRIGHT_OVERLOAD), kFull},
    {AT_FORALL_FP32_SET_OPT_DTYPE(PIPEWRIGHT_OVERLOAD), kFullResult},
    {AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(PIPEWRIGHT_SECOND), kFull},
    {AT_FORALL_PROMOTE(PIPEWRIGHT_OVERLOAD), kWidest},
};
#undef PIPEWRIGHT_OVERLOAD
#undef PIPEWRIGHT_SECOND

// The graph keeps these composite operators whole, so they take the rule of the part that does their work. CUDA's
// autocast refuses binary_cross_entropy, but a program that was written for the CPU's may use it.
constexpr Rule kOnGpu[] = {
    {" conv1d conv2d conv3d cudnn_convolution cudnn_convolution_transpose lstm gru rnn_tanh rnn_relu ", kReduced},
    {" cross_entropy_loss nll_loss_nd binary_cross_entropy linalg_matrix_sqrth ", kFull},
};

// No header has the CPU's rules. These are the common ones, and any other operator that has a rule is left to LibTorch.
constexpr Rule kOnCpu[] = {
    {" linear matmul mm bmm addmm baddbmm addbmm linalg_vecdot prelu scaled_dot_product_attention conv1d conv2d conv3d "
     "conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d ",
     kReduced},
    {" cross_entropy_loss nll_loss_nd nll_loss nll_loss2d mse_loss l1_loss smooth_l1_loss huber_loss kl_div "
     "binary_cross_entropy binary_cross_entropy_with_logits cdist reflection_pad1d reflection_pad2d replication_pad1d "
     "replication_pad2d replication_pad3d view_as_complex polar prod ",
     kFull},
    {" cat stack index_copy ", kWidest},
    {" lstm gru rnn_tanh rnn_relu linalg_pinv ", kVaries},
};

std::optional<Precision> look_up(std::span<const Rule> rules, const c10::FunctionSchema& schema,
                                 std::string_view suffix = "") {
  std::string_view name = schema.name();
  if (!absl::ConsumePrefix(&name, "aten::") || std::ranges::any_of(schema.arguments(), &c10::Argument::is_out))
    return std::nullopt;
  for (const auto& [names, precision] : rules) {
    if (absl::StrContains(names, absl::StrCat(" ", name, suffix, " "))) return precision;
  }
  return std::nullopt;
}

}  // namespace

Precision precision_on_cpu(const c10::OperatorHandle& op) {
  const bool has_rule = op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU);
  return look_up(kOnCpu, op.schema()).value_or(has_rule ? kVaries : kAsGiven);
}

Precision precision_on_gpu(const c10::OperatorHandle& op) {
  const bool has_rule = op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA);
  const Precision unlisted = look_up(kOnGpu, op.schema()).value_or(has_rule ? kVaries : kAsGiven);
  return look_up(kCudaOverloads, op.schema(), "." + op.schema().overload_name()).value_or(unlisted);
}

}  // namespace pipewright
