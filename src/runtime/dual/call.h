// A call that divides its keys among several paths: dual_path_mla, and mla with a shared prefix.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "latentia/dual_path.h"
#include "latentia/mla.h"
#include "runtime/dual/arguments.h"
#include "runtime/dual/paths.h"
#include "runtime/results.h"

namespace latentia::runtime {

// What the checks of either operator find.
struct Paths {
  Target target;
  PathShape shape;
  // The whole call in latent form. With weights, its q_latent is the unabsorbed query, and its results are as wide as
  // the values.
  core::MlaProblem whole;
  std::optional<Weights> weights;
  Expanded expanded;  // unused if shape.expanded is 0
  std::optional<std::string_view> kernel;
  const Plan* plan = nullptr;
};

// It offers a binding what Call does.
class DividedCall {
 public:
  // `workspace` may be null.
  DividedCall(const Paths& paths, const DLTensor* workspace, const Tensor& q);

  Plan plan() const { return {.kernel = own_kernel_->name, .workspace_bytes = workspace_bytes_}; }
  const Target& target() const { return paths_.target; }
  bool lacks_workspace() const { return workspace_bytes_ > 0 && workspace_ == nullptr; }
  void set_workspace(std::byte* memory);
  void run() const;

 private:
  struct Steps;

  // Whether two paths run side by side on two streams. Hopper's kernel for expanded keys needs only one.
  bool forks() const { return shares_.first_processors > 0 && !paths_.shape.is_streamed; }
  Steps steps_in(std::byte* workspace) const;
  void run_in(std::byte* workspace) const;

  Paths paths_;
  Shares shares_;
  Target first_target_;  // these two have their shares of the device
  Target rest_target_;
  Target shared_target_;
  const core::MlaKernel* own_kernel_ = nullptr;
  const core::MlaKernel* shared_kernel_ = nullptr;
  const core::AttentionKernel* expanded_kernel_ = nullptr;
  std::size_t workspace_bytes_ = 0;
  std::byte* workspace_ = nullptr;
};

DividedCall checked_call(Purpose purpose, const DualPathInputs& inputs, const Results& results,
                         const DualPathOptions& options);
DividedCall checked_shared_prefix_call(Purpose purpose, const MlaInputs& inputs, const Results& results,
                                       const MlaOptions& options);

// The rows of a batch as those of one request, if its tokens are evenly spaced.
std::optional<core::Rows> as_one_request(core::Rows rows, const core::MlaProblem& batch);

}  // namespace latentia::runtime
