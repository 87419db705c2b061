#include "passes/row_programs.h"

#include <absl/container/flat_hash_map.h>

#include <queue>
#include <ranges>

#include "ir/builder.h"
#include "kernels/gpu/cuda_source.h"
#include "passes/liveness.h"
#include "passes/row_lowering.h"

namespace pipewright {
namespace {

using kernels::RowFunction;
using kernels::rows::Program;

constexpr size_t kMostNodes = 48;
constexpr size_t kMostOutputs = 3;
constexpr size_t kMostInstructions = 500;

// A Region is some nodes that run as one kernel, in the place of the last.
struct Region {
  std::vector<int> nodes;  // The last comes first.
  ValueIds inputs;
  ValueIds outputs;
};

at::IntArrayRef leading(const TensorType& type) { return at::IntArrayRef(type.sizes).slice(0, type.sizes.size() - 1); }

// Convolutions leave their images channels-last, whatever was recorded, and there a row is not adjacent in memory.
std::vector<bool> find_images(const Graph& graph) {
  std::vector<bool> is_image(graph.values.size());
  for (const Node& node : graph.nodes) {
    const bool has_images = node.name() == "fused::convolution" || node.name() == "fused::batch_norm" ||
                            std::ranges::any_of(node.inputs, [&](ValueId input) -> bool { return is_image[input]; });
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) is_image[output] = has_images && graph.type(output).sizes.size() == 4;
    }
  }
  return is_image;
}

Kernel::Result run_row_program(const std::shared_ptr<const RowFunction>& function, kernels::RowSpace space,
                               const std::vector<int>& draws, const std::vector<bool>& is_differentiable,
                               const Kernel::Call& call) {
  std::vector<uint64_t> seeds;
  for (const int draw : draws) seeds.push_back(call.random.child(draw).value);
  space.is_live = call.is_live;
  kernels::RowCall rows(*function, std::move(space), std::move(seeds));
  Tensors outputs = rows.forward(call.inputs);
  return {std::move(outputs), [rows = std::move(rows), &is_differentiable](const Tensors& given) {
            Tensors of_outputs;
            for (const at::Tensor* next = given.data(); const bool has_one : is_differentiable)
              of_outputs.push_back(has_one ? *next++ : at::Tensor());
            const Tensors of_inputs = rows.backward(of_outputs);
            return Kernel::Gradients(of_inputs.begin(), of_inputs.end());
          }};
}

class Fuser {
 public:
  Fuser(Graph& graph, const PassOptions& options) : graph_(graph), options_(options), users_(graph.values.size()) {
    const std::vector<bool> is_image = find_images(graph);
    for (const ValueId result : graph.results()) users_[result].push_back(kAfterAll);
    for (int index = 0; const Node& node : graph.nodes) {
      for (const ValueId input : node.inputs) users_[input].push_back(index);
      const std::optional<std::string_view> rewrite = row_rewrite_of(graph, node);
      const bool is_free = rewrite && options.has(*rewrite) && !is_image[node.result()] && !hides_write(graph, node) &&
                           (options.may_draw || !node.draw);
      steps_.push_back({.place = index++, .is_free = is_free, .is_named = is_free && rewrite != kRowPrograms});
      layers_before_.push_back(layers_before_.back() + (!is_free && uses_parameter(node) ? 1 : 0));
    }
  }

  void run() {
    for (int last = static_cast<int>(graph_.nodes.size()) - 1; last >= 0; --last) {
      if (steps_[last].is_free && can_store(graph_.nodes[last])) fuse_at(last);
    }
    eliminate_dead_code(graph_);
  }

 private:
  static constexpr int kAfterAll = -1;

  struct Step {
    int place;              // The node runs at this index, which is its own or that of its region's last node.
    bool is_free = false;   // It can join a region, and has not.
    bool is_named = false;  // It is a norm, an activation or dropout.
  };

