// This file escapes a user's text for HTML or SVG.
#pragma once

#include <string>
#include <string_view>

namespace pipewright {

// The result is safe between tags and in a quoted attribute. Control characters and bytes that are not UTF-8 become
// U+FFFD.
std::string escape_markup(std::string_view text);

}  // namespace pipewright
