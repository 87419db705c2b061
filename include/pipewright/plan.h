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

// A Plan says where a model was cut, and how its stages are scheduled.
class Plan {
 public:
  // This constructor is for the engine. The message is not part of the interface.
  explicit Plan(const proto::Plan& message);

  // Returns the partitions that hold a copy of the parameter with this name, in rising order.
  std::vector<int> partitions_of(std::string_view parameter) const;
  // Returns the plan as a table for a person to read.
  std::string to_string() const;
  // Saves the plan for the config's `plan_file`. A .json file gets JSON, a .pb file binary, and any other Protobuf
  // text.
  void save(const std::filesystem::path& file) const;

 private:
  std::shared_ptr<const proto::Plan> message_;
};

}  // namespace pipewright
