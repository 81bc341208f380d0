// Dense MLA on all of the processor's threads.
#pragma once

#include "core/kernel.h"
#include "core/problems.h"
#include "cpu/routines.h"

namespace latentia::cpu {

void run_mla(const core::MlaProblem& problem, const core::Launch& launch, const Routines& routines);

}  // namespace latentia::cpu
