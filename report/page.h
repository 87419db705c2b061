// These functions make the report's frame, style and shared pieces. All arguments are HTML already.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace pipewright {

std::string page(std::string_view title, std::string_view body);

std::string header_row(const std::vector<std::string>& cells);
std::string table_row(const std::vector<std::string>& cells);

// Returns text such as "12.3 ms", or "45 µs" for less than a millisecond.
std::string format_duration(double seconds);
// Returns how far a measurement is from its prediction, such as "+4%". Large misses stand out.
std::string deviation(double measured, double predicted);

}  // namespace pipewright
