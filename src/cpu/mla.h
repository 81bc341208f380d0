// MLA on all of the processor's threads.
#pragma once

#include "core/kernel.h"
#include "core/problems.h"
#include "core/sparse.h"
#include "cpu/attention.h"
#include "cpu/routines.h"

namespace latentia::cpu {

void run_mla(const core::MlaProblem& problem, const core::Launch& launch, const Routines& routines);
void run_mla(const core::SparseMlaProblem& problem, const core::Launch& launch, const Routines& routines);

// What both of those call, each with its own keys.
void run_attention(const Attention& attention, const KeySource& keys, const core::Launch& launch,
                   const Routines& routines);

}  // namespace latentia::cpu
