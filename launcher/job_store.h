// A job's processes use the job store to find each other, show that they are alive, and post the first failure.
//
// A c10d::TCPStore waits for ever for a server that is frozen or cut off. A JobStore's calls do not.
#pragma once

#include <absl/time/time.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launcher/network.h"
#include "pipewright/error.h"

namespace pipewright {

class StoreLost : public Error {
 public:
  StoreLost(const Endpoint& endpoint, bool silent);
  // Returns true if the store did not answer, and false if it closed the connection.
  bool silent() const { return silent_; }

 private:
  bool silent_;
};

// Copies share a connection, and any thread may use one. Every call may throw StoreLost.
class JobStore {
 public:
  // Listens at `endpoint` alone. Port 0 picks a free one.
  static JobStore serve(Endpoint endpoint, absl::Duration patience);
  // Returns nothing if no store answers within a few seconds, or within `patience` if its server is frozen.
  static std::optional<JobStore> connect(const Endpoint& endpoint, absl::Duration patience);

  const Endpoint& endpoint() const { return endpoint_; }
  absl::Duration patience() const { return patience_; }
  // Returns a view of the same store that puts `prefix` before every key that does not start with a slash.
  JobStore under(const std::string& prefix) const;
  // Opens a separate connection, for calls that block.
  c10::intrusive_ptr<c10d::Store> open_store() const;

  void set(const std::string& key, const std::string& value) const;
  // Sets the key unless it has a value, and returns the value that it has then.
  std::string claim(const std::string& key, const std::string& value) const;
  // Returns an empty string if the key has no value.
  std::string get(const std::string& key) const;
  // Returns the values of the keys `stem`0, `stem`1 and so on.
  std::vector<std::string> get_all(const std::string& stem, int count) const;

 private:
  JobStore(c10::intrusive_ptr<c10d::Store> store, Endpoint endpoint, absl::Duration patience)
      : store_(std::move(store)), endpoint_(std::move(endpoint)), patience_(patience) {}

  template <class Call>
  auto ask(Call call) const;
  std::string full(const std::string& key) const { return key.starts_with('/') ? key : prefix_ + key; }

  c10::intrusive_ptr<c10d::Store> store_;
  Endpoint endpoint_;
  absl::Duration patience_;
  std::string prefix_;
  // Once one call has timed out, no other call waits.
  std::shared_ptr<std::atomic<bool>> silent_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace pipewright
