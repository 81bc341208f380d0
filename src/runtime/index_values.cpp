#include "runtime/index_values.h"

#include "runtime/errors.h"
#include "runtime/tensor.h"

namespace latentia::runtime {
namespace {

// Returns the request's query tokens.
std::int64_t check_offsets(const core::Indices& q_offsets, int index, int tokens) {
  const std::int64_t begin = q_offsets[index];
  const std::int64_t end = q_offsets[index + 1];
  if (begin < 0 || end < begin || end > tokens) {
    reject("q_offsets gives request ", index, " the tokens from ", begin, " to ", end,
           "; offsets must not decrease, and must be from 0 to ", tokens, ", the tokens of q_latent");
  }
  return end - begin;
}

void check_page(const char* owner, const core::PageTable& table, int request, int entry,
                const core::PagedCache& cache) {
  if (cache.has_page(table.page(request, entry))) return;
  reject(owner, "page_table[", request, ", ", entry, "] is ", table.pages[request * table.entries_per_request + entry],
         "; a page in use must be one of the cache's ", cache.pages);
}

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
  const std::int64_t queries = check_offsets(problem.q_offsets, index, problem.tokens);
  if (queries > problem.max_q_len) {
    reject("q_offsets gives request ", index, " ", queries, " tokens; max_q_len allows ", problem.max_q_len);
  }
}

void check_pages(const core::MlaProblem& problem, int index, core::Range keys) {
  if (keys.empty()) return;
  const int page_size = problem.cache.page_size;
  for (int entry = keys.begin / page_size; entry < core::ceil_div(keys.end, page_size); ++entry) {
    check_page("", problem.page_table, index, entry, problem.cache);
  }
}

void check_selected_pages(const core::SparseMlaProblem& problem, const core::KeyList& list, const char* owner) {
  if (!list.page_table.pages) return;
  const core::Range positions{0, list.page_table.capacity};
  for (int token = 0; token < problem.tokens; ++token) {
    const core::Query query = problem.query(token);
    if (problem.is_padding(query)) continue;
    const int request = problem.owner(query);
    const int count = list.count(query);
    for (int entry = 0; entry < count; ++entry) {
      const int position = list.index(query, entry);
      if (!positions.contains(position)) continue;
      check_page(owner, list.page_table, request, list.page_size.quotient(position), list.cache);
    }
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

void check_index_values(const core::SparseMlaProblem& problem) {
  if (problem.q_offsets) {
    for (int index = 0; index < problem.batch; ++index) check_offsets(problem.q_offsets, index, problem.tokens);
  }
  check_selected_pages(problem, problem.lists[0], "");
  check_selected_pages(problem, problem.lists[1], kExtra);
}

void check_index_values(const core::SlotCopy& copy) {
  for (std::int64_t token = 0; token < copy.tokens; ++token) {
    if (copy.slots[token] < copy.cache.slots()) continue;
    reject("slots[", token, "] is ", copy.slots[token], "; it must be below the cache's ", copy.cache.slots(),
           " slots, or negative for padding");
  }
}

}  // namespace latentia::runtime
