#include "scheduler/picture.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <cmath>

namespace pipewright {

Picture picture_of(const Simulation& simulation) {
  Picture picture{.length = simulation.step_time};
  for (const Simulation::Rank& rank : simulation.ranks) {
    picture.rows.push_back({absl::StrCat("rank ", picture.rows.size()), rank.timeline});
  }
  return picture;
}

std::optional<std::string> to_text(const Picture& picture, int columns) {
  // At this scale every action has room for its name and a space.
  double columns_per_time = 0;
  size_t margin = 0;
  const auto name = [](const Action& action) { return absl::StrCat(action.microbatch); };
  for (const Picture::Row& row : picture.rows) {
    margin = std::max(margin, row.label.size() + 2);
    for (const auto& [action, start, finish] : row.actions) {
      if (finish > start) columns_per_time = std::max(columns_per_time, (name(action).size() + 2) / (finish - start));
    }
  }
  std::string text;
  for (const Picture::Row& row : picture.rows) {
    std::string line;
    for (const auto& [action, start, finish] : row.actions) {
      if (margin + finish * columns_per_time > columns) return std::nullopt;
      if (finish == start) continue;
      line.resize(std::lround(start * columns_per_time), ' ');
      absl::StrAppend(&line, std::string(1, "FBIW"[static_cast<int>(action.kind)]), name(action));
      line.resize(std::lround(finish * columns_per_time) - 1, '-');
    }
    absl::StrAppendFormat(&text, "%-*s%s\n", margin, row.label, line);
  }
  return text;
}

}  // namespace pipewright
