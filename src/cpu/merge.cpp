#include <cstdint>
#include <cstring>
#include <vector>

#include "cpu/backend.h"
#include "cpu/routines.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace latentia::cpu {
namespace {

// Every part is read before the result is written, since the two may alias. `scratch` holds two rows.
void merge_row(const core::MergeProblem& problem, const Routines& routines, const RowWriter& writer, RowIndex index,
               float* scratch) {
  PartialRow row{.state = {}, .sums = scratch, .width = problem.width};
  float* values = scratch + problem.width;
  for (const core::MergePart& part : problem.parts) {
    float lse = 0;
    std::memcpy(&lse, index.in(part.lse), sizeof lse);
    routines.widen(index.in(part.out), problem.part_dtype, problem.width, values);
    row.absorb(routines, core::Softmax::from_lse(lse), values);
  }
  writer.write(row, index);
}

}  // namespace

void merge(const core::MergeProblem& problem) {
  const Routines& routines = widest_routines();
  const RowWriter writer(routines, problem.results, problem.heads);
  const std::int64_t rows = std::int64_t{problem.batch} * problem.tokens * problem.heads;
  const int threads = threads_to_move(rows * problem.width * size_of(problem.part_dtype) * std::ssize(problem.parts));
  const std::int64_t scratch_per_thread = 2 * std::int64_t{problem.width} + kCacheLine;  // no line is shared
  std::vector<float> scratch(threads * scratch_per_thread);
  parallel_for(threads, threads, [&](std::int64_t share, int thread) {
    for (std::int64_t row = rows * share / threads; row < rows * (share + 1) / threads; ++row) {
      const std::int64_t token = row / problem.heads;
      merge_row(problem, routines, writer, {token / problem.tokens, token % problem.tokens, row % problem.heads},
                &scratch[thread * scratch_per_thread]);
    }
  });
}

}  // namespace latentia::cpu
