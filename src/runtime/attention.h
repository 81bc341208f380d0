// What the attention operators share: the checks of their queries and options, the kernel, and the workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/kernel.h"
#include "latentia/mla.h"
#include "runtime/backend.h"
#include "runtime/errors.h"
#include "runtime/results.h"
#include "runtime/selection.h"
#include "runtime/workspace.h"

namespace latentia::runtime {

inline constexpr Name kQLatent{"q_latent"};

struct Queries {
  core::Rows latent;
  core::Rows rope;
  core::Dtype dtype = core::Dtype::kBfloat16;
  int heads = 0;
};

// `q` is q_latent, and has a rank of 3 or 4.
Queries checked_queries(const Tensor& q, const DLTensor* q_rope, const core::PagedCache& cache);

template <class Problem>
void set_queries(Problem& problem, const Queries& queries) {
  problem.q_latent = queries.latent;
  problem.q_rope = queries.rope;
  problem.q_dtype = queries.dtype;
  problem.heads = queries.heads;
}

struct Offsets {
  core::Indices values;
  int batch = 0;
};

Offsets checked_offsets(const DLTensor* q_offsets, const Tensor& q);
// Finishes a message on a tensor that has a row for each request.
const char* batch_source(bool has_offsets);
core::PageTable checked_page_table(const Tensor& table, int batch, bool has_offsets, int page_size);

int checked_splits(std::optional<std::int64_t> splits);
std::byte* checked_workspace(const DLTensor* given, std::size_t bytes, const Tensor& q);

// A call between its checks and its launch, which is where a binding can supply the workspace.
template <class Problem>
class AttentionCall {
 public:
  // Completes a problem that describes its queries, keys and results, and chooses its kernel.
  template <class Options>
  AttentionCall(Purpose purpose, const Target& target, const Problem& problem, const Tensor& q, const Options& options)
      : target_(target), problem_(problem) {
    target_.launch.splits = checked_splits(options.splits);
    problem_.scale = checked_scale({"scale"}, options.scale);
    problem_.batch_invariant = options.batch_invariant;
    if (!q.empty() && problem_.results.out.data == q.data()) {
      reject("out starts where q_latent does; they must not overlap");
    }

    kernel_ = &chosen_kernel(options.kernel, options.plan, problem_, target_);
    if (has_rows(problem_)) {
      workspace_bytes_ = with_room_to_align(kernel_->workspace_bytes(problem_, target_.launch.device));
    }
    if (purpose == Purpose::kRun && options.workspace != nullptr) {
      set_workspace(checked_workspace(options.workspace, workspace_bytes_, q));
    }
  }

  MlaPlan plan() const { return {.kernel = kernel_->name, .workspace_bytes = workspace_bytes_}; }
  const Target& target() const { return target_; }

  bool lacks_workspace() const { return workspace_bytes_ > 0 && target_.launch.workspace == nullptr; }

  // At least plan().workspace_bytes, of any alignment; or null, to leave it lacking.
  void set_workspace(std::byte* memory) {
    if (workspace_bytes_ > 0) target_.launch.workspace = align_workspace(memory);
  }

  // Allocates the workspace if it still lacks one.
  void run() const {
    if (!has_rows(problem_)) return;
    target_.backend->attend(*kernel_, problem_, target_.launch, lacks_workspace() ? workspace_bytes_ : 0);
  }

 private:
  Target target_;
  Problem problem_;
  const core::Kernel<Problem>* kernel_ = nullptr;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace latentia::runtime
