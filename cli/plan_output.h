// These functions print what `pipewright plan` has found. `chosen` is one of the options.
#pragma once

#include <span>

#include "partitioner/layout_search.h"

namespace pipewright::cli {

void print_text(std::span<const Option> options, const Option& chosen);
void print_json(std::span<const Option> options, const Option& chosen);

}  // namespace pipewright::cli
