// The report's frame and style, and the pieces of HTML that its sections share. All arguments are HTML already.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace pipewright {

std::string page(std::string_view title, std::string_view body);

std::string header_row(const std::vector<std::string>& cells);
std::string table_row(const std::vector<std::string>& cells);

// "12.3 ms", or "45 µs" where that would show nothing.
std::string format_duration(double seconds);
// "+4%": how far a measurement is from its prediction. Large misses stand out.
std::string deviation(double measured, double predicted);

}  // namespace pipewright
