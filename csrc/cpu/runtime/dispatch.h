// Which of the compiled ISAs this processor can run.
#pragma once

#include <vector>

#include "kernels/abi.h"

namespace hexinfer {

// The fastest comes first, and the portable kernels last.
std::vector<const Kernels*> usable_kernels();

}  // namespace hexinfer
