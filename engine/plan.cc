#include "pipewright/plan.h"

#include <absl/strings/str_cat.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "partitioner/placement.h"
#include "partitioner/planner.h"
#include "pipewright/error.h"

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

void Plan::save(const std::filesystem::path& file) const {
  std::string text;
  ABSL_CHECK(google::protobuf::TextFormat::PrintToString(*message_, &text));
  std::ofstream out(file);
  out << text << std::flush;
  if (!out) throw Error(absl::StrCat("cannot write the plan to ", file.string(), ": ", std::strerror(errno), "."));
}

}  // namespace pipewright
