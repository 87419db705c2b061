#include "kernels/rows/program.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>

namespace pipewright::kernels::rows {

std::string_view name_of(Op op) {
  constexpr std::string_view kNames[] = {"load",        "constant", "mask", "store", "sum",           "largest",
                                         "to_bfloat16", "to_half",  "sqrt", "rsqrt", "exp",           "log",
                                         "tanh",        "sigmoid",  "erf",  "sin",   "cos",           "add",
                                         "sub",         "mul",      "div",  "less",  "less_or_equal", "select"};
  static_assert(std::size(kNames) == static_cast<size_t>(Op::kSelect) + 1);
  return kNames[static_cast<size_t>(op)];
}

std::span<const int> Instruction::operands() const {
  return {operand_slots.begin(), std::ranges::find(operand_slots, -1)};
}

std::span<int> Instruction::operands() { return {operand_slots.begin(), std::ranges::find(operand_slots, -1)}; }

bool Program::reads(int input) const {
  return std::ranges::any_of(code, [&](const Instruction& one) { return one.op == Op::kLoad && one.slot == input; });
}

bool Program::has_reduction() const { return std::ranges::any_of(code, &Instruction::is_reduction); }

int Program::widest() const { return code.empty() ? 1 : std::ranges::max(code, {}, &Instruction::width).width; }

std::string Program::to_string() const {
  std::string text;
  for (const auto& [kind, ports] : {std::pair("input", &inputs), std::pair("output", &outputs)}) {
    for (const auto& [dtype, width, rows] : *ports) {
      absl::StrAppend(&text, kind, " ", std::array{"Float", "BFloat16", "Half"}[static_cast<int>(dtype)], "[", width,
                      "]", std::array{"", " repeated", " shared"}[static_cast<int>(rows)], "\n");
    }
  }
  for (int index = 0; const Instruction& one : code) {
    absl::StrAppend(&text, "%", index++, one.width > 1 ? absl::StrCat("[", one.width, "]") : "", " = ",
                    name_of(one.op));
    if (one.op == Op::kLoad || one.op == Op::kMask || one.op == Op::kStore)
      absl::StrAppend(&text, " ", one.slot, one.column > 0 ? absl::StrCat("+", one.column) : "");
    if (one.op == Op::kConstant || one.op == Op::kMask) absl::StrAppendFormat(&text, " %.9g", one.number);
    for (const int operand : one.operands()) absl::StrAppend(&text, " %", operand);
    text += "\n";
  }
  return text;
}

}  // namespace pipewright::kernels::rows
