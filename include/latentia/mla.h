// Dense multi-head latent attention over a paged cache.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "latentia/cache.h"
#include "latentia/export.h"
#include "latentia/kv_cache.h"
#include "latentia/options.h"
#include "latentia/results.h"

namespace latentia {

// Index tensors are int32 or int64.
struct MlaInputs {
  const DLTensor* q_latent = nullptr;  // [batch, tokens, heads, latent_dim], or [tokens, heads, latent_dim] when packed
  const DLTensor* q_rope = nullptr;    // the same, rope_dim wide; null when that is 0
  LatentCache cache = {};
  const DLTensor* page_table = nullptr;  // [batch, pages per request]
  const DLTensor* kv_lengths = nullptr;  // [batch], the query tokens included
  const DLTensor* kv_starts = nullptr;   // optional [batch]: each request's first key, after left padding
  const DLTensor* q_offsets = nullptr;   // optional [batch + 1]: where each request's packed queries start
  // With a kFp8 cache the queries may be e4m3 codes, which allows FP8 products. The output is then bf16, fp16 or fp32.
  KvScale q_scale = {};  // of such codes; a tensor has one element
};

struct MlaOptions {
  double scale = 0;  // required: it follows the model, not the width of the cache
  bool causal = true;
  Window window = {};
  std::int64_t sink_tokens = 0;  // leading keys that stay visible outside the window
  Sinks sinks = {};
  Align align = Align::kBottomRight;
  std::optional<std::int64_t> max_q_len = {};  // required with q_offsets: no request has more query tokens
  bool batch_invariant = false;                // a request gets the same bits in any batch, given its kv_starts
  std::optional<std::string_view> kernel = {};
  std::optional<std::int64_t> splits = {};  // forces the number of key splits, for tests and tuning
  const Plan* plan = nullptr;
  const DLTensor* workspace = nullptr;  // uint8 [at least Plan::workspace_bytes]; without it the call allocates
  void* stream = nullptr;
  std::int64_t shared_prefix = 0;  // leading positions that every request has in common, and may be read once
};

// Reads no tensor's values. The results may be left out: they are then taken as contiguous, in the query's dtype.
LATENTIA_API Plan plan_mla(const MlaInputs& inputs, const Results& results, const MlaOptions& options);

LATENTIA_API void mla(const MlaInputs& inputs, const Results& results, const MlaOptions& options);

}  // namespace latentia
