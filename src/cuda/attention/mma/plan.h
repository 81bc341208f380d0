// The host's choices for the mma.sync kernel: the instance, how its warps divide the work, and what it will cost.
#pragma once

#include <cstddef>
#include <string>

#include "cuda/attention/mma/params.h"

namespace latentia::gpu::mma_attention {

// What it asks beyond the Hopper kernels' rules for tensors; empty if the problem meets that.
std::string refusal(const core::AttentionProblem& problem, const core::Device& device);

// The requests that one launch serves, and how it packs their rows.
class Plan {
 public:
  Plan(const core::AttentionProblem& problem, const core::Device& device, core::Range query_counts, bool shares_keys);

  // The page table's width stands in for the lengths.
  float estimated_us() const { return static_cast<float>(passes()) * estimated_us(division_); }
  std::size_t workspace_bytes() const;

  // Each is a launch over all the keys, for some channels of the values.
  int passes() const { return core::ceil_div(problem_.cache.values.width, config_.widths.values); }
  Params params(const core::Launch& launch, int pass) const;
  int merge_blocks() const;  // for each team

 private:
  struct Division {
    int ways_log2 = kWarpsLog2;
    int blocks_per_processor = 1;
  };

  int packs() const { return problem_.cache.heads * packing_.packs.value(); }
  int units_per_request() const { return core::ceil_div(most_queries_, packing_.tokens); }
  int units() const { return problem_.batch * units_per_request(); }
  int typical_queries() const;
  float typical_units() const;
  bool folds_leaves() const { return problem_.batch_invariant && !shares_keys_; }
  int max_leaves_log2() const;
  int fewest_ways_log2() const;
  int most_blocks_per_processor() const;
  Division division_with(int ways_log2) const;

  int team_blocks(Division division) const { return (packs() << division.ways_log2) / kWarps; }
  int teams(Division division) const;
  int tile_keys(Division division) const { return config_.step_keys() << division.ways_log2; }
  int most_tiles(Division division) const;
  bool is_worth_splitting(Division division) const;
  float tile_us(Division division) const;
  float work_us(Division division) const;
  float memory_us() const;
  float estimated_us(Division division) const;

  Partials partials(std::byte* workspace) const;
  core::Schedule schedule(bool splits_keys, int forced_splits) const;

  const core::AttentionProblem& problem_;
  core::Device device_;
  core::Range query_counts_;
  bool shares_keys_;
  int most_queries_;
  Config config_;
  int stages_;
  core::Packing packing_;
  Division division_;
};

}  // namespace latentia::gpu::mma_attention
