#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace pipewright {

namespace proto {
class Plan;
}

// Where a model was cut, and how its stages are scheduled.
class Plan {
 public:
  // For the engine. The message is not part of the interface.
  explicit Plan(const proto::Plan& message);

  // The partitions that hold a copy of the parameter with this name, in rising order.
  std::vector<int> partitions_of(std::string_view parameter) const;
  // The table that a person reads.
  std::string to_string() const;
  // For the config's `plan_file`. As JSON if the file is called .json, binary if .pb, and otherwise as Protobuf text.
  void save(const std::filesystem::path& file) const;

 private:
  std::shared_ptr<const proto::Plan> message_;
};

}  // namespace pipewright
