#include "engine/launch/environment.h"

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <string_view>

#include "pipewright/error.h"

namespace pipewright {
namespace {

constexpr const char* kRank = "PIPEWRIGHT_RANK";
constexpr const char* kSize = "PIPEWRIGHT_SIZE";
constexpr const char* kLocalRank = "PIPEWRIGHT_LOCAL_RANK";
constexpr const char* kLocalSize = "PIPEWRIGHT_LOCAL_SIZE";
constexpr const char* kStoreHost = "PIPEWRIGHT_STORE_HOST";
constexpr const char* kStorePort = "PIPEWRIGHT_STORE_PORT";
constexpr std::array kVariables = {kRank, kSize, kLocalRank, kLocalSize, kStoreHost, kStorePort};

constexpr std::string_view kRemedy =
    ". Start the job with `pipewright launch`, which sets these variables, or unset them all to run alone.";

bool is_set(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0';
}

std::string text(const char* name) {
  if (!is_set(name)) throw Error(absl::StrCat(name, " is not set, but other PIPEWRIGHT_ variables are", kRemedy));
  return std::getenv(name);
}

int number(const char* name, int least, int most) {
  const std::string value = text(name);
  if (int result = 0; absl::SimpleAtoi(value, &result) && least <= result && result <= most) return result;
  throw Error(absl::StrCat(name, " must be a number from ", least, " to ", most, ", not \"", absl::CHexEscape(value),
                           "\"", kRemedy));
}

}  // namespace

std::optional<RankEnvironment> read_rank_environment() {
  if (std::ranges::none_of(kVariables, is_set)) return std::nullopt;
  const int size = number(kSize, 1, std::numeric_limits<int>::max());
  const int local_size = number(kLocalSize, 1, size);
  return RankEnvironment{
      .rank = number(kRank, 0, size - 1),
      .size = size,
      .local_rank = number(kLocalRank, 0, local_size - 1),
      .local_size = local_size,
      .store_host = text(kStoreHost),
      .store_port = static_cast<uint16_t>(number(kStorePort, 1, std::numeric_limits<uint16_t>::max())),
  };
}

std::vector<std::string> child_environment(const RankEnvironment& rank) {
  std::vector<std::string> entries = {
      absl::StrCat(kRank, "=", rank.rank),
      absl::StrCat(kSize, "=", rank.size),
      absl::StrCat(kLocalRank, "=", rank.local_rank),
      absl::StrCat(kLocalSize, "=", rank.local_size),
      absl::StrCat(kStoreHost, "=", rank.store_host),
      absl::StrCat(kStorePort, "=", rank.store_port),
  };
  for (char** inherited = environ; *inherited != nullptr; ++inherited) {
    const std::string_view entry = *inherited;
    const std::string_view name = entry.substr(0, entry.find('='));
    if (std::ranges::find(kVariables, name) == kVariables.end()) entries.emplace_back(entry);
  }
  return entries;
}

}  // namespace pipewright
