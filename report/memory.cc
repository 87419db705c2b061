#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <vector>

#include "partitioner/expectations.h"
#include "proto/units.h"
#include "report/page.h"
#include "report/sections.h"

namespace pipewright {
namespace {

using Memory = proto::Plan::Memory;

struct Part {
  std::string_view name;  // The name is also the part's class in the style sheet.
  int64_t (Memory::*bytes)() const;
};
constexpr Part kParts[] = {{"parameters", &Memory::parameters},
                           {"gradients", &Memory::gradients},
                           {"optimizer", &Memory::optimizer},
                           {"known", &Memory::known},
                           {"activations", &Memory::activations}};

// A limit that is further off than this would squeeze the bars out of sight.
constexpr int kFarthestLimit = 4;

std::string bar(const Memory& memory, int64_t measured, int64_t limit, int64_t full) {
  const auto percent = [&](int64_t bytes) { return 100.0 * bytes / full; };
  std::string html = "<div class=\"bar\">";
  for (const auto& [name, bytes] : kParts) {
    absl::StrAppendFormat(&html, R"(<i class="%1$s" style="width:%2$.2f%%" title="%1$s: %3$s"></i>)", name,
                          percent((memory.*bytes)()), proto::format_bytes((memory.*bytes)()));
  }
  for (const auto& [name, bytes] : {std::pair{"measured", measured}, {"limit", limit}}) {
    if (bytes > 0) absl::StrAppendFormat(&html, R"(<b class="%s" style="left:%.2f%%"></b>)", name, percent(bytes));
  }
  return html + "</div>";
}

std::string legend(bool has_measured, bool has_limit) {
  std::string html;
  for (const Part& part : kParts) absl::StrAppendFormat(&html, R"(<i class="key %1$s"></i>%1$s)", part.name);
  if (has_measured) html += R"(<b class="key measured"></b>measured)";
  if (has_limit) html += R"(<b class="key limit"></b>limit)";
  return absl::StrCat("<p>", html, "</p>\n");
}

}  // namespace

std::string memory_section(const proto::Plan& plan, const proto::Run* measured) {
  std::vector<int64_t> peaks(plan.memory_size());
  for (const proto::Run::Rank& rank : (measured ? *measured : proto::Run::default_instance()).ranks()) {
    peaks.at(rank.partition()) = std::max(peaks.at(rank.partition()), rank.peak_bytes());
  }
  int64_t largest = 1;
  for (int i = 0; i < plan.memory_size(); ++i) largest = std::max({largest, peaks[i], peak_bytes(plan.memory(i))});
  const int64_t limit = plan.memory_limit() / kFarthestLimit <= largest ? plan.memory_limit() : 0;

  std::string html = absl::StrFormat(
      "<h2>Memory</h2>\n<p>The peak in one rank's tensors%s. Known values are buffers, ids, masks and labels. %s</p>\n",
      measured && plan.replicas() > 1 ? ", measured on the fullest replica" : "",
      plan.memory_limit() > 0 ? absl::StrCat("The limit is ", proto::format_bytes(plan.memory_limit()), ".") : "");
  std::vector<std::string> heads = {"partition", "predicted", ""};
  if (measured) heads.insert(heads.end() - 1, {"measured", ""});
  absl::StrAppend(&html, "<table class=\"memory\">\n", header_row(heads));
  for (int i = 0; i < plan.memory_size(); ++i) {
    const int64_t predicted = peak_bytes(plan.memory(i));
    std::vector<std::string> cells = {absl::StrCat(i), proto::format_bytes(predicted)};
    if (measured) cells.insert(cells.end(), {proto::format_bytes(peaks[i]), deviation(peaks[i], predicted)});
    cells.push_back(bar(plan.memory(i), peaks[i], limit, std::max(largest, limit)));
    html += table_row(cells);
  }
  return absl::StrCat(html, "</table>\n", legend(measured != nullptr, limit > 0));
}

}  // namespace pipewright
