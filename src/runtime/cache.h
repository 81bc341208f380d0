// Checks of a LatentCache.
#pragma once

#include <string_view>

#include "core/paging.h"
#include "latentia/cache.h"
#include "runtime/tensor.h"

namespace latentia::runtime {

inline constexpr Name kCacheData{"cache.data"};
inline constexpr Name kCacheRope{"cache.rope"};
inline constexpr Name kCacheScale{"cache.scale"};

// `data` is the checked form of cache.data.
core::PagedCache checked_cache(const LatentCache& cache, const Tensor& data);

// Whether append writes a tensor of scales that is apart from the data.
bool has_block_scales(const core::PagedCache& cache);

// "bf16", "fp8_656" and so on.
std::string_view format_name(const core::PagedCache& cache);

}  // namespace latentia::runtime
