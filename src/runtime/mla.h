// A call of mla between its checks and its launch, which is where a binding can supply the workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel.h"
#include "latentia/mla.h"
#include "runtime/backend.h"

namespace latentia::runtime {

class MlaCall {
 public:
  enum class Purpose : std::uint8_t { kPlan, kRun };

  // Checks the arguments and chooses the kernel.
  MlaCall(Purpose purpose, const MlaInputs& inputs, const Results& results, const MlaOptions& options);

  MlaPlan plan() const { return {.kernel = kernel_->name, .workspace_bytes = workspace_bytes_}; }
  const Target& target() const { return target_; }

  bool lacks_workspace() const { return workspace_bytes_ > 0 && target_.launch.workspace == nullptr; }
  // At least plan().workspace_bytes, of any alignment.
  void set_workspace(std::byte* memory);

  // Allocates the workspace if it still lacks one.
  void run() const;

 private:
  Target target_;
  core::MlaProblem problem_;
  const core::MlaKernel* kernel_ = nullptr;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace latentia::runtime
