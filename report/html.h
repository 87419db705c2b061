// This file renders a plan as one web page, with no scripts and nothing to fetch.
#pragma once

#include <string>

#include "proto/plan.pb.h"
#include "proto/run.pb.h"

namespace pipewright {

// With `measured`, which may be null, each prediction has its measurement beside it.
std::string html_report(const proto::Plan& plan, const proto::Run* measured);

}  // namespace pipewright
