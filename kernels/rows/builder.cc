#include "kernels/rows/builder.h"

#include <absl/log/absl_check.h>

#include <algorithm>
#include <set>

namespace pipewright::kernels::rows {

int Row::width() const {
  int width = 0;
  for (const Piece piece : pieces) width += piece.width;
  return width;
}

Row Row::constant(double number) const { return builder->constant(number); }

Row Row::slice(int begin, int end) const {
  Row part{builder};
  for (int start = 0; const auto [instruction, width] : pieces) {
    const int first = std::max(begin - start, 0);
    const int count = std::min(end - start, width) - first;
    if (count > 0) part.pieces.push_back({builder->narrow(instruction, first, count), count});
    start += width;
  }
  return part;
}

Row Row::then(const Row& rest) const {
  Row joined = *this;
  joined.pieces.insert(joined.pieces.end(), rest.pieces.begin(), rest.pieces.end());
  return joined;
}

Row Row::broadcast(int width) const {
  if (this->width() == width) return *this;
  ABSL_CHECK_EQ(this->width(), 1);
  return {builder, {{pieces.front().instruction, width}}};
}

Row Row::sum() const {
  Row total = constant(0);
  for (const Piece piece : pieces) total = total + builder->reduce(Op::kSum, piece);
  return total;
}

Row Row::mean() const { return sum() / width(); }

Row Row::largest() const {
  Row most = builder->reduce(Op::kLargest, pieces.front());
  for (const Piece piece : std::span(pieces).subspan(1)) {
    const Row own = builder->reduce(Op::kLargest, piece);
    most = most.apply(Op::kLess, own).select(own, most);
  }
  return most;
}

Row Row::rounded(Dtype dtype) const {
  return dtype == Dtype::kFloat ? *this : apply(dtype == Dtype::kHalf ? Op::kRoundToHalf : Op::kRoundToBFloat16);
}

Row Row::apply(Op op) const { return builder->apply(op, {*this}); }
Row Row::apply(Op op, const Row& second) const { return builder->apply(op, {*this, second}); }
Row Row::select(const Row& if_true, const Row& if_false) const {
  return builder->apply(Op::kSelect, {*this, if_true, if_false});
}

Row Builder::load(Port port) {
  program_.inputs.push_back(port);
  const int slot = static_cast<int>(program_.inputs.size()) - 1;
  return {this, {{add({.op = Op::kLoad, .width = port.width, .slot = slot}), port.width}}};
}

void Builder::store(Port port, const Row& row) {
  const int slot = static_cast<int>(program_.outputs.size());
  program_.outputs.push_back(port);
  for (int column = 0; const auto [instruction, width] : row.broadcast(port.width).pieces) {
    add({Op::kStore, width, {instruction, -1, -1}, slot, column});
    column += width;
  }
}

Row Builder::constant(double number) {
  return {this, {{add({.op = Op::kConstant, .width = 1, .number = static_cast<float>(number)}), 1}}};
}

Row Builder::mask(int seed, double probability, int width) {
  return {this,
          {{add({.op = Op::kMask, .width = width, .slot = seed, .number = static_cast<float>(probability)}), width}}};
}

int Builder::add(const Instruction& instruction) {
  const auto [entry, is_new] = made_.try_emplace(instruction, program_.code.size());
  if (is_new) program_.code.push_back(instruction);
  return entry->second;
}

// Only what changes no result is simplified, so x * 0 stays.
int Builder::add_arithmetic(Instruction instruction) {
  const Op op = instruction.op;
  auto& [a, b, c] = instruction.operand_slots;
  const auto is = [&](int operand, float number) {
    return program_.code[operand].op == Op::kConstant && program_.code[operand].number == number;
  };
  if (op == Op::kAdd || op == Op::kMul) {
    if (a > b) std::swap(a, b);
    if (is(a, op == Op::kAdd ? 0 : 1)) return b;
    if (is(b, op == Op::kAdd ? 0 : 1)) return a;
  }
  if (op == Op::kRoundToBFloat16 || op == Op::kRoundToHalf) {
    const Instruction& source = program_.code[a];
    const Dtype dtype = op == Op::kRoundToHalf ? Dtype::kHalf : Dtype::kBFloat16;
    if (source.op == op || (source.op == Op::kLoad && program_.inputs[source.slot].dtype == dtype)) return a;
  }
  instruction.width = 1;
  for (const int operand : instruction.operands())
    instruction.width = std::max(instruction.width, program_.code[operand].width);
  return add(instruction);
}

int Builder::narrow(int instruction, int column, int width) {
  Instruction part = program_.code[instruction];
  if (part.width == 1 || part.width == width) return instruction;
  if (part.op == Op::kLoad || part.op == Op::kMask) {
    part.column += column;
    part.width = width;
    return add(part);
  }
  if (const auto found = narrowed_.find({instruction, column, width}); found != narrowed_.end()) return found->second;
  for (int& operand : part.operands()) operand = narrow(operand, column, width);
  return narrowed_[{instruction, column, width}] = add_arithmetic(part);
}

Row Builder::apply(Op op, std::initializer_list<Row> operands) {
  const int width = std::ranges::max(operands, {}, &Row::width).width();
  std::set<int> ends;
  for (const Row& operand : operands) {
    for (int end = 0; const Row::Piece piece : operand.broadcast(width).pieces) ends.insert(end += piece.width);
  }
  Row result{this};
  for (int begin = 0; const int end : ends) {
    Instruction instruction{op};
    for (int position = 0; const Row& operand : operands)
      instruction.operand_slots[position++] = operand.broadcast(width).slice(begin, end).pieces.front().instruction;
    result.pieces.push_back({add_arithmetic(instruction), end - begin});
    begin = end;
  }
  return result;
}

Row Builder::reduce(Op op, Row::Piece piece) {
  if (program_.code[piece.instruction].width > 1) return {this, {{add({op, 1, {piece.instruction, -1, -1}}), 1}}};
  const Row number{this, {{piece.instruction, 1}}};
  return op == Op::kSum ? number * piece.width : number;
}

// Each value is computed just before its first use, so that few are held at once.
Program Builder::finish() const {
  Program program{program_.inputs, program_.outputs};
  std::vector<int> places(program_.code.size(), -1);
  const auto place = [&](const auto& recurse, int index) -> int {
    if (places[index] >= 0) return places[index];
    Instruction instruction = program_.code[index];
    for (int& operand : instruction.operands()) operand = recurse(recurse, operand);
    program.code.push_back(instruction);
    return places[index] = static_cast<int>(program.code.size()) - 1;
  };
  for (int index = 0; index < std::ssize(places); ++index) {
    if (program_.code[index].op == Op::kStore) place(place, index);
  }
  return program;
}

}  // namespace pipewright::kernels::rows
