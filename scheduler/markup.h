// Putting a user's text into HTML or SVG.
#pragma once

#include <string>
#include <string_view>

namespace pipewright {

// Safe between tags and in a quoted attribute. Control characters and bytes that are not UTF-8 become U+FFFD.
std::string escape_markup(std::string_view text);

}  // namespace pipewright
