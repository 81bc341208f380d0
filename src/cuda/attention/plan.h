// The host's choices for an attention call: the instance, the order or shares of its jobs, and what it will cost.
#pragma once

#include <cstddef>

#include "cuda/attention/params.h"

namespace latentia::gpu {

inline constexpr core::Range kEveryQueryCount{1, core::kMaxTokens + 1};

inline constexpr float kPartialByteUs = 5e-7F;  // for a partial result to be written, and read again

// Two things that a call waits for at once never overlap in full.
inline float overlapped_us(float a, float b) { return core::larger(a, b) + 0.05F * core::smaller(a, b); }

// Into kHeadWidths; its size if no instance is wide enough.
int width_index_of(const core::KvCache& cache);

bool has_rare_options(const core::AttentionProblem& problem);

// That a run of queries can see, with the sink tokens in whole boxes.
int most_keys(const core::AttentionProblem& problem, int queries, int box_keys = 1);

// Of the whole device's bandwidth, for one key of one head.
float memory_us_per_key(const core::KvCache& cache);

// That a run sees on average, if a request has `queries` and its last run sees `most`.
int typical_keys(const core::AttentionProblem& problem, int queries, int most);

// The requests that one launch serves, and how it packs their rows.
class AttentionPlan {
 public:
  AttentionPlan(Family family, const core::AttentionProblem& problem, const core::Device& device,
                core::Range query_counts = kEveryQueryCount);

  // The page table's width stands in for the lengths.
  float estimated_us() const;

  // No family needs more than one that splits keys.
  std::size_t workspace_bytes() const;

  // The most that a step of the sliding family has.
  int sliding_tiles() const;

  int width_index() const { return width_index_; }
  int blocks() const;  // along the grid's x
  AttentionParams params(const core::Launch& launch) const;

 private:
  int packs() const { return problem_.cache.heads * packing_.packs.value(); }
  int job_tokens() const { return (family_ == Family::kSliding ? 1 : config_.warpgroups) * packing_.tokens; }
  int unit_tokens() const { return core::smaller(job_tokens(), most_queries_); }
  int most_jobs() const { return problem_.batch * packs() * core::ceil_div(most_queries_, job_tokens()); }
  int most_keys(int queries) const { return gpu::most_keys(problem_, queries, core::kBoxKeys); }
  bool is_worth_splitting() const;
  bool is_copied() const;
  int window_keys() const;  // that a job sees, without the sink tokens
  float sliding_us(int queries) const;
  float overhead_us() const;
  float key_us() const;
  float slowdown() const;
  Partials partials(std::byte* workspace) const;
  JobOrder order(std::byte* workspace) const;
  core::Schedule schedule(bool splits_keys) const;
  void encode_maps(AttentionParams& params) const;

  Family family_;
  const core::AttentionProblem& problem_;
  int processors_;
  core::Range query_counts_;
  int most_queries_;
  int width_index_;
  AttentionConfig config_;
  core::Packing packing_;
};

}  // namespace latentia::gpu
