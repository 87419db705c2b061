// These functions load and save traces, plans and hardware profiles. Every failure is an Error that names the file,
// the cause and the remedy.
#pragma once

#include <filesystem>

#include "proto/plan.pb.h"
#include "proto/trace.pb.h"

namespace pipewright::proto {

inline constexpr int kPlanFormat = 1;
inline constexpr int kTraceFormat = 1;
inline constexpr int kHardwareFormat = 1;

// All read the binary message, the text format and JSON. What they return is safe to plan with and to schedule.
Plan load_plan(const std::filesystem::path& file);
Trace load_trace(const std::filesystem::path& file);
Hardware load_hardware(const std::filesystem::path& file);

// Writes binary if the name ends in .pb or .binpb, JSON if it ends in .json, and otherwise the text format.
void save(const google::protobuf::Message& message, const std::filesystem::path& file);

}  // namespace pipewright::proto
