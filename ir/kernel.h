// A kernel is a fused operator: it runs in place of recorded operators, and has a backward of its own.
//
// That backward may return a gradient as work that is still to be done. For a parameter, the work can wait for a gap
// in the schedule, and then adds straight into the bucket, so the gradient never exists as a tensor of its own.
#pragma once

#include <bitset>
#include <functional>
#include <string>
#include <variant>

#include "ir/costs.h"
#include "ir/graph.h"
#include "tensors/random.h"

namespace pipewright {

// Adds one microbatch's gradient to `sum`. If that is `empty`, its contents are to be ignored.
using AddGradient = std::function<void(const at::Tensor& sum, bool empty)>;
// The tensor may be undefined.
using Gradient = std::variant<at::Tensor, AddGradient>;
using InputSet = std::bitset<8>;
// Replaces a CPU tensor by its sum over all replicas. The call is collective.
using SumOverReplicas = std::function<void(const at::Tensor&)>;

// TensorPeers are the tensor-parallel ranks that run a graph together. Each call is collective, and gives a new tensor.
class TensorPeers {
 public:
  virtual Share share() const = 0;
  virtual at::Tensor gather(const at::Tensor& part, const Split& split) = 0;
  virtual at::Tensor reduce_scatter(const at::Tensor& term, const Split& split) = 0;
  virtual at::Tensor all_reduce(const at::Tensor& term) = 0;

 protected:
  ~TensorPeers() = default;
};

// This says what a known attention mask comes to, for the queries that are live.
enum class MaskForm : uint8_t { kGeneral, kShowsAll, kCausal };

struct Kernel {
  struct Call {
    Tensors inputs;   // The inputs have no autograd history, and may have any strides.
    InputSet wanted;  // These inputs need a gradient.
    RandomKey random;
    SumOverReplicas sum_over_replicas;  // This is empty unless every replica runs this kernel now.
    TensorPeers* peers = nullptr;       // They outlive the backward.
    // For each value of `live_rows_of`, this lists the rows that must be computed, or is undefined if all must. The
    // lists are on the inputs' device, and equal ones are one tensor.
    Tensors live_rows;
    // If this is defined, it has a flag for each row of the outputs, which is false where all of them are dead.
    at::Tensor is_live;
    MaskForm mask_form = MaskForm::kGeneral;

    at::Tensor optional_input(size_t index) const { return index < inputs.size() ? inputs[index] : at::Tensor(); }
  };
  using Gradients = absl::InlinedVector<Gradient, 4>;
  struct Result {
    Tensors outputs;
    // This maps the gradients of the differentiable outputs, in their order, to those of the first inputs. An output is
    // differentiable if its value requires a gradient, and gets zeros if none reaches it. The backward runs at most
    // once, and what it gives for an input that is not wanted is ignored.
    std::function<Gradients(const Tensors& output_gradients)> backward;
  };

  std::function<Result(const Call&)> run;
  Tasks tasks;
  // A kernel that can skip dead rows names the values whose rows it means; see live_rows.h.
  ValueIds live_rows_of;
  // The fusion pass fills in these two: "fused::linear", and "aten::addmm" for the last operator that it replaces.
  std::string name;
  std::string replaces;
  // A kernel whose outputs all have the same rows sets this, to learn which are live without a list.
  bool takes_row_flags = false;
  // An attention kernel sets this if it has cheaper ways than reading its mask.
  bool takes_mask_form = false;
  // A kernel without matrix products or sums over ranks sets this, to be among the first that are recomputed.
  bool is_cheap = false;
  // A kernel sets this if it cannot run on meta tensors, or would keep other memory there than on a real device.
  bool needs_contents = false;
};

}  // namespace pipewright
