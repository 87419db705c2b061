#include "proto/nearest.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace pipewright::proto {
namespace {

// Computes the Levenshtein distance by Wagner and Fischer's table, one row at a time, in O(|a| |b|).
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j + 1] + 1, diagonal + (letter != b[j])});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

}  // namespace

std::optional<std::string> nearest(std::string_view typed, std::span<const std::string> names) {
  const std::string word = absl::AsciiStrToLower(typed);
  std::optional<std::string> best;
  size_t least = 0;
  for (const std::string& name : names) {
    const size_t distance = edit_distance(word, name);
    const bool close = 2 * distance <= word.size() || (word.size() >= 3 && absl::StrContains(name, word));
    if (close && (!best || distance < least)) {
      best = name;
      least = distance;
    }
  }
  return best;
}

}  // namespace pipewright::proto
