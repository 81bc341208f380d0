// Runs an attention call on all of the processor's threads.
#pragma once

#include "core/attention.h"
#include "core/kernel.h"
#include "core/problems.h"
#include "core/sparse.h"
#include "cpu/attention.h"
#include "cpu/routines.h"

namespace latentia::cpu {

void run(const core::MlaProblem& problem, const core::Launch& launch, const Routines& routines);
void run(const core::SparseMlaProblem& problem, const core::Launch& launch, const Routines& routines);
void run(const core::AttentionProblem& problem, const core::Launch& launch, const Routines& routines);

// What all of those call, each with its own keys.
void run(const Attention& attention, const KeySource& keys, const core::Launch& launch, const Routines& routines);

}  // namespace latentia::cpu
