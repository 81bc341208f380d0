// Checks of a LatentCache.
#pragma once

#include "core/paging.h"
#include "latentia/cache.h"
#include "runtime/tensor.h"

namespace latentia::runtime {

inline constexpr Name kCacheData{"cache.data"};

// `data` is the checked form of cache.data.
core::PagedCache checked_cache(const LatentCache& cache, const Tensor& data);

}  // namespace latentia::runtime
