// Writes new keys and values into the cache that attention reads.
#pragma once

#include <dlpack/dlpack.h>

#include "latentia/export.h"
#include "latentia/kv_cache.h"
#include "latentia/rope.h"

namespace latentia {

// Tokens go to `slots`, or else to the end of their request's `kv_lengths`. Index tensors are int32 or int64.
struct AppendKvInputs {
  // [batch, tokens, kv_heads, width] or [tokens, kv_heads, width], of the cache's dtype.
  // An e4m3 cache takes bf16, fp16 or fp32 ones, which are divided by its scales.
  const DLTensor* k = nullptr;
  const DLTensor* v = nullptr;
  KvCache cache = {};  // contiguous or paged
  // [batch, tokens] or [tokens]. Slot s is row s % page_size of page s / page_size, and a negative one is skipped.
  const DLTensor* slots = nullptr;
  const DLTensor* kv_lengths = nullptr;  // [batch], the new tokens included
  const DLTensor* page_table = nullptr;  // with kv_lengths, for a paged cache: [batch, pages per request]
  const DLTensor* q_offsets = nullptr;   // with kv_lengths, for packed tokens: [batch + 1]
  // With kv_lengths and no q_offsets: int32 [batch]. kv_lengths then leaves the new tokens out, and this receives the
  // lengths with them.
  const DLTensor* new_lengths = nullptr;
};

struct AppendKvOptions {
  Rope rope = {};  // of the keys
  void* stream = nullptr;
};

LATENTIA_API void append_kv(const AppendKvInputs& inputs, const AppendKvOptions& options = {});

}  // namespace latentia