  bool uses_parameter(const Node& node) const {
    return std::ranges::any_of(node.inputs,
                               [&](ValueId input) { return graph_.values[input].source == Value::Source::kParameter; });
  }
  bool has_gradient(const Node& node) const {
    return std::ranges::any_of(
        node.outputs, [&](ValueId output) { return output != kNoValue && graph_.values[output].has_gradient; });
  }
  bool can_store(const Node& node) const { return !node.is_view && graph_.type(node.result()).dtype != at::kBool; }

  // A region that makes no kernel may still hold a smaller one that does.
  void fuse_at(int last) {
    for (Region region = grow(last, kMostNodes); is_worth_fusing(region);
         region = grow(last, region.nodes.size() - 1)) {
      std::optional<Node> fused = make_node(region);
      if (!fused) continue;
      for (const int index : region.nodes) steps_[index] = {.place = last};
      return GraphBuilder(graph_).replace(last, *std::move(fused));
    }
  }

  // Producers are taken latest first, so all of a node's users have been decided when its turn comes.
  Region grow(int last, size_t most_nodes) const {
    Region region{.outputs = {graph_.nodes[last].result()}};
    std::priority_queue<int> candidates;
    candidates.push(last);
    for (int previous = kNoNode; !candidates.empty() && region.nodes.size() < most_nodes;) {
      const int index = candidates.top();
      candidates.pop();
      if (index == std::exchange(previous, index) || !try_to_add(region, index, last)) continue;
      for (const ValueId input : graph_.nodes[index].inputs) {
        if (graph_.producer(input) != nullptr) candidates.push(graph_.values[input].index);
      }
    }
    return region;
  }

  bool try_to_add(Region& region, int index, int last) const {
    const Node& node = graph_.nodes[index];
    if (index != last && !can_move(index, last)) return false;
    Region larger = region;
    larger.nodes.push_back(index);
    for (const ValueId output : node.outputs) {
      if (output == kNoValue || index == last) continue;
      larger.inputs.erase(std::ranges::remove(larger.inputs, output).begin(), larger.inputs.end());
      const auto is_outside = [&](int user) { return std::ranges::count(larger.nodes, user) == 0; };
      if (std::ranges::none_of(users_[output], is_outside)) continue;
      const auto can_wait = [&](int user) {
        return !is_outside(user) || user == kAfterAll || steps_[user].place > last;
      };
      if (!options_.has(kResiduals) || !can_store(node) || !has_rows_of(node, last) ||
          !std::ranges::all_of(users_[output], can_wait))
        return false;
      larger.outputs.insert(larger.outputs.begin(), output);
    }
    for (const ValueId input : node.inputs) {
      if (std::ranges::count(larger.inputs, input) == 0) larger.inputs.push_back(input);
    }
    if (larger.inputs.size() > InputSet().size() || larger.outputs.size() > kMostOutputs) return false;
    region = std::move(larger);
    return true;
  }

  bool has_rows_of(const Node& node, int last) const {
    return leading(graph_.type(node.result())) == leading(graph_.type(graph_.nodes[last].result()));
  }

  bool can_move(int index, int last) const {
    const Node& node = graph_.nodes[index];
    if (!steps_[index].is_free || node.grad_mode != graph_.nodes[last].grad_mode) return false;
    if (node.region != graph_.nodes[last].region) return false;
    // A statistic of an activation must not send zeros back, which its operators could turn into NaNs.
    if (has_gradient(node) && !has_gradient(graph_.nodes[last])) return false;
    // A node with fewer rows would be computed again for each, which is only worth it for a function of a weight.
    const TensorType& result = graph_.type(node.result());
    if (!has_rows_of(node, last) && (node.draw || result.numel() > result.sizes.back())) return false;
    // Past another layer, it would make that layer hold all its operands in place of its result.
    const auto is_unknown = [&](ValueId input) { return graph_.values[input].source != Value::Source::kKnown; };
    return layers_before_[index] == layers_before_[last] || std::ranges::count_if(node.inputs, is_unknown) == 1;
  }

