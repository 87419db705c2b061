#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <cstdint>
#include <limits>
#include <optional>

#include "proto/settings.h"

namespace pipewright::proto {
namespace {

namespace io = google::protobuf::io;
using io::Tokenizer;

// The reader accepts this grammar:
//   fields = { key [":"] (value | "[" value { "," value } "]") ["," | ";"] }
//   value  = "{" fields "}" | "<" fields ">" | strings | ["-"] (number | word)
class Reader : io::ErrorCollector {
 public:
  explicit Reader(std::string_view text)
      : stream_(text.data(), static_cast<int>(text.size())), tokens_(&stream_, this) {
    tokens_.set_comment_style(Tokenizer::SH_COMMENT_STYLE);
    tokens_.set_allow_f_after_float(true);
  }

  Settings read() {
    advance();
    Settings settings = fields(accept("{") ? "}" : "", 0);
    if (!at(Tokenizer::TYPE_END)) expected("the end of the config");
    return settings;
  }

 private:
  // An empty `closer` stands for the end of the text.
  Settings fields(std::string_view closer, int depth) {
    if (depth > kMaxNesting) throw SettingError(line(), "the text is nested too deeply to be a config.");
    Settings settings;
    while (!accept(closer)) {
      if (at(Tokenizer::TYPE_END)) expected(quote(closer));
      if (!at(Tokenizer::TYPE_IDENTIFIER) && !at(Tokenizer::TYPE_STRING)) expected("a key");
      const std::string key = word();
      if (!accept(":") && token() != "{" && token() != "<" && token() != "[") expected("\":\" after " + quote(key));
      if (accept("[")) {
        while (!accept("]")) {
          value(key, depth, settings);
          if (!accept(",") && token() != "]") expected("\",\" or \"]\"");
        }
      } else {
        value(key, depth, settings);
      }
      if (!accept(",")) accept(";");
    }
    return settings;
  }

  void value(const std::string& key, int depth, Settings& settings) {
    if (accept("None") || accept("null")) return;
    Setting setting{key, line()};
    if (token() == "{" || token() == "<") {
      setting.is_group = true;
      setting.members = fields(word() == "{" ? "}" : ">", depth + 1);
    } else if (at(Tokenizer::TYPE_STRING)) {
      while (at(Tokenizer::TYPE_STRING)) setting.value += word();
    } else {
      if (token() == "-" || token() == "+") setting.value = word();
      if (at(Tokenizer::TYPE_SYMBOL) || at(Tokenizer::TYPE_END)) expected("a value for " + quote(key));
      setting.value += word();
    }
    settings.push_back(std::move(setting));
  }

  // Consumes one token. Returns a string without its quotes, and a number in decimal.
  std::string word() {
    std::string text;
    uint64_t number = 0;
    if (at(Tokenizer::TYPE_STRING)) {
      Tokenizer::ParseString(token(), &text);
    } else if (token().size() > 1 && token()[0] == '0' && absl::ascii_isdigit(token()[1])) {
      throw SettingError(line(), absl::StrCat(quote(token()), " would be read as octal. Leave out the leading 0."));
    } else if (at(Tokenizer::TYPE_INTEGER) &&
               Tokenizer::ParseInteger(token(), std::numeric_limits<uint64_t>::max(), &number)) {
      text = absl::StrCat(number);
    } else {
      text = token();
      if (at(Tokenizer::TYPE_FLOAT) && (text.ends_with('f') || text.ends_with('F'))) text.pop_back();
    }
    advance();
    return text;
  }

  bool accept(std::string_view text) {
    if (token() != text) return false;
    advance();
    return true;
  }

  void advance() {
    tokens_.Next();
    if (error_) throw *error_;
  }

  void RecordError(int line, io::ColumnNumber, absl::string_view message) override {
    if (!error_) error_.emplace(line + 1, absl::StrCat(message, " Text values go in quotes."));
  }

  [[noreturn]] void expected(std::string_view what) const {
    const std::string found = at(Tokenizer::TYPE_END) ? "the end of the text" : quote(token());
    throw SettingError(line(), absl::StrCat("expected ", what, ", but found ", found,
                                            ". Write it like partitions: 2 assign { module: \"head\" partition: 1 }."));
  }

  bool at(Tokenizer::TokenType type) const { return tokens_.current().type == type; }
  const std::string& token() const { return tokens_.current().text; }
  int line() const { return tokens_.current().line + 1; }

  io::ArrayInputStream stream_;
  Tokenizer tokens_;
  std::optional<SettingError> error_;
};

}  // namespace

Settings read_text_format(std::string_view text) { return Reader(text).read(); }

}  // namespace pipewright::proto
