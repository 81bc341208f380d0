// One token of a slot copy, which one warp moves.
#pragma once

#include <cstddef>

#include "core/paging.h"

namespace latentia::gpu {

struct SlotToken {
  std::byte* latent;  // its linear rows
  std::byte* rope;
  core::KeyPlace place;

  __device__ __forceinline__ std::byte* in(const core::PagedRows& part) const { return part.at(place.page, place.row); }
};

}  // namespace latentia::gpu