  // LibTorch has a good kernel for a single operator, but for dropout, and on a CPU for norms and activations.
  bool is_worth_fusing(const Region& region) const {
    if (region.nodes.empty()) return false;
    const Node& last = graph_.nodes[region.nodes.front()];
    return std::ranges::count_if(region.nodes, [&](int index) { return !graph_.nodes[index].is_view; }) > 1 ||
           (steps_[region.nodes.front()].is_named && (!options_.on_gpu || last.draw));
  }

  // The layers of a model mostly have equal programs, which share one derivative.
  std::shared_ptr<const RowFunction> derive(Program forward, const std::vector<bool>& wanted,
                                            const std::vector<bool>& given) {
    auto& function = functions_[{forward, wanted, given}];
    if (function != nullptr) return function;
    kernels::rows::Derivative derivative = kernels::rows::derive(forward, wanted, given);
    return function = std::make_shared<const RowFunction>(RowFunction{std::move(forward), std::move(derivative)});
  }

  bool can_run(const Program& program) const {
    return program.code.size() <= kMostInstructions &&
           !(options_.on_gpu && program.has_reduction() && program.widest() > kernels::gpu::kWidestReduction);
  }

  std::optional<Node> make_node(const Region& region) {
    const Node& last = graph_.nodes[region.nodes.front()];
    const kernels::RowSpace space(graph_.type(last.result()).sizes, graph_.type(last.result()).strides);
    RowLowering lowering(graph_, space);
    Digest signature;
    for (const int index : std::views::reverse(region.nodes)) {
      lowering.add(graph_.nodes[index]);
      signature.add(graph_.nodes[index].signature);
    }
    const ValueIds& inputs = lowering.inputs();
    std::vector<bool> wanted;
    std::vector<bool> given;
    std::vector<bool> is_differentiable;
    for (const ValueId input : inputs) wanted.push_back(has_gradient(last) && graph_.type(input).requires_grad);
    for (const ValueId output : region.outputs) {
      given.push_back(graph_.values[output].has_gradient);
      is_differentiable.push_back(graph_.type(output).requires_grad);
      signature.add(graph_.type(output).bytes());
    }
    Program forward = lowering.finish(region.outputs);
    if (!can_run(forward)) return std::nullopt;
    const std::shared_ptr<const RowFunction> function = derive(std::move(forward), wanted, given);
    if (!can_run(function->derivative.program)) return std::nullopt;
    // An input that is only compared has no gradient, which is not the same as one of zeros.
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (wanted[i] && function->derivative.gradients[i] == kernels::rows::Derivative::kNoGradient) return std::nullopt;
    }

    Kernel kernel{.run = std::bind_front(run_row_program, function, space, lowering.draws(), is_differentiable),
                  .tasks = row_tasks(graph_, inputs, region.outputs, function->forward.code.size(),
                                     function->derivative.program.code.size()),
                  .name = "fused::rows",
                  .replaces = last.name(),
                  .takes_row_flags = true,
                  .is_cheap = true};
    return Node{.kernel = std::make_shared<const Kernel>(std::move(kernel)),
                .inputs = inputs,
                .outputs = region.outputs,
                .grad_mode = last.grad_mode,
                .signature = signature.value()};
  }

  Graph& graph_;
  const PassOptions& options_;
  std::vector<absl::InlinedVector<int, 2>> users_;  // This is indexed by value.
  std::vector<Step> steps_;                         // This is indexed by node.
  std::vector<int> layers_before_{0};               // This counts the nodes with parameters that no region can take.
  absl::flat_hash_map<std::tuple<Program, std::vector<bool>, std::vector<bool>>, std::shared_ptr<const RowFunction>>
      functions_;
};

}  // namespace

void fuse_row_programs(Graph& graph, const PassOptions& options) { Fuser(graph, options).run(); }

}  // namespace pipewright
