#pragma once

#include <map>
#include <string>

#include "engine/parameters/parameter_store.h"

namespace pipewright {

// Returns the norm of each whole parameter, or of each gradient that there is, under the parameter's first name. The
// call is collective, and follows an agreement.
std::map<std::string, double> parameter_norms(const ParameterStore& store, bool of_gradients);

}  // namespace pipewright
