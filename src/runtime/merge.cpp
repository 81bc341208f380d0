#include "latentia/merge.h"

#include <array>

#include "runtime/backend.h"
#include "runtime/errors.h"
#include "runtime/results.h"

namespace latentia {

void merge(std::span<const Results> parts, const Results& results, const MergeOptions& options) {
  using runtime::Tensor;
  constexpr int kMaxParts = core::MergeProblem::kMaxParts;
  if (parts.empty() || parts.size() > kMaxParts) {
    runtime::reject("parts has ", parts.size(), " entries; it must have 1 to ", kMaxParts);
  }
  const Tensor first({"out", 0}, parts[0].out);
  const runtime::Target target = runtime::target_of(first, options.stream);
  const int rank = first.shape().rank;
  if (rank != 3) first.require_rank(4, "[batch, tokens, heads, width] or [tokens, heads, width]");

  std::array<core::MergePart, kMaxParts> checked;
  for (int index = 0; index < std::ssize(parts); ++index) {
    const Tensor out({"out", index}, parts[index].out, first);
    out.require_dtype(first.float_dtype(), "the first part");
    checked[index] = {.out = runtime::checked_out(out, first),
                      .lse = runtime::checked_lse(Tensor({"lse", index}, parts[index].lse, first), first)};
  }
  const bool may_narrow = first.float_dtype() == core::Dtype::kFloat32;
  const Tensor model = may_narrow ? first.with_dtype(Tensor({"out"}, results.out).float_dtype()) : first;
  const core::MergeProblem problem{
      .parts = {checked.data(), parts.size()},
      .part_dtype = first.float_dtype(),
      .results = runtime::checked_results(runtime::Purpose::kRun, results, options.sinks, model),
      .batch = rank == 4 ? first.count(0) : 1,
      .tokens = first.count(rank - 3),
      .heads = first.count(rank - 2),
      .width = first.count(rank - 1)};
  runtime::require_countable_rows(first.name(), problem.batch, problem.tokens, problem.heads);
  if (problem.width == 0) runtime::reject(first.name(), " has shape ", first.shape(), "; its width must be at least 1");
  if (!first.empty()) target.backend->merge(problem, target.launch);
}

}  // namespace latentia
