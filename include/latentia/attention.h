// Multi-head, grouped-query and multi-query attention, over contiguous, packed or paged keys and values.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "latentia/export.h"
#include "latentia/kv_cache.h"
#include "latentia/options.h"
#include "latentia/results.h"

namespace latentia {

// Index tensors are int32 or int64. Query head h reads KV head h / (heads / kv_heads).
struct AttentionInputs {
  const DLTensor* q = nullptr;  // [batch, tokens, heads, width], or [tokens, heads, width] with q_offsets
  KvCache cache = {};
  const DLTensor* page_table = nullptr;  // [batch, pages per request], for a paged cache
  const DLTensor* kv_lengths = nullptr;  // [batch], the query tokens included; required with page_table
  const DLTensor* kv_starts = nullptr;   // optional [batch]: each request's first key, after left padding
  const DLTensor* kv_offsets = nullptr;  // [batch + 1], for packed keys: where each request's start
  const DLTensor* q_offsets = nullptr;   // [batch + 1], for packed queries
};

// It drops attention weights and leaves the LSE alone. A seed and an offset give the same mask on every back end.
struct Dropout {
  double probability = 0;  // from 0 to below 1
  std::optional<std::uint64_t> seed = {};
  std::uint64_t offset = 0;
};

// Those that MlaOptions has too mean the same. A scaled logit is capped, then sloped, then biased, then masked.
struct AttentionOptions {
  std::optional<double> scale = {};  // 1 / sqrt(width) without it
  bool causal = false;
  Window window = {};
  std::int64_t sink_tokens = 0;
  Sinks sinks = {};
  Align align = Align::kBottomRight;
  std::optional<std::int64_t> max_q_len = {};
  std::optional<double> softcap = {};
  const DLTensor* alibi_slopes = nullptr;  // fp32 [heads] or [batch, heads]
  // Of the queries' dtype or fp32. It broadcasts to [batch, heads, tokens, positions], or to [heads, tokens, positions]
  // for packed queries, and has a column for every position.
  const DLTensor* bias = nullptr;
  Dropout dropout = {};
  bool batch_invariant = false;
  std::optional<std::string_view> kernel = {};
  std::optional<std::int64_t> splits = {};
  const Plan* plan = nullptr;
  const DLTensor* workspace = nullptr;
  void* stream = nullptr;
};

// Reads no tensor's values. The results may be left out: they are then taken as contiguous, in the query's dtype.
LATENTIA_API Plan plan_attention(const AttentionInputs& inputs, const Results& results,
                                 const AttentionOptions& options = {});

// The output is as wide as the values.
LATENTIA_API void attention(const AttentionInputs& inputs, const Results& results,
                            const AttentionOptions& options = {});

}  // namespace latentia
