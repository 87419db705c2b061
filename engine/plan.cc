#include "pipewright/plan.h"

#include <absl/strings/str_cat.h>

#include <algorithm>

#include "partitioner/placement.h"
#include "partitioner/table.h"
#include "pipewright/error.h"
#include "proto/files.h"

namespace pipewright {

Plan::Plan(const proto::Plan& message) : message_(std::make_shared<proto::Plan>(message)) {}

std::vector<int> Plan::partitions_of(std::string_view parameter) const {
  for (int i = 0; i < message_->parameters_size(); ++i) {
    const auto& names = message_->parameters(i).names();
    if (std::ranges::find(names, parameter) != names.end()) return Placement(*message_).holders(i);
  }
  throw Error(
      absl::StrCat("the plan has no parameter '", parameter, "'. Use a name from the module's named_parameters()."));
}

std::string Plan::to_string() const { return pipewright::to_string(*message_); }

void Plan::save(const std::filesystem::path& file) const { proto::save(*message_, file); }

}  // namespace pipewright
