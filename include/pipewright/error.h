#pragma once

#include <stdexcept>
#include <string>

namespace pipewright {
namespace detail {

// A front in another language sets this once, so that messages name things as its programs do.
inline std::string (*translate_names)(const std::string& message) = nullptr;

inline std::string in_program_names(const std::string& message) {
  return translate_names != nullptr ? translate_names(message) : message;
}

}  // namespace detail

// Pipewright reports every failure as an Error. The message says what went wrong, where, and what to do about it.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message) : std::runtime_error(detail::in_program_names(message)) {}
};

}  // namespace pipewright
