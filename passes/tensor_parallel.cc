#include "passes/tensor_parallel.h"

#include <absl/container/flat_hash_map.h>

#include <map>

#include "ir/builder.h"
#include "ir/operators.h"
#include "passes/exchanges.h"
#include "passes/split_flow.h"
#include "tracer/shape_inference.h"

namespace pipewright {
namespace {

// The first arguments are the tensors.
Node call_of(const char* name, const char* overload, const Node& like, ValueIds inputs,
             std::vector<c10::IValue> arguments) {
  Node node{.op = &OperatorInfo::named(name, overload), .inputs = std::move(inputs), .grad_mode = like.grad_mode};
  node.arguments.resize(node.inputs.size());
  std::ranges::move(arguments, std::back_inserter(node.arguments));
  for (int i = 0; i < std::ssize(node.inputs); ++i) node.slots.push_back({i, -1});
  return node;
}

class Distributor {
 public:
  Distributor(Graph& graph, const PassOptions& options)
      : graph_(graph),
        builder_(graph),
        whole_(graph),
        options_(options),
        share_(options.tensor_parallel.share),
        matcher_(whole_, options.may_draw),
        flow_(whole_, share_.count) {}

  void run() {
    graph_.share = share_;
    builder_.take_nodes();
    for (ValueId value = 0; value < std::ssize(whole_.values); ++value) {
      const Value& source = whole_.values[value];
      if (source.source != Value::Source::kParameter) continue;
      flow_[value].split = options_.tensor_parallel.splits[source.index];
      if (const std::optional<Split>& split = flow_[value].split) {
        graph_.values[value].type = split->type_of(source.type, share_);
        graph_.splits[value] = *split;
      }
    }
    for (const Node& node : whole_.nodes) add(node);
    region_ = kNoRegion;
    for (std::vector<ValueId>* results : {&graph_.loss_terms, &graph_.roots}) {
      for (ValueId& result : *results) result = as(result, std::nullopt);
    }
    for (auto& [name, output] : graph_.outputs) output = as(output, std::nullopt);
    for (auto& [buffer, state] : graph_.states) state = as(state, std::nullopt);
  }

 private:
  void add(const Node& node) {
    region_ = node.region;
    if (node.function) return add_function(node);
    if (shares_cast(node)) return;
    std::optional<Division> division = flow_.choose(node);
    if (division && !add_divided(node, *division)) division.reset();
    flow_.pass(node, division);
    for (const ValueId output : node.outputs) {
      if (output == kNoValue) continue;
      if (const std::optional<Split>& split = flow_[output].split) graph_.splits[output] = *split;
    }
    if (division) return;

    Node same = node;
    for (ValueId& input : same.inputs) input = as(input, std::nullopt);
    builder_.append(std::move(same));
  }

  // Autocast gives each layer a cast of its own, and each of those would be gathered.
  bool shares_cast(const Node& node) {
    if (!is_cast(whole_, node) || !flow_[node.inputs[0]].split) return false;
    const auto [first, is_first] =
        casts_.try_emplace({node.inputs[0], whole_.type(node.result()).dtype, node.grad_mode}, node.result());
    if (is_first) return false;
    stand_ins_[node.result()] = first->second;
    flow_[node.result()] = flow_[first->second];
    return true;
  }

  ValueId current(ValueId value) const { return stand_ins_.contains(value) ? stand_ins_.at(value) : value; }

  // Returns a recorded value with this split, or else whole.
  ValueId as(ValueId recorded, const std::optional<Split>& split) {
    const SplitFlow::State& state = flow_[recorded];
    const ValueId value = current(recorded);
    if (!state.is_partial && state.split == split) return value;
    for (const auto& [known, form] : forms_[value]) {
      if (known == split) return form;
    }
    const TensorType& type = whole_.type(recorded);
    const ValueId form = !split ? exchange(state.is_partial ? kAllReduce : kAllGather, value, type, state.split)
                         : state.is_partial ? exchange(kReduceScatter, value, type, split)
                                            : exchange(kCut, as(recorded, std::nullopt), type, split);
    forms_[value].emplace_back(split, form);
    return form;
  }

  ValueId exchange(const Exchange& kind, ValueId input, const TensorType& whole,
                   const std::optional<Split>& split = std::nullopt) {
    const bool gives_part = split && kind.forward != Move::kGather;
    const ValueId output = add_value(gives_part ? split->type_of(whole, share_) : whole, input);
    if (gives_part) graph_.splits[output] = *split;
    add_kernel(exchange_kernel(kind, split.value_or(Split()), whole), {input}, output, true);
    graph_.nodes.back().is_view = kind.forward == Move::kKeep;
    return output;
  }

  ValueId add_value(TensorType type, ValueId source) {
    graph_.values.push_back({Value::Source::kNode, kNoNode, 0, graph_.values[source].anchor, std::move(type)});
    return static_cast<ValueId>(graph_.values.size() - 1);
  }

