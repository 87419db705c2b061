#include "engine/loss/part.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstring>

#include "engine/transport/collectives.h"

namespace pipewright {
namespace {

using Number = proto::LossPart::Number;

at::Tensor join_rows(const Spread& spread, std::span<const Portion> shares, const at::TensorOptions& like) {
  std::vector<at::Tensor> blocks;
  for (const auto& [value, weight] : shares)
    blocks.push_back(value.to(like).unflatten(spread.axis, {spread.blocks, value.size(spread.axis) / spread.blocks}));
  return at::cat(blocks, spread.axis + 1).flatten(spread.axis, spread.axis + 1);
}

at::Tensor reduce(Combiner combiner, const at::Tensor& stacked) {
  switch (combiner.kind) {
    case Combiner::Kind::kNorm:
      return at::linalg_vector_norm(stacked, combiner.order, 0);
    case Combiner::Kind::kLogSumExp:
      return stacked.logsumexp(0);
    case Combiner::Kind::kMax:
      return stacked.amax(0);
    case Combiner::Kind::kMin:
      return stacked.amin(0);
    case Combiner::Kind::kProduct:
      return stacked.prod(0);
    default:
      return stacked.sum(0);
  }
}

void write_shares(std::span<const Portion> shares,
                  google::protobuf::RepeatedPtrField<proto::LossPart::Share>& messages) {
  for (const auto& [value, weight] : shares) {
    proto::LossPart::Share& message = *messages.Add();
    message.set_weight(weight);
    if (!value.defined()) continue;
    const at::Tensor block = for_sending(value.cpu());
    message.set_dtype(static_cast<int>(block.scalar_type()));
    message.mutable_sizes()->Assign(block.sizes().begin(), block.sizes().end());
    message.set_contents(std::string_view(static_cast<const char*>(block.const_data_ptr()), block.nbytes()));
  }
}

std::vector<Portion> read_shares(const google::protobuf::RepeatedPtrField<proto::LossPart::Share>& messages) {
  std::vector<Portion> shares;
  for (const proto::LossPart::Share& message : messages) {
    Portion& share = shares.emplace_back(at::Tensor(), message.weight());
    if (!message.has_dtype()) continue;
    share.value = at::empty(at::DimVector(message.sizes().begin(), message.sizes().end()),
                            static_cast<at::ScalarType>(message.dtype()));
    if (share.value.numel() > 0) std::memcpy(share.value.data_ptr(), message.contents().data(), share.value.nbytes());
  }
  return shares;
}

}  // namespace

at::Tensor combine(const Spread& spread, std::span<const Portion> shares, const at::TensorOptions& like) {
  if (spread.has_rows()) return join_rows(spread, shares, like);
  const bool is_mean = spread.is_same() || spread.combiner.kind == Combiner::Kind::kMean;
  double terms = 0;
  for (const Portion& share : shares) terms += share.weight;
  const at::ScalarType dtype = like.dtype().toScalarType();
  std::vector<at::Tensor> values;
  for (const auto& [value, weight] : shares) {
    if (!value.defined() || (is_mean && weight == 0)) continue;
    values.push_back(value.to(like.dtype(at::promote_types(dtype, at::kDouble))));
    if (is_mean) values.back() = values.back() * (weight / terms);
  }
  if (values.empty()) return at::zeros(shares.front().value.sizes(), like);
  const at::Tensor total = reduce(spread.combiner, at::stack(values));
  return (at::isIntegralType(dtype, /*includeBool=*/true) ? total.round() : total).to(dtype);
}

double combine(const NumberShare& own, std::span<const NumberShare> all) {
  const auto any_is = [&](NumberShare::Role role) { return std::ranges::count(all, role, &NumberShare::role) > 0; };
  const auto all_are = [&](auto... roles) {
    return std::ranges::all_of(all, [&](const NumberShare& one) { return ((one.role == roles) || ...); });
  };
  const bool differs = std::ranges::count(all, own.value, &NumberShare::value) < std::ssize(all);
  // Where others' numbers grow with the rows, one that does not is a count of zero that the program has raised.
  const bool grows = any_is(Number::ADDS) || any_is(Number::RECIPROCAL_ADDS);
  const auto sum_of = [&](auto map) {
    double sum = 0;
    for (const NumberShare& share : all) sum += grows && share.is_fixed ? 0 : map(share.value);
    return sum;
  };
  if (any_is(Number::ADDS) || all_are(Number::COUNT) || (differs && all_are(Number::COUNT, Number::DIVISOR)))
    return sum_of(std::identity());
  if (grows || all_are(Number::RECIPROCAL_OF_COUNT)) return 1 / sum_of([](double value) { return 1 / value; });
  return own.value;
}

Part Part::from_message(const proto::LossPart& message) {
  Part part{message.form(),
            message.rows(),
            message.items(),
            {},
            read_shares(message.known_totals()),
            read_shares(message.totals()),
            message.is_apart()};
  for (const Number& number : message.numbers())
    part.numbers.push_back({number.value(), number.role(), number.is_fixed()});
  return part;
}

proto::LossPart Part::to_message() const {
  proto::LossPart message;
  message.set_form(form);
  message.set_rows(rows);
  message.set_items(items);
  message.set_is_apart(is_apart);
  for (const auto& [value, role, is_fixed] : numbers) {
    Number& number = *message.add_numbers();
    number.set_value(value);
    number.set_role(role);
    number.set_is_fixed(is_fixed);
  }
  write_shares(known_totals, *message.mutable_known_totals());
  write_shares(totals, *message.mutable_totals());
  return message;
}

double weight_of_loss(const Part& part, const Ledger& ledger) {
  int64_t own = 0;
  int64_t all = 0;
  for (const Part* other : ledger) {
    own += part.joins(*other) ? other->weight() : 0;
    all += other->weight();
  }
  return static_cast<double>(own) / static_cast<double>(all);
}

}  // namespace pipewright
