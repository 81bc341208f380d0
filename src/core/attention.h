// Multi-head, grouped-query and multi-query attention, as the runtime hands it to a back end.
#pragma once

#include <cmath>
#include <limits>

#include "core/approximate.h"
#include "core/arrays.h"
#include "core/divisor.h"
#include "core/dropout.h"
#include "core/kv_cache.h"
#include "core/mask.h"
#include "core/paging.h"
#include "core/portable.h"
#include "core/problems.h"

namespace latentia::core {

// What is done to a scaled logit before the mask, in this order. All are in natural-log units.
struct LogitChanges {
  // Frameworks hide keys with the lowest finite number. A finite bias is raised to this, which stays finite in base 2.
  static constexpr float kLowestBias = std::numeric_limits<float>::lowest() / 1.5F;

  float softcap = 0;        // 0 is none
  HeadValues alibi_slopes;  // no data is none
  // No data is none. A row is indexed like the queries' and may have strides of 0; it has a value for each position.
  Rows bias;
  Dtype bias_dtype = Dtype::kFloat32;

  LATENTIA_HD explicit operator bool() const { return softcap > 0 || alibi_slopes.data || bias.data; }

  LATENTIA_HD float capped(float logit) const { return softcap * std::tanh(logit * reciprocal(softcap)); }

  // `own` is Mask::own_key.
  LATENTIA_HD static float sloped(float logit, float slope, int own, int key) {
    return std::fma(-slope, std::abs(static_cast<float>(own - key)), logit);
  }
};

// Query head h reads KV head h / group(). Positions count from a request's first key, its left padding included.
// batch * max_q_len * heads fits an int.
struct AttentionProblem {
  Rows q;                            // cache.keys.width wide
  Dtype q_dtype = Dtype::kBfloat16;  // the cache's; on the CPU it may also be fp32
  KvCache cache;
  // Its pages are optional. Its capacity is always the most positions that a request can have, in the bias too.
  PageTable page_table;
  Divisor page_size;   // the cache's, with a page table
  Indices kv_lengths;  // without it or kv_offsets, every request has page_table.capacity positions
  Indices kv_starts;   // optional
  Indices kv_offsets;  // optional, and never with a page table: the rows of the only page that each request has
  Indices q_offsets;   // optional; without it every request has max_q_len tokens
  Results results;     // cache.values.width wide; of the queries' dtype, or fp32
  Mask mask;
  LogitChanges changes;
  Dropout dropout;  // it leaves the softmax's denominator, and so the LSE, as it is
  float scale = 1;  // finite and positive
  int batch = 0;
  int heads = 0;  // a multiple of cache.heads
  int max_q_len = 0;
  int tokens = 0;  // query tokens in the whole batch
  bool batch_invariant = false;
  bool must_split = false;  // the caller asked for several splits

  LATENTIA_HD int group() const { return heads / cache.heads; }

  LATENTIA_HD Request request(int index) const {
    int room = page_table.capacity;
    if (kv_offsets) {
      const Range rows{kv_offsets.saturated(index), kv_offsets.saturated(index + 1)};
      room = 0 <= rows.begin && rows.begin <= rows.end && rows.end <= cache.page_size ? rows.size() : -1;
    }
    const Range keys{kv_starts ? kv_starts.saturated(index) : 0, kv_lengths ? kv_lengths.saturated(index) : room};
    return request_of(*this, index, keys, smaller(room, page_table.capacity));
  }

  // For one of a request's keys. A page that comes from the table may lie outside the cache.
  LATENTIA_HD KeyPlace place(int request, int position) const {
    if (page_table.pages) return page_table.place(request, position, page_size);
    return kv_offsets ? KeyPlace{0, kv_offsets.entry(request) + position} : KeyPlace{request, position};
  }
};

}  // namespace latentia::core
