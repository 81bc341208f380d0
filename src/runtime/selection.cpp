#include "runtime/selection.h"

#include <string>

#include "runtime/errors.h"

namespace latentia::runtime {

const core::MlaKernel& best_kernel(const core::MlaProblem& problem, const Target& target) {
  const core::Device& device = target.launch.device;
  const auto kernels = target.backend->mla_kernels();
  const core::MlaKernel* best = nullptr;
  float best_us = core::kInf;
  for (const core::MlaKernel& kernel : kernels) {
    if (!kernel.refusal(problem, device).empty()) continue;
    if (!has_rows(problem)) return kernel;
    const float us = kernel.estimated_us(problem, device);
    if (best == nullptr || us < best_us) {
      best = &kernel;
      best_us = us;
    }
  }
  if (best != nullptr) return *best;

  std::string reasons;
  for (const core::MlaKernel& kernel : kernels) {
    reasons += concatenate("\n  ", kernel.name, ": ", kernel.refusal(problem, device));
  }
  refuse("no ", target.backend->name(), " kernel serves this call:", reasons);
}

const core::MlaKernel& named_kernel(std::string_view name, const char* argument, const core::MlaProblem& problem,
                                    const Target& target) {
  const auto kernels = target.backend->mla_kernels();
  for (const core::MlaKernel& kernel : kernels) {
    if (kernel.name != name) continue;
    const std::string reason = kernel.refusal(problem, target.launch.device);
    if (!reason.empty()) refuse(argument, " is '", name, "', which does not serve this call: ", reason);
    return kernel;
  }

  std::string names;
  for (const core::MlaKernel& kernel : kernels) names += concatenate(names.empty() ? "" : ", ", kernel.name);
  reject(argument, " is '", name, "'; for ", target.backend->name(), " tensors it must be one of ", names);
}

}  // namespace latentia::runtime
