// Each attention operator's checks, from its public arguments to a call that is ready to run.
#pragma once

#include "latentia/mla.h"
#include "latentia/sparse_mla.h"
#include "runtime/attention.h"

namespace latentia::runtime {

AttentionCall<core::MlaProblem> checked_call(Purpose purpose, const MlaInputs& inputs, const Results& results,
                                             const MlaOptions& options);
AttentionCall<core::SparseMlaProblem> checked_call(Purpose purpose, const SparseMlaInputs& inputs,
                                                   const Results& results, const SparseMlaOptions& options);

}  // namespace latentia::runtime
