// These functions write the results of planning to the config's `report_dir`. Each throws an Error if it cannot.
#pragma once

#include <filesystem>
#include <string_view>

#include "proto/config.pb.h"
#include "proto/plan.pb.h"
#include "proto/trace.pb.h"

namespace pipewright {

// Makes the folder if it is not there.
std::filesystem::path report_folder(const proto::Config& config);

// The two texts show the graph that was planned for, before and after the passes.
void report_graphs(const proto::Config& config, std::string_view recorded, std::string_view optimized);
void report_trace(const proto::Config& config, const proto::Trace& trace);
void report_plan(const proto::Config& config, const proto::Plan& plan);

}  // namespace pipewright
