#include <absl/container/btree_set.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <string_view>

#include "scheduler/markup.h"
#include "scheduler/picture.h"

namespace pipewright {
namespace {

// These lengths are in pixels.
constexpr int kLeft = 70;
constexpr int kPlot = 900;
constexpr int kRight = 30;
constexpr int kTop = 34;
constexpr int kBottom = 58;
constexpr double kDigit = 6.2;

constexpr size_t kMostBoxes = 10'000;

// kLooks is indexed by Action::Kind. A schedule has whole backwards or split ones, so those share a colour.
struct Look {
  std::string_view name;
  int hue;
  int lightness;
};
constexpr Look kLooks[] = {
    {"forward", 212, 72}, {"backward", 24, 66}, {"input backward", 24, 66}, {"weight backward", 150, 74}};
constexpr std::string_view kChoreColour = "#a9b0b8";
// The ink is readable on white and on black.
constexpr std::string_view kInk = "#768390";

// `depth` runs from 0 for a rank's first stage to 1 for its last.
std::string colour(Action::Kind kind, double depth) {
  const Look& look = kLooks[static_cast<int>(kind)];
  return absl::StrFormat("hsl(%d,%d%%,%.0f%%)", look.hue, kind == Action::Kind::kBackwardWeights ? 48 : 85,
                         look.lightness + 4 - 20 * depth);
}

class Drawing {
 public:
  explicit Drawing(const Picture& picture)
      : picture_(picture), pitch_(std::clamp<int>(900 / (picture.rows.size() + 1), 14, 30)), length_(picture.length) {
    size_t actions = 0;
    for (const Picture::Row& row : picture.rows) {
      actions += row.actions.size();
      for (const TimedAction& action : row.actions) length_ = std::max(length_, action.finish);
      for (const Picture::Chore& chore : row.chores) length_ = std::max(length_, chore.finish);
    }
    if (length_ < 1e-300) length_ = 1;
    one_by_one_ = actions <= std::min(kMostBoxes, kPlot * picture.rows.size());
  }

  std::string draw() && {
    const int bottom = kTop + pitch_ * static_cast<int>(picture_.rows.size());
    add(R"(<svg xmlns="http://www.w3.org/2000/svg" role="img" width="%1$d" height="%2$d" viewBox="0 0 %1$d %2$d" )"
        R"(font-family="system-ui,sans-serif" font-size="12" fill="%3$s">)",
        kLeft + kPlot + kRight, bottom + kBottom, kInk);
    add(R"(<text x="%d" y="18" font-size="14" font-weight="600">%s</text>)", kLeft, escape_markup(picture_.title));
    draw_axis(bottom);
    for (size_t row = 0; row < picture_.rows.size(); ++row) draw_row(picture_.rows[row], kTop + pitch_ * row);
    draw_legend(bottom + 36);
    add("</svg>");
    return std::move(svg_);
  }

 private:
  template <class... Arguments>
  void add(const absl::FormatSpec<Arguments...>& format, const Arguments&... arguments) {
    absl::StrAppendFormat(&svg_, format, arguments...);
    svg_ += '\n';
  }

  double x_of(double time) const { return kLeft + kPlot * (time / length_); }
  std::string label(double time) const { return absl::StrFormat("%.4g%s", time, escape_markup(picture_.unit)); }

  void draw_axis(int bottom) {
    const double decade = std::pow(10, std::floor(std::log10(length_ / 2)));
    const double step = decade * (length_ > 12 * decade ? 2 : length_ > 5 * decade ? 1 : 0.5);
    for (int tick = 0; tick * step <= length_ * 1.001; ++tick) {
      const double x = x_of(tick * step);
      add(R"(<path d="M%.1f %dV%d" stroke="%s" opacity=".3"/>)", x, kTop - 4, bottom + 2, kInk);
      add(R"(<text x="%.1f" y="%d" text-anchor="middle">%s</text>)", x, bottom + 17, label(tick * step));
    }
  }

