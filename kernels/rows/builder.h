// A Builder turns arithmetic on rows into a program.
//
// A Row is a list of pieces, laid end to end. So a join costs nothing, and a slice is pushed through the arithmetic
// until it is only the first column of a load. Equal instructions are made once, and unused ones are dropped.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>

#include "kernels/rows/program.h"

namespace pipewright::kernels::rows {

class Builder;

struct Row {
  // The instruction has the piece's width, or is one number that is repeated.
  struct Piece {
    int instruction;
    int width;
    bool operator==(const Piece&) const = default;
  };

  int width() const;
  Row constant(double number) const;
  Row slice(int begin, int end) const;
  Row then(const Row& rest) const;
  // The row must have width 1 or this width.
  Row broadcast(int width) const;
  Row sum() const;
  Row mean() const;
  Row largest() const;
  Row rounded(Dtype dtype) const;
  // Applies an operator that works on each element, with this as its first operand.
  Row apply(Op op) const;
  Row apply(Op op, const Row& second) const;
  Row select(const Row& if_true, const Row& if_false) const;

  bool operator==(const Row&) const = default;

  Builder* builder = nullptr;
  absl::InlinedVector<Piece, 2> pieces;
};

inline Row operator+(const Row& a, const Row& b) { return a.apply(Op::kAdd, b); }
inline Row operator-(const Row& a, const Row& b) { return a.apply(Op::kSub, b); }
inline Row operator*(const Row& a, const Row& b) { return a.apply(Op::kMul, b); }
inline Row operator/(const Row& a, const Row& b) { return a.apply(Op::kDiv, b); }
inline Row operator+(const Row& a, double b) { return a + a.constant(b); }
inline Row operator-(double a, const Row& b) { return b.constant(a) - b; }
inline Row operator*(const Row& a, double b) { return a * a.constant(b); }
inline Row operator/(const Row& a, double b) { return a / a.constant(b); }

class Builder {
 public:
  Builder() = default;
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  // These two add a port.
  Row load(Port port);
  void store(Port port, const Row& row);

  Row constant(double number);
  Row mask(int seed, double probability, int width);

  Program finish() const;

 private:
  friend struct Row;

  int add(const Instruction& instruction);
  int add_arithmetic(Instruction instruction);
  // Returns the instruction that gives some columns of another.
  int narrow(int instruction, int column, int width);
  Row apply(Op op, std::initializer_list<Row> operands);
  Row reduce(Op op, Row::Piece piece);

  Program program_;
  absl::flat_hash_map<Instruction, int> made_;
  absl::flat_hash_map<std::array<int, 3>, int> narrowed_;
};

}  // namespace pipewright::kernels::rows
