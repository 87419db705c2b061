#include "partitioner/names.h"

#include <absl/container/flat_hash_set.h>

#include "proto/nearest.h"

namespace pipewright {

std::vector<std::string_view> paths_above(std::string_view path) {
  std::vector<std::string_view> paths = {path};
  for (size_t dot; (dot = paths.back().rfind('.')) != std::string_view::npos;) paths.push_back(path.substr(0, dot));
  return paths;
}

std::string_view module_of(const proto::Trace& trace, const proto::Trace::Operator& op) {
  const auto& names = trace.parameters(op.uses(0).parameter()).names();
  return op.module().empty() && !names.empty() ? names[0] : op.module();
}

std::optional<std::string> nearest_path(const proto::Trace& trace, std::string_view path) {
  absl::flat_hash_set<std::string_view> seen;
  std::vector<std::string> paths;
  for (const proto::Trace::Parameter& parameter : trace.parameters()) {
    for (const std::string& name : parameter.names()) {
      for (const std::string_view above : paths_above(name)) {
        if (seen.insert(above).second) paths.emplace_back(above);
      }
    }
  }
  return proto::nearest(path, paths);
}

}  // namespace pipewright