  void draw_box(double start, double finish, int y, std::string_view fill, std::string_view name) {
    const double width = x_of(finish) - x_of(start);
    add(R"(<rect x="%.2f" y="%d" width="%.2f" height="%d" fill="%s"><title>%s: %s to %s</title></rect>)", x_of(start),
        y, width - std::min(1.0, width / 5), pitch_ - 3, fill, name, label(start), label(finish));
  }

  void draw_caption(double start, double finish, int y, std::string_view text) {
    if (x_of(finish) - x_of(start) < kDigit * text.size() + 2) return;
    add(R"(<text x="%.1f" y="%d" font-size="11" text-anchor="middle" fill="#111" pointer-events="none">%s</text>)",
        x_of((start + finish) / 2) - 0.5, y + pitch_ / 2 + 3, text);
  }

  void draw_row(const Picture::Row& row, int y) {
    add(R"(<text x="%d" y="%d" text-anchor="end">%s</text>)", kLeft - 8, y + pitch_ / 2 + 3, escape_markup(row.label));
    for (const auto& [name, start, finish] : row.chores) {
      if (finish <= start) continue;
      has_chores_ = true;
      draw_box(start, finish, y, kChoreColour, escape_markup(name));
      draw_caption(start, finish, y, escape_markup(name));
    }
    absl::btree_set<int> stages;
    for (const TimedAction& timed : row.actions) {
      stages.insert(timed.action.stage);
      has_kind_[static_cast<int>(timed.action.kind)] = true;
    }
    if (!one_by_one_) return draw_columns(row, y);
    has_shades_ |= stages.size() > 1;
    for (const auto& [action, start, finish] : row.actions) {
      const double depth = std::distance(stages.begin(), stages.find(action.stage)) / std::max(stages.size() - 1., 1.);
      draw_box(start, finish, y, colour(action.kind, depth),
               absl::StrFormat("%s of microbatch %d on stage %d", kLooks[static_cast<int>(action.kind)].name,
                               action.microbatch, action.stage));
      draw_caption(start, finish, y, absl::StrCat(action.microbatch));
    }
  }

  // Draws one broken line for each kind, as thick as the row.
  void draw_columns(const Picture::Row& row, int y) {
    std::array<std::string, std::size(kLooks)> paths;
    const auto column = [&](double time) { return std::lround(x_of(time)); };
    for (const auto& [action, start, finish] : row.actions) {
      if (column(finish) == column(start)) continue;
      absl::StrAppend(&paths[static_cast<int>(action.kind)], "M", column(start), " 0H", column(finish));
    }
    for (size_t kind = 0; kind < paths.size(); ++kind) {
      if (paths[kind].empty()) continue;
      add(R"svg(<path transform="translate(0 %.1f)" stroke="%s" stroke-width="%d" d="%s"/>)svg", y + (pitch_ - 3) / 2.0,
          colour(static_cast<Action::Kind>(kind), 0), pitch_ - 3, paths[kind]);
    }
  }

  void draw_legend(int y) {
    double x = kLeft;
    const auto entry = [&](std::string_view fill, std::string_view name) {
      add(R"(<rect x="%.0f" y="%d" width="12" height="12" fill="%s"/>)", x, y, fill);
      add(R"(<text x="%.0f" y="%d">%s</text>)", x + 17, y + 10, name);
      x += 40 + kDigit * name.size();
    };
    for (size_t kind = 0; kind < has_kind_.size(); ++kind) {
      if (has_kind_[kind]) entry(colour(static_cast<Action::Kind>(kind), 0), kLooks[kind].name);
    }
    if (has_chores_) entry(kChoreColour, "other");
    if (!one_by_one_) return;
    add(R"(<text x="%d" y="%d" text-anchor="end">Numbers are microbatches.%s</text>)", kLeft + kPlot, y + 10,
        has_shades_ ? " A rank's later stages are darker." : "");
  }

  const Picture& picture_;
  int pitch_;  // Rows are this many pixels apart.
  double length_;
  bool one_by_one_;
  // These members record what the legend has to explain.
  std::array<bool, std::size(kLooks)> has_kind_{};
  bool has_chores_ = false;
  bool has_shades_ = false;
  std::string svg_;
};

}  // namespace

std::string to_svg(const Picture& picture) { return Drawing(picture).draw(); }

}  // namespace pipewright
