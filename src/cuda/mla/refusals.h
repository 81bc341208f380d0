// What the Hopper MLA kernels do not serve.
#pragma once

#include <string>

#include "core/kernel.h"

namespace latentia::gpu {

// The reason, naming the argument at fault; empty if there is none.
std::string hopper_refusal(const core::MlaProblem& problem, const core::Device& device);
std::string hopper_refusal(const core::SparseMlaProblem& problem, const core::Device& device);

}  // namespace latentia::gpu
