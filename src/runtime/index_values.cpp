#include "runtime/index_values.h"

#include "runtime/errors.h"
#include "runtime/tensor.h"

namespace latentia::runtime {
namespace {

// Offsets into the first axis of a tensor.
struct Offsets {
  const char* name;
  core::Indices values;
  const char* tensor;
  int tokens;
};

// Returns the request's tokens.
std::int64_t check_offsets(const Offsets& offsets, int index) {
  const std::int64_t begin = offsets.values[index];
  const std::int64_t end = offsets.values[index + 1];
  if (begin < 0 || end < begin || end > offsets.tokens) {
    reject(offsets.name, " gives request ", index, " the tokens from ", begin, " to ", end,
           "; offsets must not decrease, and must be from 0 to ", offsets.tokens, ", the tokens of ", offsets.tensor);
  }
  return end - begin;
}

void check_page(const char* owner, const core::PageTable& table, int request, int entry, const auto& cache) {
  if (cache.has_page(table.page(request, entry))) return;
  reject(owner, "page_table[", request, ", ", entry, "] is ", table.pages[request * table.entries_per_request + entry],
         "; a page in use must be one of the cache's ", cache.pages);
}

void check_pages(const auto& problem, int index, core::Range keys) {
  if (keys.empty() || !problem.page_table.pages) return;
  const int page_size = problem.cache.page_size;
  for (int entry = keys.begin / page_size; entry < core::ceil_div(keys.end, page_size); ++entry) {
    check_page("", problem.page_table, index, entry, problem.cache);
  }
}

constexpr const char* kTableRow = "the tokens that a row of page_table can hold";

// `limit` says what the capacity is.
void check_length(const core::Indices& kv_lengths, int index, std::int64_t capacity, const char* limit) {
  const std::int64_t length = kv_lengths[index];
  if (length >= 0 && length <= capacity) return;
  reject("kv_lengths[", index, "] is ", length, "; it must be from 0 to ", capacity, ", ", limit);
}

void check_length(const core::AttentionProblem& problem, int index) {
  std::int64_t capacity = problem.page_table.capacity;
  const char* limit = problem.page_table.pages ? kTableRow : "the positions that k has for a request";
  if (problem.changes.bias.data != nullptr && (problem.page_table.pages || problem.kv_offsets)) {
    limit = "the positions that both the cache and the columns of bias cover";
  }
  if (problem.kv_offsets) {
    const std::int64_t rows = check_offsets({"kv_offsets", problem.kv_offsets, "k", problem.cache.page_size}, index);
    if (rows <= capacity) {
      capacity = rows;
      limit = "the tokens that kv_offsets gives the request";
    } else if (!problem.kv_lengths) {
      reject("kv_offsets gives request ", index, " ", rows, " tokens; bias has columns for ", capacity);
    }
  }
  if (problem.kv_lengths) check_length(problem.kv_lengths, index, capacity, limit);
}

// The rest of a request whose length is good. `q` names the queries.
void check_request(const auto& problem, int index, const char* q) {
  if (problem.kv_starts && problem.kv_starts[index] < 0) {
    reject("kv_starts[", index, "] is ", problem.kv_starts[index], "; it must not be negative");
  }
  if (problem.q_offsets) {
    const std::int64_t queries = check_offsets({"q_offsets", problem.q_offsets, q, problem.tokens}, index);
    if (queries > problem.max_q_len) {
      reject("q_offsets gives request ", index, " ", queries, " tokens; max_q_len allows ", problem.max_q_len);
    }
  }
  const core::Sequence sequence = problem.request(index).sequence;
  if (sequence.queries == 0) return;
  const core::KeySet live = problem.mask.visible_to_any(sequence, {0, sequence.queries});
  check_pages(problem, index, live.sinks);
  check_pages(problem, index, live.window);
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

void check_slot(std::int64_t token, std::int64_t slot, std::int64_t slots) {
  if (slot < slots) return;
  reject("slots[", token, "] is ", slot, "; it must be below the cache's ", slots, " slots, or negative for padding");
}

void check_given_position(const core::Rope& rope, int token, std::int64_t position) {
  if (position >= 0 && position < rope.positions) return;
  reject("positions[", token, "] is ", position, "; it must be one of the ", rope.positions, " rows of cos and sin");
}

void check_gathered_request(const core::SlotCopy& copy, int request) {
  const std::int64_t tokens = check_offsets({"kv_offsets", copy.kv_offsets, "the result", copy.tokens}, request);
  const std::int64_t start = copy.kv_starts ? copy.kv_starts[request] : 0;
  if (tokens == 0) return;
  if (start < 0) reject("kv_starts[", request, "] is ", start, "; it must not be negative");
  if (start > copy.page_table.capacity - tokens) {
    reject("kv_offsets gives request ", request, " ", tokens, " tokens from position ", start,
           "; they must end within ", copy.page_table.capacity, ", ", kTableRow);
  }
  check_pages(copy, request, {static_cast<int>(start), static_cast<int>(start + tokens)});
}

void check_rope_position(const core::KvAppend& append, const core::NewToken& token, int index) {
  if (append.rope.pairs == 0 || append.rope.has_position(append.rope_position(token))) return;
  if (append.positions.values) {
    check_given_position(append.rope, index, append.positions.values[append.positions.first(token.source)]);
  }
  reject("kv_lengths[", token.request, "] is ", append.kv_lengths[token.request], "; cos and sin have rows for ",
         append.rope.positions, " positions");
}

}  // namespace

void check_index_values(const core::MlaProblem& problem) {
  for (int index = 0; index < problem.batch; ++index) {
    check_length(problem.kv_lengths, index, problem.page_table.capacity, kTableRow);
    check_request(problem, index, "q_latent");
  }
}

void check_index_values(const core::AttentionProblem& problem) {
  for (int index = 0; index < problem.batch; ++index) {
    check_length(problem, index);
    check_request(problem, index, "q");
  }
}

void check_index_values(const core::SparseMlaProblem& problem) {
  if (problem.q_offsets) {
    const Offsets offsets{"q_offsets", problem.q_offsets, "q_latent", problem.tokens};
    for (int index = 0; index < problem.batch; ++index) check_offsets(offsets, index);
  }
  check_selected_pages(problem, problem.lists[0], "");
  check_selected_pages(problem, problem.lists[1], kExtra);
}

void check_index_values(const core::Q8Problem& problem) {
  for (int index = 0; problem.expert_ids && index < problem.tokens * problem.slots; ++index) {
    if (problem.expert_ids[index] < problem.weights.experts) continue;
    reject("expert_ids[", index / problem.slots, ", ", index % problem.slots, "] is ", problem.expert_ids[index],
           "; it must be below the ", problem.weights.experts, " experts of w, or negative for padding");
  }
}

void check_index_values(const core::SlotCopy& copy) {
  for (int request = 0; request < copy.batch; ++request) check_gathered_request(copy, request);
  for (int token = 0; copy.slots && token < copy.tokens; ++token) {
    check_slot(token, copy.slots[token], copy.cache.slots());
    if (copy.positions && copy.slots[token] >= 0) check_given_position(copy.rotation, token, copy.positions[token]);
  }
}

void check_index_values(const core::KvAppend& append) {
  const core::PageTable& table = append.page_table;
  for (int index = 0; append.kv_lengths && index < append.batch; ++index) {
    if (append.new_lengths != nullptr) {
      check_length(append.kv_lengths, index, table.capacity - append.q_len.value(), "to leave room for the new tokens");
    }
    check_length(append.kv_lengths, index, table.capacity,
                 table.pages ? kTableRow : "the positions that k_cache has for a request");
    if (append.q_offsets) check_offsets({"q_offsets", append.q_offsets, "k", append.tokens}, index);
  }
  for (int index = 0; index < append.tokens; ++index) {
    const core::NewToken token = append.token(index);
    if (append.slots.values) {
      check_slot(index, append.slots.values[append.slots.first(token.source)],
                 std::int64_t{append.cache.pages} * append.cache.page_size);
    }
    if (!token.place.is_live()) continue;
    if (table.pages) check_page("", table, token.request, append.page_size.quotient(token.position), append.cache);
    check_rope_position(append, token, index);
  }
}

}  // namespace latentia::runtime
