// Paths in the module tree, such as "h.0.attn.c_attn.weight".
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "proto/trace.pb.h"

namespace pipewright {

// The path itself, then each module above it but the root.
std::vector<std::string_view> paths_above(std::string_view path);

// What to call an operator that uses a parameter: its module, or the parameter if that belongs to the root.
std::string_view module_of(const proto::Trace& trace, const proto::Trace::Operator& op);

// The path of a parameter, or of a module with one, that `path` may be a misspelling of.
std::optional<std::string> nearest_path(const proto::Trace& trace, std::string_view path);

}  // namespace pipewright
