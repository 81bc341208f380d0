// What Hopper's kernel for expanded keys is launched with.
#pragma once

#include "core/expanded_jobs.h"
#include "core/kernel.h"
#include "cuda/tile/tensor_map.h"

namespace latentia::gpu {

inline constexpr int kExpandedBoxRows = 64;

// The maps' coordinates are (column, row, head, group).
struct ExpandedParams {
  CUtensorMap queries;
  CUtensorMap rope_queries;
  CUtensorMap keys[2];    // one for each 64 columns, or L2 would fetch the rotary values beside them too
  CUtensorMap rope_keys;  // the first head's, which all heads read
  CUtensorMap values;
  CUtensorMap value_rows;  // its box is one row
  core::ExpandedAttention attention;
};

// Each is compiled in a file of its own.
template <core::Dtype kDtype>
void launch_expanded(const ExpandedParams& params, const core::Launch& launch);

}  // namespace latentia::gpu
