// Chooses a kernel from a back end's list.
#pragma once

#include <string_view>

#include "core/kernel.h"
#include "runtime/backend.h"

namespace latentia::runtime {

inline bool has_rows(const core::MlaProblem& problem) {
  return problem.batch > 0 && problem.tokens > 0 && problem.heads > 0;
}

// The one that expects to be fastest. If none serves the problem, the error gives each one's reason.
const core::MlaKernel& best_kernel(const core::MlaProblem& problem, const Target& target);

// `argument` is where the caller gave the name.
const core::MlaKernel& named_kernel(std::string_view name, const char* argument, const core::MlaProblem& problem,
                                    const Target& target);

}  // namespace latentia::runtime
