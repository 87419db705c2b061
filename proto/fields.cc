#include "proto/fields.h"

#include <absl/log/absl_check.h>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <limits>

#include "proto/nearest.h"
#include "proto/vocabulary.h"

namespace pipewright::proto {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::Message;
using google::protobuf::TextFormat;
using Field = google::protobuf::FieldDescriptor;

std::vector<std::string> field_names(const Descriptor& type) {
  std::vector<std::string> names;
  for (int i = 0; i < type.field_count(); ++i) names.emplace_back(type.field(i)->name());
  return names;
}

const Field* find_field(const Descriptor& type, std::string_view key) {
  for (int i = 0; i < type.field_count(); ++i) {
    if (same_name(type.field(i)->name(), key)) return type.field(i);
  }
  return nullptr;
}

[[noreturn]] void refuse_key(const Descriptor& type, std::string_view key) {
  const std::vector<std::string> fields = field_names(type);
  std::vector<std::string> known = fields;
  if (type.containing_type() == nullptr) std::ranges::move(other_keys(), std::back_inserter(known));
  const std::optional<std::string> meant = nearest(key, known);
  throw Error(
      absl::StrCat("unknown key ", quote(key), ". ",
                   meant ? "Did you mean " + *meant + "?" : "The keys are " + absl::StrJoin(fields, ", ") + "."));
}

[[noreturn]] void refuse_value(const Field& field, std::string_view needed, std::string_view value) {
  throw Error(absl::StrCat(field.name(), " must be ", needed, ", not ", quote(value), "."));
}

// Also accepts 4.0 and 1e3, which is how some JSON writers spell a whole number.
template <class Integer>
Integer to_integer(const Field& field, std::string_view value) {
  constexpr double kLargestExact = 0x1p53;
  Integer result = 0;
  if (absl::SimpleAtoi(value, &result)) return result;
  double real = 0;
  if (!absl::SimpleAtod(value, &real) || real != std::trunc(real)) refuse_value(field, "a whole number", value);
  if (std::abs(real) < kLargestExact && absl::SimpleAtoi(absl::StrCat(static_cast<int64_t>(real)), &result))
    return result;
  refuse_value(field, real < 0 ? "0 or more" : absl::StrCat("at most ", std::numeric_limits<Integer>::max()), value);
}

int to_enum(const Field& field, std::string_view value) {
  const auto& type = *field.enum_type();
  std::vector<std::string> names;
  for (int i = 0; i < type.value_count(); ++i) {
    names.push_back(absl::AsciiStrToLower(type.value(i)->name()));
    if (same_name(names.back(), unalias_value(field.name(), value))) return type.value(i)->number();
  }
  refuse_value(field, absl::StrJoin(names, " or "), value);
}

void set_scalar(Message& message, const Field& field, std::string_view value) {
  ABSL_CHECK(!field.is_repeated()) << field.name();
  const auto& reflection = *message.GetReflection();
  switch (field.cpp_type()) {
    case Field::CPPTYPE_INT32:
      return reflection.SetInt32(&message, &field, to_integer<int32_t>(field, value));
    case Field::CPPTYPE_INT64:
      return reflection.SetInt64(&message, &field, to_integer<int64_t>(field, value));
    case Field::CPPTYPE_UINT32:
      return reflection.SetUInt32(&message, &field, to_integer<uint32_t>(field, value));
    case Field::CPPTYPE_UINT64:
      return reflection.SetUInt64(&message, &field, to_integer<uint64_t>(field, value));
    case Field::CPPTYPE_FLOAT:
      if (float real = 0; absl::SimpleAtof(value, &real)) return reflection.SetFloat(&message, &field, real);
      refuse_value(field, "a number such as 0.5", value);
    case Field::CPPTYPE_DOUBLE:
      if (double real = 0; absl::SimpleAtod(value, &real)) return reflection.SetDouble(&message, &field, real);
      refuse_value(field, "a number such as 0.5", value);
    case Field::CPPTYPE_BOOL:
      if (bool flag = false; absl::SimpleAtob(value, &flag)) return reflection.SetBool(&message, &field, flag);
      refuse_value(field, "true or false", value);
    case Field::CPPTYPE_ENUM:
      return reflection.SetEnumValue(&message, &field, to_enum(field, value));
    case Field::CPPTYPE_STRING:
      return reflection.SetString(&message, &field, std::string(value));
    case Field::CPPTYPE_MESSAGE:
      ABSL_CHECK(false) << field.name();
  }
}

// Expands "head:1" to { module: "head" partition: 1 }.
Settings members_in_order(const Field& field, const Setting& setting) {
  const std::vector<std::string> names = field_names(*field.message_type());
  const std::vector<std::string> values = absl::StrSplit(setting.value, ':');
  if (values.size() != names.size())
    refuse_value(field, absl::AsciiStrToUpper(absl::StrJoin(names, ":")), setting.value);
  Settings members;
  for (size_t i = 0; i < names.size(); ++i) members.push_back({names[i], setting.line, values[i]});
  return members;
}

std::string printed(const Message& message, const Field& field) {
  std::string text;
  TextFormat::PrintFieldValueToString(message, &field, -1, &text);
  return text;
}

void apply_unlocated(const Setting& setting, Message& message) {
  const Descriptor& type = *message.GetDescriptor();
  const auto& reflection = *message.GetReflection();
  const std::string_view value = absl::StripAsciiWhitespace(setting.value);
  const Field* field = find_field(type, unalias_key(setting.key));
  if (field == nullptr) {
    if (type.containing_type() == nullptr && !setting.is_group && is_unused_feature(setting.key, value)) return;
    refuse_key(type, setting.key);
  }

  if (field->message_type() != nullptr) {
    Message& part =
        field->is_repeated() ? *reflection.AddMessage(&message, field) : *reflection.MutableMessage(&message, field);
    for (const Setting& member : setting.is_group ? setting.members : members_in_order(*field, setting)) {
      apply(member, part);
    }
    return;
  }

  if (setting.is_group) throw Error(absl::StrCat(field->name(), " takes one value, not a group in braces."));
  const bool was_set = reflection.HasField(message, field);
  if (was_set && field->name() == "skip_rewrites")  // The field is a list, kept as one string.
    return reflection.SetString(&message, field, absl::StrCat(reflection.GetString(message, field), "+", value));
  const std::string before = printed(message, *field);
  set_scalar(message, *field, value);
  if (const std::string after = printed(message, *field); was_set && after != before) {
    throw Error(absl::StrCat(field->name(), " is given twice, as ", before, " and as ", after, ". Keep one."));
  }
}

}  // namespace

void apply(const Setting& setting, Message& message) {
  try {
    apply_unlocated(setting, message);
  } catch (const SettingError&) {
    throw;
  } catch (const Error& error) {
    throw SettingError(setting.line, error.what());
  }
}

}  // namespace pipewright::proto
