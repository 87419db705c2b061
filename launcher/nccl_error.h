// c10d throws one type for all that goes wrong with NCCL. An NcclError tells the causes apart by c10d's text, and adds
// the remedy.
#pragma once

#include <cstdint>
#include <string_view>

#include "pipewright/error.h"

namespace pipewright {

class NcclError : public Error {
 public:
  // Only a local error is surely this rank's own. The others may be effects of another rank's failure.
  enum class Kind : uint8_t { kTimeout, kRemote, kSystem, kLocal };

  NcclError(Kind kind, std::string_view detail);
  static NcclError from_c10d(std::string_view text);

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace pipewright
