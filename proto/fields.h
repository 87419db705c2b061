// Settings are applied by reflection, so a new field or enum value in config.proto needs no code here.
#pragma once

#include <google/protobuf/message.h>

#include "proto/settings.h"

namespace pipewright::proto {

// Sets the field that `setting` names, or appends to it if it is repeated. A field that is itself a message takes a
// group, or its members' values in order with colons between them: assign=head:1.
//
// Giving a field a second, different value is an Error.
void apply(const Setting& setting, google::protobuf::Message& message);

}  // namespace pipewright::proto
