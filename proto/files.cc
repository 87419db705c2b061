#include "proto/files.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/json/json.h>
#include <google/protobuf/text_format.h>

#include <optional>
#include <string>

#include "pipewright/error.h"
#include "proto/encoding.h"
#include "proto/file_bytes.h"
#include "proto/validation.h"

namespace pipewright::proto {
namespace {

namespace fs = std::filesystem;
using google::protobuf::Message;

// A kind says what a file should hold, and how to get a good one.
struct Kind {
  std::string_view noun;
  int format;
  std::string_view remedy;
  bool needs_format = true;
};
constexpr Kind kPlan = {"plan", kPlanFormat, "A run with report_dir set writes one, as plan.txtpb."};
constexpr Kind kTrace = {"trace", kTraceFormat, "A run with report_dir set writes one, as trace.pb."};

constexpr Kind kHardware = {"hardware profile", kHardwareFormat, "`pipewright calibrate` writes one.", false};

constexpr size_t kMostMib = 512;

struct FirstError : google::protobuf::io::ErrorCollector {
  void RecordError(int line, int /*column*/, absl::string_view message) override {
    if (!text) text = absl::StrCat(":", line + 1, ": ", absl::StripSuffix(message, "."), ".");
  }
  std::optional<std::string> text;
};

// Returns the first fault, written to follow the file's name.
std::optional<std::string> parse(const std::string& bytes, Message& message, bool skip_unknown_fields) {
  // A binary message never decodes as text, because its `format` is a control byte.
  const std::optional<std::string> text = decode_text(bytes);
  if (!text) {
    if (message.ParseFromString(bytes)) return std::nullopt;
    return ": this is neither text nor a whole binary message.";
  }
  if (absl::StripLeadingAsciiWhitespace(*text).starts_with('{')) {
    const absl::Status status = google::protobuf::json::JsonStringToMessage(
        *text, &message, {.ignore_unknown_fields = skip_unknown_fields, .case_insensitive_enum_parsing = true});
    if (status.ok()) return std::nullopt;
    return absl::StrCat(": ", status.message(), ".");
  }
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.AllowUnknownField(skip_unknown_fields);
  parser.SetRecursionLimit(16);
  if (parser.ParseFromString(*text, &message)) return std::nullopt;
  return error.text.value_or(": this is not Protobuf's text format.");
}

template <class T>
T load(const fs::path& file, const Kind& kind) {
  const std::string bytes = read_file(file, kMostMib, kind.noun, kind.remedy);
  T message;
  const std::optional<std::string> fault = parse(bytes, message, false);
  // A later format explains any field that is unknown here.
  if (fault && parse(bytes, message, true)) message.Clear();
  if (message.format() > kind.format) {
    throw Error(
        absl::StrFormat("%s: this %s has format %d, and this version of Pipewright reads format %d. Upgrade "
                        "Pipewright, or make the file again with this version.",
                        file.string(), kind.noun, message.format(), kind.format));
  }
  if (fault) throw Error(absl::StrFormat("%s%s Is it a %s? %s", file.string(), *fault, kind.noun, kind.remedy));
  if (kind.needs_format && message.format() < 1) {
    throw Error(absl::StrFormat("%s: this is not a %s, or not a whole one: it has no `format`. %s", file.string(),
                                kind.noun, kind.remedy));
  }
  try {
    validate(message);
  } catch (const Error& error) {
    throw Error(absl::StrFormat("%s: %s Correct the %s, or make it again.", file.string(), error.what(), kind.noun));
  }
  return message;
}

}  // namespace

Plan load_plan(const fs::path& file) { return load<Plan>(file, kPlan); }
Trace load_trace(const fs::path& file) { return load<Trace>(file, kTrace); }

Hardware load_hardware(const fs::path& file) {
  Hardware hardware = load<Hardware>(file, kHardware);
  if (hardware.name().empty()) hardware.set_name(file.filename().string());
  return hardware;
}

void save(const Message& message, const fs::path& file) {
  const std::string extension = absl::AsciiStrToLower(file.extension().string());
  std::string bytes;
  bool encoded = false;
  if (extension == ".pb" || extension == ".binpb") {
    encoded = message.SerializeToString(&bytes);
  } else if (extension == ".json") {
    const google::protobuf::json::PrintOptions options{.add_whitespace = true, .preserve_proto_field_names = true};
    encoded = google::protobuf::json::MessageToJsonString(message, &bytes, options).ok();
  } else {
    google::protobuf::TextFormat::Printer printer;
    printer.SetUseShortRepeatedPrimitives(true);
    encoded = printer.PrintToString(message, &bytes);
  }
  if (!encoded) throw Error(absl::StrCat("cannot encode ", file.string(), ". Save it as .txtpb instead."));
  write_file(file, bytes);
}

}  // namespace pipewright::proto
