// Sparse attention in latent form, as the runtime hands it to a back end: every query token has its own list of keys.
#pragma once

#include <cstdint>

#include "core/arrays.h"
#include "core/divisor.h"
#include "core/mask.h"
#include "core/paging.h"
#include "core/portable.h"
#include "core/problems.h"
#include "core/tokens.h"

namespace latentia::core {

// One cache, of fewer than 2^31 slots, and the keys that each query selects from it.
struct KeyList {
  PagedCache cache;
  Divisor page_size;     // the cache's
  QueryIndices indices;  // top_k contiguous entries each
  QueryIndices counts;   // optional; one each
  PageTable page_table;  // optional; with it, the indices are positions within the query's request
  int top_k = 0;         // at most kMaxTokens

  // How many of the query's leading entries are read.
  LATENTIA_HD int count(Query query) const {
    return counts.values ? clamped(counts.values.saturated(counts.first(query)), 0, top_k) : top_k;
  }

  LATENTIA_HD int index(Query query, int entry) const { return indices.values.entry(indices.first(query) + entry); }

  // Not live for an index that is to be skipped. A page that comes from the table may lie outside the cache.
  LATENTIA_HD KeyPlace place(int index, int owner) const {
    const int end = page_table.pages ? page_table.capacity : cache.pages * cache.page_size;
    if (!Range{0, end}.contains(index)) return {};
    if (page_table.pages) return page_table.place(owner, index, page_size);
    return {page_size.quotient(index), page_size.remainder(index)};
  }
};

// Query tokens are numbered from 0 across the batch. tokens * heads fits an int.
struct SparseMlaProblem {
  Rows q_latent;
  Rows q_rope;
  Dtype q_dtype = Dtype::kBfloat16;
  // The second is the extra list, with a top_k of 0 when there is none. Otherwise the two caches have the same format,
  // dtype and widths.
  KeyList lists[2];
  Indices q_offsets;  // optional: which of `batch` requests owns each packed token
  Results results;    // cache().value_width() wide; of the queries' dtype, or fp32
  float scale = 1;    // finite and positive
  Divisor q_len;      // the token dimension of the tensors, or 1 if that is 0
  int batch = 0;
  int heads = 0;
  int tokens = 0;
  bool batch_invariant = false;

  LATENTIA_HD const PagedCache& cache() const { return lists[0].cache; }
  LATENTIA_HD Query query(int token) const { return {q_len.quotient(token), q_len.remainder(token)}; }

  // A packed token outside every request is padding: nothing of it is read or written.
  LATENTIA_HD bool is_padding(Query query) const {
    return q_offsets && (query.token < q_offsets.saturated(0) || query.token >= q_offsets.saturated(batch));
  }

  // The query's row of the page tables. It is in range whatever q_offsets holds.
  LATENTIA_HD int owner(Query query) const {
    if (!q_offsets) return query.request;
    return request_with(query.token, q_offsets, batch);
  }

  // To core::Schedule, each query token is a request whose keys are its two lists end to end. The extra list begins at
  // a multiple of this, so that the keys which a warp loads together lie in one cache.
  static constexpr int kListAlignment = 16;

  LATENTIA_HD static int extra_start(int main_count) { return (main_count + kListAlignment - 1) & -kListAlignment; }
  LATENTIA_HD int most_keys() const { return extra_start(lists[0].top_k) + lists[1].top_k; }

  bool has_equal_requests() const { return !q_offsets && !lists[0].counts.values && !lists[1].counts.values; }

  LATENTIA_HD Request request(int token) const {
    const Query at = query(token);
    return {{{0, extra_start(lists[0].count(at)) + lists[1].count(at)}, is_padding(at) ? 0 : 1}, at.token};
  }

  LATENTIA_HD int tensor_request(int token) const { return query(token).request; }
  LATENTIA_HD static KeySet visible_to_any(Sequence all, Range /*queries*/) { return {{}, all.keys}; }
  LATENTIA_HD static KeySet visible_to_all(Sequence all, Range /*queries*/) { return {{}, all.keys}; }
};

}  // namespace latentia::core
