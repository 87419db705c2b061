// This header defines what a batch is, and how it is cut into microbatches.
//
// A batch is a tensor; a torch::data::Example; a tuple, pair, array, vector, map or optional of batches; or a type with
// a member `slice(const Slice&) const` or a free `slice(const T&, const Slice&)`. Numbers and strings in a tuple, pair
// or map reach every microbatch whole. An empty std::optional means that this replica has run out of data.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/data/example.h>

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "pipewright/slice.h"
#include "pipewright/step.h"

namespace pipewright {

// Microbatches holds a batch that is already cut, into pieces of any shapes. Unlike `accumulate`, it keeps the pipeline
// full.
template <class Batch>
struct Microbatches {
  std::vector<Batch> items;
};

// Returns the part of any batch that `part` picks, as in slice_batch(batch, model.replica_slice()).
template <class Batch>
Batch slice_batch(const Batch& batch, const Slice& part);

namespace detail {

template <class T, template <class...> class Template>
inline constexpr bool kIs = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

template <class T>
concept HasMemberHook = requires(const T& batch, const Slice& part) {
  { batch.slice(part) } -> std::convertible_to<T>;
};
template <class T>
concept HasFreeHook = requires(const T& batch, const Slice& part) {
  { slice(batch, part) } -> std::convertible_to<T>;
};
template <class T>
concept Setting = std::is_arithmetic_v<T> || std::is_enum_v<T> || std::is_convertible_v<T, std::string_view>;

template <class T>
T slice_member(const T& member, const Slice& part) {
  if constexpr (Setting<T>) {
    return member;
  } else {
    return slice_batch(member, part);
  }
}

// A BoundMicrobatch binds a microbatch to the step function, so that the engine need not know the type of either.
struct BoundMicrobatch {
  int64_t rows;
  std::function<StepOutput()> step;
  Cuts cuts{};
  bool is_given = false;  // The program made this microbatch itself, as one of Microbatches.
};
// A Cutting says into how many microbatches a batch is cut, and whether each has its rows twice. Only
// `part` of the batch is used.
struct Cutting {
  int microbatches;
  bool twice = false;
  Slice part{0, 1};
};
// A BoundBatch is nullopt if this replica has no batch.
using BoundBatch = std::optional<std::vector<BoundMicrobatch>>;

template <class Batch>
int64_t count_rows(const Batch& batch) {
  return count_rows_by([&](const Slice& part) { slice_batch(batch, part); });
}

template <class Batch, class Step>
BoundMicrobatch bind_microbatch(const Batch& batch, int64_t rows, const Slice& part, bool twice, Step& step) {
  const auto [begin, end] = part.range(rows);
  BoundMicrobatch bound{(end - begin) * (twice ? 2 : 1), nullptr};
  const auto bind = [&](const Slice& watched) {
    bound.step = [microbatch = slice_batch(batch, watched), &step]() mutable {
      using Result = std::remove_cvref_t<decltype(step(microbatch))>;
      static_assert(std::same_as<Result, StepOutput> || std::convertible_to<Result, at::Tensor>,
                    "A step function returns its loss as an at::Tensor, or a pipewright::StepOutput.");
      return StepOutput{step(microbatch)};
    };
  };
  bound.cuts = cut_by(bind, part, twice);
  return bound;
}

template <class Batch, class Step>
BoundBatch bind_batch(const Batch& batch, Cutting cutting, Step& step) {
  if constexpr (kIs<Batch, std::optional>) {
    return batch ? bind_batch(*batch, cutting, step) : std::nullopt;
  } else {
    std::vector<BoundMicrobatch> bound;
    if constexpr (kIs<Batch, Microbatches>) {
      const auto [begin, end] = cutting.part.range(std::ssize(batch.items));
      for (const auto& item : std::span(batch.items).subspan(begin, end - begin)) {
        if (const int64_t rows = count_rows(item))
          bound.emplace_back(bind_microbatch(item, rows, Slice(0, 1), false, step)).is_given = true;
      }
    } else {
      const int64_t rows = count_rows(batch);
      if (cutting.part.count() > 1)
        return bind_batch(slice_batch(batch, cutting.part), {cutting.microbatches, cutting.twice}, step);
      const int count = static_cast<int>(std::min<int64_t>(cutting.microbatches, rows));
      bound.reserve(count);
      for (int i = 0; i < count; ++i)
        bound.push_back(bind_microbatch(batch, rows, Slice(i, count), cutting.twice, step));
    }
    return bound;
  }
}

// This callback cuts a batch, and binds each microbatch to the step function.
using BindBatch = std::function<BoundBatch(Cutting)>;

template <class Batch, class Step>
BindBatch binder(const Batch& batch, Step& step) {
  return [&](Cutting cutting) { return bind_batch(batch, cutting, step); };
}

}  // namespace detail

template <class Batch>
Batch slice_batch(const Batch& batch, const Slice& part) {
  if constexpr (std::same_as<Batch, at::Tensor>) {
    return part(batch);
  } else if constexpr (detail::HasMemberHook<Batch>) {
    return batch.slice(part);
  } else if constexpr (detail::HasFreeHook<Batch>) {
    return slice(batch, part);
  } else if constexpr (detail::kIs<Batch, std::optional>) {
    return batch ? Batch(detail::slice_member(*batch, part)) : batch;
  } else if constexpr (detail::kIs<Batch, torch::data::Example>) {
    if constexpr (requires { batch.target; }) {
      return Batch(slice_batch(batch.data, part), slice_batch(batch.target, part));
    } else {
      return Batch(slice_batch(batch.data, part));
    }
  } else if constexpr (requires { std::tuple_size<Batch>::value; }) {
    return std::apply([&](const auto&... members) { return Batch{detail::slice_member(members, part)...}; }, batch);
  } else if constexpr (detail::kIs<Batch, std::vector>) {
    Batch parts;
    parts.reserve(batch.size());
    for (const auto& member : batch) parts.push_back(slice_batch(member, part));
    return parts;
  } else if constexpr (requires { typename Batch::mapped_type; }) {
    Batch parts;
    for (const auto& [key, member] : batch) parts.emplace(key, detail::slice_member(member, part));
    return parts;
  } else {
    static_assert(sizeof(Batch) == 0,
                  "Pipewright cannot cut this type into microbatches. Give the batch type a member "
                  "`Batch slice(const pipewright::Slice& s) const { return {s(inputs), s(labels)}; }`, or write a free "
                  "`Batch slice(const Batch&, const pipewright::Slice&)` in its namespace.");
  }
}

}  // namespace pipewright