  void add_kernel(Kernel kernel, const ValueIds& inputs, ValueId output, bool grad_mode) {
    Digest signature = Digest().add(kernel.name);
    for (const ValueId input : inputs) graph_.type(input).add_to(signature);
    graph_.type(output).add_to(signature);
    append({.kernel = std::make_shared<const Kernel>(std::move(kernel)),
            .inputs = inputs,
            .outputs = {output},
            .grad_mode = grad_mode,
            .signature = signature.value()});
  }

  void append(Node node) {
    node.region = region_;
    builder_.append(std::move(node));
  }

  // Appends the node, and gives its outputs their types, unless an operator makes other sizes than `expected`.
  bool add_operator(Node node, std::span<const at::DimVector> expected) {
    std::vector<Operand> operands;
    for (const ValueId input : node.inputs) operands.push_back({.type = graph_.type(input)});
    node.signature = signature_of(node, operands);
    if (!node.writes.empty()) {
      TensorType& type = graph_.values[node.result()].type;
      type = {type.dtype, type.requires_grad, operands[0].type.offset, operands[0].type.sizes,
              operands[0].type.strides};
      return append(std::move(node)), true;
    }
    const std::shared_ptr<const Inferred> inferred = shapes_.infer(node, operands);
    if (inferred == nullptr || inferred->results.size() != node.outputs.size()) return false;
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const std::optional<TensorType>& found = inferred->results[i].type;
      if (node.outputs[i] != kNoValue && (!found || found->sizes != expected[i])) return false;
    }
    node.is_view = true;
    for (size_t i = 0; const Inferred::Result& result : inferred->results) {
      const ValueId output = node.outputs[i++];
      if (output == kNoValue || !result.type) continue;
      TensorType& type = graph_.values[output].type;
      const int64_t offset = result.type->offset + (result.view_of ? operands[*result.view_of].type.offset : 0);
      type = {type.dtype, type.requires_grad, offset, result.type->sizes, result.type->strides};
      node.is_view &= result.view_of.has_value();
    }
    return append(std::move(node)), true;
  }

  bool add_divided(const Node& node, const Division& division) {
    if (node.draw && !has_same_draws(node, division)) return false;
    std::vector<at::DimVector> sizes;
    for (size_t i = 0; const ValueId output : node.outputs) {
      const std::optional<Split>& split = division.outputs[i++];
      const TensorType type = output != kNoValue ? whole_.type(output) : TensorType();
      sizes.push_back(split && output != kNoValue ? split->type_of(type, share_).sizes : type.sizes);
    }
    const bool reshapes = is_reshape(whole_, node);
    if (reshapes || node.is("expand") || node.is("expand_as") || node.is("broadcast_to")) {
      const ValueId input =
          reshapes && division.is_partial ? current(node.inputs[0]) : as(node.inputs[0], division.inputs[0]);
      Node local = reshapes ? call_of("aten::reshape", "", node, {input}, {at::IntArrayRef(sizes[0])})
                            : call_of("aten::expand", "", node, {input}, {at::IntArrayRef(sizes[0]), false});
      local.outputs = node.outputs;
      return add_operator(std::move(local), sizes);
    }

    Node local = node;
    for (size_t i = 0; i < node.inputs.size(); ++i) local.inputs[i] = as(node.inputs[i], division.inputs[i]);
    if (const std::optional<int> i = division.addend)
      local.inputs[*i] = exchange(kAddOnce, local.inputs[*i], whole_.type(node.inputs[*i]));
    if (!division.begins.empty()) return add_slices(local, division, sizes);
    if (applies(&node, "dropout")) return add_dropout(local, division.inputs[0].value(), sizes.back());
    if (!node.is("embedding") || !division.is_partial) return add_operator(std::move(local), sizes);
    add_kernel(embedding_kernel(graph_, local, division.inputs[0]), local.inputs, node.result(), node.grad_mode);
    return true;
  }

  // Only our own attention kernel can draw the masks of some heads as it would among all.
  bool has_same_draws(const Node& node, const Division& division) const {
    if (!node.is("scaled_dot_product_attention")) return applies(&node, "dropout") && !hides_write(whole_, node);
    if (node.arguments[4].toDouble() == 0) return true;
    const std::optional<Split>& split = division.outputs[0];
    return split && split->axis == 1 && split->segments.size() == 1 && !node.autocast &&
           std::ranges::count(options_.rules, &match_attention, &NamedRule::match) > 0 &&
           match_attention(matcher_, node);
  }

