// These functions work on paths in the module tree, such as "h.0.attn.c_attn.weight".
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "proto/trace.pb.h"

namespace pipewright {

// Returns the path itself, then each module above it except the root.
std::vector<std::string_view> paths_above(std::string_view path);

// Names an operator that uses a parameter by its module, or by the parameter if that belongs to the root.
std::string_view module_of(const proto::Trace& trace, const proto::Trace::Operator& op);

// Returns the path of a parameter, or of a module with one, that `path` may be a misspelling of.
std::optional<std::string> nearest_path(const proto::Trace& trace, std::string_view path);

}  // namespace pipewright
