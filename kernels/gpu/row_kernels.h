// These two GPU kernels work in place, on rows of any length, so they are no row programs. They are plain C++ that also
// runs on a CPU; a back end only spreads the work.
// A kernel is called once for each row, by a team of threads that share the row's packs:
//
//   team.first(), team.step()    give this thread's packs.
//   team.sum(x), team.max(x)     reduce over the team. Every thread must call them, and gets the result.
#pragma once

#include <c10/macros/Macros.h>

#include <cmath>
#include <cstdint>
#include <variant>

#include "kernels/gpu/packs.h"

namespace pipewright::kernels::gpu {

// Rows arranges `count` elements in rows of `width`, of which the last may be short. A row is cut into packs where
// memory is aligned, so at any width only its first and last pack can be short:
//
//   width 21, skew 0    |00000000|00000000|00000 111|11111111|11111111|11 222222|22222222|2222222
struct Rows {
  int64_t count;
  int64_t width;
  int skew = 0;  // The packs are aligned in arrays that have this Floats::skew(). Any other array is only slower.

  C10_HOST_DEVICE int64_t size() const { return (count + width - 1) / width; }

  // Calls `visit(elements, columns)` with the two spans of each pack in this thread's part of a row.
  template <class Team, class Visit>
  C10_HOST_DEVICE void each(int64_t row, const Team& team, Visit visit) const {
    const int64_t start = row * width;
    const int64_t length = count - start < width ? count - start : width;
    for (int64_t cut = team.first() * kLanes - (start + skew) % kLanes; cut < length; cut += team.step() * kLanes) {
      const int64_t column = cut < 0 ? 0 : cut;
      const auto size = static_cast<int>((cut + kLanes < length ? cut + kLanes : length) - column);
      visit(Span{start + column, size}, Span{column, size});
    }
  }

  // Combines `result` with each number in the packs that `term(elements, columns)` gives this thread.
  template <class Team, class Term, class Combine>
  C10_HOST_DEVICE float fold(int64_t row, const Team& team, Term term, float result, Combine combine) const {
    each(row, team, [&](Span i, Span columns) {
      const Pack terms = term(i, columns);
      each_lane([&](int lane) { result = lane < i.size ? combine(result, terms[lane]) : result; });
    });
    return result;
  }
  template <class Team, class Term>
  C10_HOST_DEVICE float sum(int64_t row, const Team& team, Term term) const {
    return team.sum(fold(row, team, term, 0, [](float a, float b) { return a + b; }));
  }
  template <class Team, class Term>
  C10_HOST_DEVICE float max(int64_t row, const Team& team, Term term) const {
    return team.max(fold(row, team, term, -INFINITY, [](float a, float b) { return fmaxf(a, b); }));
  }
};

C10_HOST_DEVICE inline Pack exponentials(const Pack& x) {
  return Pack::of([&](int lane) { return expf(x[lane]); });
}

// Gives each row's loss, and turns its logits into their gradient times `gain`. A label that is no class gives NaN.
struct CrossEntropy {
  Rows rows;
  Floats logits, losses;
  const int64_t* labels;
  int64_t ignored_label;
  float gain;

  template <class Team>
  C10_HOST_DEVICE void operator()(int64_t row, const Team& team) const {
    const int64_t label = labels[row];
    if (label == ignored_label || label < 0 || label >= rows.width) {
      if (team.first() == 0) losses.set(row, label == ignored_label ? 0 : NAN);
      return rows.each(row, team, [&](Span i, Span) { logits.set(i, 0); });
    }
    const float top = rows.max(row, team, [&](Span i, Span) { return logits[i]; });
    const float log_total = logf(rows.sum(row, team, [&](Span i, Span) { return exponentials(logits[i] - top); }));
    rows.each(row, team, [&](Span i, Span columns) {
      const Pack log_shares = logits[i] - top - log_total;
      Pack gradient = exponentials(log_shares);
      if (columns.first <= label && label < columns.first + columns.size) {
        each_lane([&](int lane) {
          if (columns.first + lane != label) return;
          losses.set(row, -log_shares[lane]);
          gradient.lanes[lane] -= 1;
        });
      }
      logits.set(i, gradient * gain);
    });
  }
};

// Multiplies gradients by `factor`, and gives each row's sum of squares.
struct ScaleAndSquare {
  Rows rows;
  float factor;
  Floats gradients, squares;

  template <class Team>
  C10_HOST_DEVICE void operator()(int64_t row, const Team& team) const {
    const float total = rows.sum(row, team, [&](Span i, Span) {
      const Pack value = gradients[i] * factor;
      if (factor != 1) gradients.set(i, value);
      return value * value;
    });
    if (team.first() == 0) squares.set(row, total);
  }
};

using RowKernel = std::variant<CrossEntropy, ScaleAndSquare>;

}  // namespace pipewright::kernels::gpu
