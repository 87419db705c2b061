// The GPU's row kernels are plain C++ that also runs on a CPU. All their arithmetic and indexing is here; a back end
// only spreads the work. A kernel is called once for each row, by a team of threads that share the row's columns:
//
//   team.first(), team.step()    give this thread's columns.
//   team.sum(x), team.max(x)     reduce over the team. Every thread must call them, and gets the result.
#pragma once

#include <c10/macros/Macros.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cmath>
#include <cstdint>
#include <variant>

#include "kernels/cpu/settings.h"

namespace pipewright::kernels::gpu {

// Floats views contiguous numbers of any of three types as floats. Its pointer may be null.
struct Floats {
  enum class Type : uint8_t { kFloat, kBFloat16, kHalf };
  void* data = nullptr;
  Type type = Type::kFloat;

  C10_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  C10_HOST_DEVICE float operator[](int64_t i) const {
    if (type == Type::kFloat) return static_cast<const float*>(data)[i];
    if (type == Type::kBFloat16) return static_cast<const c10::BFloat16*>(data)[i];
    return static_cast<const c10::Half*>(data)[i];
  }
  C10_HOST_DEVICE void set(int64_t i, float value) const {
    if (type == Type::kFloat) static_cast<float*>(data)[i] = value;
    if (type == Type::kBFloat16) static_cast<c10::BFloat16*>(data)[i] = value;
    if (type == Type::kHalf) static_cast<c10::Half*>(data)[i] = value;
  }
};

// Rows arranges `count` elements in rows of `width`, of which the last may be short.
struct Rows {
  int64_t count;
  int64_t width;

  C10_HOST_DEVICE int64_t size() const { return (count + width - 1) / width; }

  // Calls `visit(element, column)` for this thread's part of a row.
  template <class Team, class Visit>
  C10_HOST_DEVICE void each(int64_t row, const Team& team, Visit visit) const {
    for (int64_t column = team.first(); column < width && row * width + column < count; column += team.step())
      visit(row * width + column, column);
  }
  template <class Team, class Term>
  C10_HOST_DEVICE float sum(int64_t row, const Team& team, Term term) const {
    float total = 0;
    each(row, team, [&](int64_t i, int64_t column) { total += term(i, column); });
    return team.sum(total);
  }
};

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

// A Mask gives the factor by which dropout multiplies element `i`. It draws from SplitMix64, so that no mask is stored.
struct Mask {
  uint64_t seed = 0;
  float probability = 0;

  C10_HOST_DEVICE float operator[](int64_t i) const {
    if (probability == 0) return 1;
    const float uniform = static_cast<float>(split_mix(seed, i) >> 40) / (1 << 24);
    return uniform < probability ? 0 : 1 / (1 - probability);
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
    rows.each(row, team, [&](int64_t i, int64_t column) {
      const ValueAndSlope result = activation(kind, x[i] + (bias ? bias[column] : 0));
      y.set(i, (dy ? dy[i] * result.slope : result.value) * (gate ? gate[i] : 1));
      if (dgate) dgate.set(i, dy[i] * result.value);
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
    rows.each(row, team, [&](int64_t i, int64_t) { y.set(i, x[i] * mask[i] + (residual ? residual[i] : 0)); });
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
    const auto input = [&](int64_t i, int64_t) { return x[i] * mask[i] + residual[i]; };
    const float mean = norm.centered ? rows.sum(row, team, input) / width : 0;
    const float squares = rows.sum(row, team, [&](int64_t i, int64_t column) {
      const float deviation = input(i, column) - mean;
      return deviation * deviation;
    });
    const float inverse = 1 / sqrtf(squares / width + norm.epsilon);
    if (team.first() == 0) inverses.set(row, inverse);
    rows.each(row, team, [&](int64_t i, int64_t column) {
      const float value = (input(i, column) - mean) * inverse;
      normed.set(i, value);
      y.set(i, value * weight[column] + (bias ? bias[column] : 0));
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
    const auto gradient = [&](int64_t i, int64_t column) { return dy[i] * weight[column]; };
    const float mean = norm.centered ? rows.sum(row, team, gradient) / width : 0;
    const float along =
        rows.sum(row, team, [&](int64_t i, int64_t column) { return gradient(i, column) * normed[i]; }) / width;
    rows.each(row, team, [&](int64_t i, int64_t column) {
      const float value = (gradient(i, column) - mean - normed[i] * along) * inverses[row];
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
      return rows.each(row, team, [&](int64_t i, int64_t) { logits.set(i, 0); });
    }
    float top = -INFINITY;
    rows.each(row, team, [&](int64_t i, int64_t) { top = fmaxf(top, logits[i]); });
    top = team.max(top);
    const float log_total = logf(rows.sum(row, team, [&](int64_t i, int64_t) { return expf(logits[i] - top); }));
    rows.each(row, team, [&](int64_t i, int64_t column) {
      const float log_share = logits[i] - top - log_total;
      if (column == label) losses.set(row, -log_share);
      logits.set(i, expf(log_share) - (column == label ? 1.0F : 0.0F));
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
    const float total = rows.sum(row, team, [&](int64_t i, int64_t) {
      const float value = gradients[i] * factor;
      if (factor != 1) gradients.set(i, value);
      return value * value;
    });
    if (team.first() == 0) squares.set(row, total);
  }
};

using RowKernel = std::variant<Activate, Drop, AddNorm, AddNormBackward, CrossEntropy, ScaleAndSquare>;

}  // namespace pipewright::kernels::gpu
