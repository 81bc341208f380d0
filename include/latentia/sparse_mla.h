// Sparse multi-head latent attention: every query token attends to its own list of cached tokens.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "latentia/cache.h"
#include "latentia/export.h"
#include "latentia/mla.h"
#include "latentia/results.h"

namespace latentia {

// A cache, and the keys that each query token selects from it. Index tensors are int32 or int64.
struct SparseKeys {
  LatentCache cache = {};
  // [batch, tokens, top_k], or [tokens, top_k] when packed. A slot that is negative or past the cache is skipped.
  const DLTensor* indices = nullptr;
  // Optional, shaped like indices without top_k, or [batch] when not packed: how many leading indices count.
  const DLTensor* counts = nullptr;
  // Optional [batch, pages per request]. With it, the indices are positions within the request.
  const DLTensor* page_table = nullptr;
};

struct SparseMlaInputs {
  const DLTensor* q_latent = nullptr;  // [batch, tokens, heads, latent_dim], or [tokens, heads, latent_dim] when packed
  const DLTensor* q_rope = nullptr;    // rope_dim wide; null when that is 0, or is part of an fp8_584 call's q_latent
  SparseKeys keys = {};
  std::optional<SparseKeys> extra = {};  // more keys under the same softmax, of the same format and widths
  const DLTensor* q_offsets = nullptr;   // [batch + 1]; packed queries need it only to find their row of a page table
};

// Those that MlaOptions has too mean the same.
struct SparseMlaOptions {
  double scale = 0;
  Sinks sinks = {};
  const DLTensor* max_logits = nullptr;  // optional, shaped like lse: receives each row's largest scaled logit
  bool batch_invariant = false;
  std::optional<std::string_view> kernel = {};
  std::optional<std::int64_t> splits = {};
  const Plan* plan = nullptr;
  const DLTensor* workspace = nullptr;
  void* stream = nullptr;
};

// Reads no tensor's values. The results may be left out: they are then taken as contiguous, in the query's dtype.
LATENTIA_API Plan plan_sparse_mla(const SparseMlaInputs& inputs, const Results& results,
                                  const SparseMlaOptions& options);

// The output is latent_dim wide, except for fp8_584, whose rotary values follow the latent ones in it.
LATENTIA_API void sparse_mla(const SparseMlaInputs& inputs, const Results& results, const SparseMlaOptions& options);

}  // namespace latentia
