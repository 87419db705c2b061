// What needs `transformers` is left to the Python package.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace pipewright::cli {

// Returns the command that calls main() of a module of the package, with these arguments.
std::vector<std::string> python_command(std::string_view module, std::span<const std::string> arguments);

// Returns the wait status. What the program prints goes to standard error, so that it cannot spoil a result.
int run_python(std::vector<std::string> command);

// Replaces this process by the command, which finds this program in PIPEWRIGHT_COMMAND.
[[noreturn]] void become_python(std::vector<std::string> command);

}  // namespace pipewright::cli
