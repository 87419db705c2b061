#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "report/sections.h"

namespace pipewright {
namespace {

using Loss = proto::Run::Loss;

constexpr double kLeft = 70;
constexpr double kRight = 990;
constexpr double kTop = 10;
constexpr double kBottom = 190;

// Returns how far `value` is on the way from `first` to `last`.
double fraction(double value, double first, double last) {
  return first != last ? (value - first) / (last - first) : 0.5;
}

std::string label(double x, double y, std::string_view anchor, std::string_view text) {
  return absl::StrFormat(R"(<text x="%g" y="%g" text-anchor="%s" fill="#768390" font-size="12">%s</text>)", x, y,
                         anchor, text);
}

std::string chart(const std::vector<Loss>& points) {
  const auto [lowest, highest] = std::ranges::minmax(points, {}, &Loss::loss);
  const auto step_of = [](const Loss& point) { return static_cast<double>(point.step()); };
  std::string path;
  for (const Loss& point : points) {
    absl::StrAppendFormat(
        &path, "%.1f,%.1f ",
        std::lerp(kLeft, kRight, fraction(step_of(point), step_of(points.front()), step_of(points.back()))),
        std::lerp(kBottom, kTop, fraction(point.loss(), lowest.loss(), highest.loss())));
  }
  return absl::StrCat(
      R"(<svg viewBox="0 0 1000 215" role="img" aria-label="The loss at each step">)",
      absl::StrFormat(R"(<path d="M%g %gV%gH%g" fill="none" stroke="#768390"/>)", kLeft, kTop, kBottom, kRight),
      R"(<polyline fill="none" stroke="#5b9bea" stroke-width="1.5" points=")", path, R"("/>)",
      label(kLeft - 6, kTop + 4, "end", absl::StrFormat("%.4g", highest.loss())),
      label(kLeft - 6, kBottom + 4, "end", absl::StrFormat("%.4g", lowest.loss())),
      label(kLeft, kBottom + 18, "start", absl::StrCat("step ", points.front().step())),
      label(kRight, kBottom + 18, "end", absl::StrCat("step ", points.back().step())), "</svg>\n");
}

}  // namespace

std::string loss_section(const proto::Run& run) {
  if (run.losses().empty()) return "";
  std::vector<Loss> finite;
  std::ranges::copy_if(run.losses(), std::back_inserter(finite),
                       [](const Loss& point) { return std::isfinite(point.loss()); });
  const Loss& last = *run.losses().rbegin();
  const int left_out = run.losses_size() - static_cast<int>(finite.size());
  return absl::StrCat("<h2>Loss</h2>\n<p>", absl::StrFormat("At step %d the loss is %.5g.", last.step(), last.loss()),
                      left_out > 0 ? absl::StrCat(" It is not finite at ", left_out, " of the points.") : "", "</p>\n",
                      finite.size() > 1 ? chart(finite) : "");
}

}  // namespace pipewright
