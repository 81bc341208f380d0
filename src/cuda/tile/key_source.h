// A paged cache as the tensor memory accelerator (TMA) sees it.
#pragma once

#include <cuda.h>

#include "core/divisor.h"
#include "core/paging.h"
#include "cuda/tile/tensor_map.h"

namespace latentia::gpu {

inline constexpr int kGroupKeys = 8;

// The maps have the coordinates (column, row, slab of 64 columns, page), and a box is 8 whole rows of one page.
struct KeySource {
  CUtensorMap latent;
  CUtensorMap rope;
  core::Divisor page_size;
  int rope_column = 0;     // outside the map when there are no rotary values, so that zeros arrive
  bool has_maps = false;   // false for packed FP8, and for pages and strides that TMA cannot describe
  bool all_boxes = false;  // no group of 8 keys straddles two pages
  bool read_once = false;  // no other block wants these keys, so L2 need not keep them
};

KeySource describe_keys(const core::PagedCache& cache, bool read_once);

}  // namespace latentia::gpu