  bool add_slices(const Node& node, const Division& division, std::span<const at::DimVector> sizes) {
    const Split& split = division.inputs[0].value();
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      Split before{split.axis};
      while (before.size() < division.begins[i]) before.segments.push_back(split.segments[before.segments.size()]);
      Node slice = call_of("aten::narrow", "", node, {node.inputs[0]},
                           {split.axis, before.size_of(share_), sizes[i][split.axis]});
      slice.outputs = {node.outputs[i]};
      ABSL_CHECK(add_operator(std::move(slice), sizes.subspan(i, 1)));
    }
    return true;
  }

  // Every rank draws the whole mask, as the dropout of ones, and multiplies by its part.
  bool add_dropout(const Node& node, const Split& split, const at::DimVector& sizes) {
    TensorType type = whole_.type(node.result());
    type.requires_grad = false;
    type.offset = 0;
    const ValueId x = node.inputs[0];
    Node ones = call_of("aten::new_ones", "", node, {x}, {at::IntArrayRef(type.sizes), {}, {}, {}, {}});
    Node mask = call_of("aten::dropout", "", node, {add_value(type, x)}, {node.arguments[1], node.arguments[2]});
    ones.outputs = mask.inputs;
    ones.signature = Digest(node.signature).add("ones").value();
    ones.grad_mode = false;
    mask.outputs = {add_value(type, x)};
    mask.draw = node.draw;
    mask.signature = Digest(node.signature).add("mask").value();
    const ValueId factors = mask.outputs[0];
    append(std::move(ones));
    append(std::move(mask));

    // In 16 bits the mask's factors are rounded, so it only says which elements stay.
    const auto add_part = [&](Node step, at::ScalarType dtype, bool requires_grad) {
      step.outputs = {add_value({dtype, requires_grad}, x)};
      graph_.splits[step.outputs[0]] = split;
      ABSL_CHECK(add_operator(step, {&sizes, 1}));
      return step.outputs[0];
    };
    const ValueId stays =
        add_part(call_of("aten::gt", "Scalar", node, {exchange(kCut, factors, type, split)}, {0}), at::kBool, false);
    const ValueId left = add_part(call_of("aten::mul", "Tensor", node, {x, stays}, {}), type.dtype,
                                  whole_.type(node.result()).requires_grad);
    const double probability = node.arguments[1].toDouble();
    Node scaled = call_of("aten::mul", "Scalar", node, {left}, {probability < 1 ? 1 / (1 - probability) : 0});
    scaled.outputs = {node.result()};
    return add_operator(std::move(scaled), {&sizes, 1});
  }

  // A function runs whole, and sees the whole gradient. Its backward names the values that it reads.
  void add_function(const Node& node) {
    Node same = node;
    auto function = std::make_shared<RecordedFunction>(*node.function);
    absl::flat_hash_map<ValueId, ValueId> names;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const TensorType& type = whole_.type(node.inputs[i]);
      const bool gets_gradient = i >= node.outputs.size() && i < node.outputs.size() + function->input_gradients.size();
      same.inputs[i] = as(node.inputs[i], std::nullopt);
      if (gets_gradient) same.inputs[i] = exchange(kGradientOnce, same.inputs[i], type);
      names[node.inputs[i]] = same.inputs[i];
    }
    const auto rename = [&](ValueId& value) { value = names.contains(value) ? names[value] : value; };
    for (Node& step : function->backward) std::ranges::for_each(step.inputs, rename);
    std::ranges::for_each(function->input_gradients, rename);
    same.function = std::move(function);
    builder_.append(std::move(same));
    for (const ValueId output : node.outputs) stand_ins_[output] = exchange(kSumGradient, output, whole_.type(output));
  }

  Graph& graph_;
  GraphBuilder builder_;
  const Graph whole_;
  const PassOptions& options_;
  Share share_;
  Matcher matcher_;
  SplitFlow flow_;
  ShapeInference shapes_;
  int region_ = kNoRegion;
  absl::flat_hash_map<ValueId, ValueId> stand_ins_;
  // This has the other forms in which each value exists so far.
  std::map<ValueId, std::vector<std::pair<std::optional<Split>, ValueId>>> forms_;
  absl::flat_hash_map<std::tuple<ValueId, at::ScalarType, bool>, ValueId> casts_;
};

}  // namespace

void distribute(Graph& graph, const PassOptions& options) {
  if (options.tensor_parallel.share.count > 1) Distributor(graph, options).run();
}

std::set<std::string> whole_operators(const Graph& graph) {
  const auto is_gathered = [&](ValueId value) {
    return graph.producer(value) != nullptr && graph.producer(value)->name() == kAllGather.name;
  };
  const auto is_part = [&](ValueId value) { return graph.splits.contains(value); };
  std::set<std::string> names;
  for (const Node& node : graph.nodes) {
    if (std::ranges::any_of(node.inputs, is_gathered) && std::ranges::none_of(node.inputs, is_part) &&
        !node.name().starts_with("split::")) {
      names.insert(node.recorded_name());
    }
  }
  return names;
}

}  // namespace pipewright
