#include "report/page.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <cmath>

#include "proto/units.h"

namespace pipewright {
namespace {

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --soft: #768390; --line: #7683904d; }
body { font: 14px/1.5 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.6em; margin: 0; }
h2 { font-size: 1.2em; margin: 2em 0 .4em; }
p { color: var(--soft); margin: .3em 0 .8em; }
svg { max-width: 100%; height: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3em .7em; border-bottom: 1px solid var(--line); text-align: right; vertical-align: top; }
td { white-space: nowrap; }
th { color: var(--soft); font-weight: 600; vertical-align: bottom; }
.parts :is(th, td):first-child { text-align: left; }
.stages, .memory { width: 100%; }
:is(.stages, .memory) :is(th, td):last-child { text-align: left; white-space: normal; overflow-wrap: anywhere; }
.stages td:last-child { width: 45%; }
.memory td:last-child { width: 60%; vertical-align: middle; }
summary { cursor: pointer; }
.module { display: flex; justify-content: space-between; gap: 1em; }
.module small { white-space: nowrap; }
details > :not(summary) { margin-left: 1.1em; }
summary .module { display: inline-flex; width: calc(100% - 1.3em); }
small { color: var(--soft); font-size: .9em; }
.miss { color: #e5534b; font-weight: 600; }
.bar { position: relative; display: flex; height: 16px; }
.bar b { position: absolute; top: -4px; bottom: -4px; }
.key { display: inline-block; height: 12px; margin: 0 .4em -1px 1.2em; }
i.key { width: 12px; }
.key:first-child { margin-left: 0; }
.parameters { background: #5b9bea; }
.gradients { background: #f2955a; }
.optimizer { background: #b392e0; }
.known { background: #a9b0b8; }
.activations { background: #6cc79a; }
.limit { border-left: 2px dashed #e5534b; }
.measured { border-left: 3px solid CanvasText; }
</style>
)";

}  // namespace

std::string page(std::string_view title, std::string_view body) {
  return absl::StrCat(kHead, "<title>", title, "</title>\n<h1>", title, "</h1>\n", body, "</html>\n");
}

std::string header_row(const std::vector<std::string>& cells) {
  return absl::StrCat("<tr><th>", absl::StrJoin(cells, "</th><th>"), "</th></tr>\n");
}

std::string table_row(const std::vector<std::string>& cells) {
  return absl::StrCat("<tr><td>", absl::StrJoin(cells, "</td><td>"), "</td></tr>\n");
}

std::string format_duration(double seconds) {
  return seconds < 1e-3 ? absl::StrFormat("%.0f µs", 1e6 * seconds) : proto::format_seconds(seconds);
}

std::string deviation(double measured, double predicted) {
  constexpr double kLargeMiss = 15;
  if (predicted <= 0) return "";
  const double percent = 100 * (measured / predicted - 1);
  return absl::StrFormat("<small%s>%+.0f%%</small>", std::abs(percent) > kLargeMiss ? " class=\"miss\"" : "", percent);
}

}  // namespace pipewright
