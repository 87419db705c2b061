#pragma once

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <string>

#include "pipewright/world.h"

namespace pipewright::testing {

// An empty folder, the same on every rank. Making it and destroying it are collective.
class SharedFolder {
 public:
  SharedFolder() {
    std::string name = std::filesystem::temp_directory_path() / "pipewright-test-XXXXXX";
    path_ = world_.all_gather(world_.rank() == 0 ? mkdtemp(name.data()) : "").front();
  }
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;
  ~SharedFolder() {
    world_.barrier();
    if (world_.rank() == 0) std::filesystem::remove_all(path_);
  }

  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

  // Runs `change` on rank 0 while the others wait.
  void alone(const std::function<void()>& change) const {
    world_.barrier();
    if (world_.rank() == 0) change();
    world_.barrier();
  }

 private:
  World world_ = World::join();
  std::filesystem::path path_;
};

}  // namespace pipewright::testing
