#include "runtime/index_values.h"

#include "runtime/errors.h"

namespace latentia::runtime {
namespace {

void check_extent(const core::MlaProblem& problem, int index) {
  const std::int64_t length = problem.kv_lengths[index];
  if (length < 0 || length > problem.page_table.capacity) {
    reject("kv_lengths[", index, "] is ", length, "; it must be from 0 to ", problem.page_table.capacity,
           ", the tokens that a row of page_table can hold");
  }
  if (problem.kv_starts && problem.kv_starts[index] < 0) {
    reject("kv_starts[", index, "] is ", problem.kv_starts[index], "; it must not be negative");
  }
  if (!problem.q_offsets) return;
  const std::int64_t begin = problem.q_offsets[index];
  const std::int64_t end = problem.q_offsets[index + 1];
  if (begin < 0 || end < begin || end > problem.tokens) {
    reject("q_offsets gives request ", index, " the tokens from ", begin, " to ", end,
           "; offsets must not decrease, and must be from 0 to ", problem.tokens, ", the tokens of q_latent");
  }
  if (end - begin > problem.max_q_len) {
    reject("q_offsets gives request ", index, " ", end - begin, " tokens; max_q_len allows ", problem.max_q_len);
  }
}

void check_pages(const core::MlaProblem& problem, int index, core::Range keys) {
  if (keys.empty()) return;
  const core::PageTable& table = problem.page_table;
  const int page_size = problem.cache.page_size;
  for (int entry = keys.begin / page_size; entry < core::ceil_div(keys.end, page_size); ++entry) {
    if (problem.cache.has_page(table.page(index, entry))) continue;
    reject("page_table[", index, ", ", entry, "] is ", table.pages[index * table.entries_per_request + entry],
           "; a page in use must be one of the cache's ", problem.cache.pages);
  }
}

}  // namespace

void check_index_values(const core::MlaProblem& problem) {
  for (int index = 0; index < problem.batch; ++index) {
    check_extent(problem, index);
    const core::Sequence sequence = problem.request(index).sequence;
    if (sequence.queries == 0) continue;
    const core::KeySet live = problem.mask.visible_to_any(sequence, {0, sequence.queries});
    check_pages(problem, index, live.sinks);
    check_pages(problem, index, live.window);
  }
}

void check_index_values(const core::SlotCopy& copy) {
  for (std::int64_t token = 0; token < copy.tokens; ++token) {
    if (copy.slots[token] < copy.cache.slots()) continue;
    reject("slots[", token, "] is ", copy.slots[token], "; it must be below the cache's ", copy.cache.slots(),
           " slots, or negative for padding");
  }
}

}  // namespace latentia::runtime
