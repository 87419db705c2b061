#include "proto/units.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>

#include <cmath>

namespace pipewright::proto {
namespace {

constexpr std::string_view kPrefixes = "KMGTP";

}  // namespace

std::optional<int64_t> parse_bytes(std::string_view text) {
  const std::string upper = absl::AsciiStrToUpper(absl::StripAsciiWhitespace(text));
  std::string_view rest = upper;
  const bool named_bytes = absl::ConsumeSuffix(&rest, "B");
  const bool named_binary = absl::ConsumeSuffix(&rest, "I");
  const size_t prefix = rest.empty() ? std::string_view::npos : kPrefixes.find(rest.back());
  double unit = 1;
  if (prefix != std::string_view::npos) {
    unit = std::pow(named_bytes && !named_binary ? 1000 : 1024, prefix + 1);
    rest.remove_suffix(1);
  } else if (named_binary) {
    return std::nullopt;
  }
  double number = 0;
  if (!absl::SimpleAtod(rest, &number) || !(number * unit >= 1 && number * unit <= 0x1p60)) return std::nullopt;
  return static_cast<int64_t>(number * unit);
}

std::string format_bytes(int64_t bytes, bool round_up) {
  if (bytes < 1024) return absl::StrFormat("%d B", bytes);
  double number = bytes / 1024.0;
  size_t prefix = 0;
  for (; number >= 1024 && prefix + 1 < kPrefixes.size(); ++prefix) number /= 1024;
  return absl::StrFormat("%.1f %ciB", round_up ? std::ceil(number * 10) / 10 : number, kPrefixes[prefix]);
}

std::string format_seconds(double seconds) {
  return seconds < 1 ? absl::StrFormat("%.1f ms", 1e3 * seconds) : absl::StrFormat("%.2f s", seconds);
}

}  // namespace pipewright::proto
