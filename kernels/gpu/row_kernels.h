// The GPU's row kernels are plain C++ that also runs on a CPU. All their arithmetic and indexing is here; a back end
// only spreads the work. A kernel is called once for each row, by a team of threads that share the row's packs:
//
//   team.first(), team.step()    give this thread's packs.
//   team.sum(x), team.max(x)     reduce over the team. Every thread must call them, and gets the result.
#pragma once

#include <c10/macros/Macros.h>

#include <cmath>
#include <cstdint>
#include <variant>

#include "kernels/cpu/settings.h"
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

struct ValueAndSlope {
  float value;
  float slope;
};

C10_HOST_DEVICE inline ValueAndSlope activation(Activation kind, float x) {
  if (kind == Activation::kSilu) {
    const float gate = 1 / (1 + expf(-x));
    return {x * gate, gate * (1 + x * (1 - gate))};
  }
  if (kind == Activation::kGelu) {
    const float below = 0.5F * (1 + erff(x * 0.70710678F));
    return {x * below, below + x * 0.39894228F * expf(-0.5F * x * x)};
  }
  const float bent = tanhf(0.79788456F * x * (1 + 0.044715F * x * x));
  return {0.5F * x * (1 + bent),
          0.5F * (1 + bent) + 0.5F * x * (1 - bent * bent) * 0.79788456F * (1 + 3 * 0.044715F * x * x)};
}

// A Mask gives the factors by which dropout multiplies elements. It draws from SplitMix64, so that no mask is stored.
struct Mask {
  uint64_t seed = 0;
  float probability = 0;

  C10_HOST_DEVICE Pack operator[](Span i) const {
    if (probability == 0) return 1;
    const float kept = 1 / (1 - probability);
    return Pack::of([&](int lane) {
      const float uniform = static_cast<float>(split_mix(seed, i.first + lane) >> 40) / (1 << 24);
      return uniform < probability ? 0 : kept;
    });
  }
};

// Computes y = activation(x + bias) * gate. With `dy`, it gives the gradients instead: y is that of x, and dgate the
// gate's.
struct Activate {
  Rows rows;
  Activation kind;
  Floats x, bias, gate, y, dy, dgate;

  template <class Team>
  C10_HOST_DEVICE void operator()(int64_t row, const Team& team) const {
    rows.each(row, team, [&](Span i, Span columns) {
      const Pack input = x[i] + (bias ? bias[columns] : 0);
      Pack value, slope;
      each_lane([&](int lane) {
        const ValueAndSlope result = activation(kind, input[lane]);
        value.lanes[lane] = result.value;
        slope.lanes[lane] = result.slope;
      });
      const Pack gradient = dy ? dy[i] : 0;
      if (dgate) dgate.set(i, gradient * value);
      y.set(i, (dy ? gradient * slope : value) * (gate ? gate[i] : 1));
    });
  }
};

// Computes y = dropout(x) + residual.
struct Drop {
  Rows rows;
  Mask mask;
  Floats x, residual, y;

  template <class Team>
  C10_HOST_DEVICE void operator()(int64_t row, const Team& team) const {
    rows.each(row, team, [&](Span i, Span) { y.set(i, x[i] * mask[i] + (residual ? residual[i] : 0)); });
  }
};

// Computes y = norm(dropout(x) + residual) * weight + bias. It keeps the norm's own result, and one over each row's
// deviation.
struct AddNorm {
  Rows rows;
  Mask mask;
  Norm norm;
  Floats x, residual, weight, bias, y, normed, inverses;

  template <class Team>
  C10_HOST_DEVICE void operator()(int64_t row, const Team& team) const {
    const auto width = static_cast<float>(rows.width);
    const auto input = [&](Span i, Span) { return x[i] * mask[i] + residual[i]; };
    const float mean = norm.centered ? rows.sum(row, team, input) / width : 0;
    const float squares = rows.sum(row, team, [&](Span i, Span columns) {
      const Pack deviation = input(i, columns) - mean;
      return deviation * deviation;
    });
    const float inverse = 1 / sqrtf(squares / width + norm.epsilon);
    if (team.first() == 0) inverses.set(row, inverse);
    rows.each(row, team, [&](Span i, Span columns) {
      const Pack value = (input(i, columns) - mean) * inverse;
      normed.set(i, value);
      y.set(i, value * weight[columns] + (bias ? bias[columns] : 0));
    });
  }
};

struct AddNormBackward {
  Rows rows;
  Mask mask;
  Norm norm;
  Floats dy, weight, normed, inverses, dx, dresidual;

  template <class Team>
  C10_HOST_DEVICE void operator()(int64_t row, const Team& team) const {
    const auto width = static_cast<float>(rows.width);
    const auto gradient = [&](Span i, Span columns) { return dy[i] * weight[columns]; };
    const float mean = norm.centered ? rows.sum(row, team, gradient) / width : 0;
    const float along =
        rows.sum(row, team, [&](Span i, Span columns) { return gradient(i, columns) * normed[i]; }) / width;
    rows.each(row, team, [&](Span i, Span columns) {
      const Pack value = (gradient(i, columns) - mean - normed[i] * along) * inverses[row];
      dresidual.set(i, value);
      dx.set(i, value * mask[i]);
    });
  }
};

// Gives each row's loss, and turns its logits into their gradient. A label that is no class gives NaN.
struct CrossEntropy {
  Rows rows;
  Floats logits, losses;
  const int64_t* labels;
  int64_t ignored_label;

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
      logits.set(i, gradient);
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

using RowKernel = std::variant<Activate, Drop, AddNorm, AddNormBackward, CrossEntropy, ScaleAndSquare>;

}  // namespace pipewright::kernels::gpu
