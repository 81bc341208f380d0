// Checks of a KvCache.
#pragma once

#include "core/kv_cache.h"
#include "latentia/kv_cache.h"
#include "runtime/batch.h"
#include "runtime/tensor.h"

namespace latentia::runtime {

// A call that has no requests of its own takes only the values that all would share.
inline constexpr int kNoBatch = -1;

// From fp32 [heads] or [batch, heads].
core::HeadValues checked_head_values(const Tensor& values, int batch, int heads);

// `k` and `v` are the checked forms of the cache's, and `k` has a rank of 3 or 4. An e4m3 cache takes `fp8_dtype`.
core::KvCache checked_kv_cache(const KvCache& cache, const Tensor& k, const Tensor& v, int batch,
                               core::Dtype fp8_dtype);

// How requests find their positions in `k`, which has a rank of 4: through a page table, or else as a page each.
core::PageTable checked_positions(const Tensor& k, const DLTensor* page_table, const Requests& requests);

}  // namespace latentia::runtime
