// How a dense MLA kernel is laid over a device, and how long that should take.
#pragma once

#include "core/kernel.h"
#include "core/schedule.h"
#include "cuda/mla/params.h"

namespace latentia::gpu {

inline constexpr int kMaxTeamBlocks = 8;

struct Layout {
  int team_blocks = 1;
  float estimated_us = core::kInf;
};

// The fastest team size. Lengths are on the device, so the page table's width stands in for them.
Layout best_layout(const MlaConfig& config, const core::MlaProblem& problem, const core::Device& device);

core::Schedule schedule_of(const MlaConfig& config, const core::MlaProblem& problem, const core::Device& device,
                           int team_blocks);

// Under batch_invariant, a unit has at most 2 to this power leaves.
int max_leaves_log2(const MlaConfig& config);

}  // namespace latentia::gpu
