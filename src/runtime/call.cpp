#include "runtime/call.h"

#include "runtime/errors.h"

namespace latentia::runtime {

int checked_splits(std::optional<std::int64_t> splits) {
  if (!splits) return 0;
  if (*splits < 1) reject("splits is ", *splits, "; it must be at least 1");
  return bounded_tokens(*splits);
}

std::byte* checked_workspace(const DLTensor* given, std::size_t bytes, const Tensor& q) {
  const Tensor workspace({"workspace"}, given, q);
  workspace.require_bytes();
  workspace.require_rank(1, "[bytes]");
  workspace.require_contiguous_rows();
  if (static_cast<std::size_t>(workspace.shape()[0]) < bytes) {
    reject("workspace has ", workspace.shape()[0], " bytes; this call needs ", bytes, ", as its plan reports");
  }
  return workspace.data();
}

}  // namespace latentia::runtime
