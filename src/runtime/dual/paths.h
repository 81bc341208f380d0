// What the host knows of a call that takes several paths, and how it shares the device among them.
#pragma once

#include <cstdint>

#include "core/attention.h"
#include "core/dual_path.h"
#include "core/expanded_jobs.h"
#include "core/problems.h"
#include "runtime/backend.h"

namespace latentia::runtime {

const core::DualPathSteps& steps_of(const Target& target);

struct PathShape {
  int batch = 0;
  int heads = 0;
  int max_q_len = 0;
  int tokens = 0;
  int context = 0;  // a typical request's keys
  core::Dtype dtype = core::Dtype::kBfloat16;
  core::Format format = core::Format::kPlain;
  int latent_dim = 0;
  int rope_dim = 0;
  int key_dim = 0;  // this and value_dim are 0 in a call without projections
  int value_dim = 0;
  int expanded = 0;  // positions of a group
  bool is_newest = false;
  bool is_streamed = false;  // see suits_streaming
  int groups = 1;
  int shared_prefix = 0;   // 0, or more than `expanded`
  bool must_pack = false;  // on the CPU, and where the caller overrules the cost model with a kernel or splits

  bool operator==(const PathShape&) const = default;

  int shared_keys() const { return core::larger(shared_prefix - expanded, 0); }
  int own_keys() const { return core::larger(context - core::larger(expanded, shared_prefix), 1); }
  std::int64_t expanded_token_bytes() const {
    return std::int64_t{heads} * (key_dim + rope_dim + value_dim) * core::size_of(dtype);
  }
};

// What a further path must be estimated to gain, since the estimates are no better than this.
inline constexpr float kLeastGain = 1.08F;

// The first path is the expanded one, or without it the shared one.
struct Shares {
  int chunks = 1;
  int first_processors = 0;  // that it has to itself while the rest run beside it; 0 if they run in turn
  // Whether the shared positions have a path of their own. Otherwise each request reads them, mostly from L2.
  bool packs_prefix = false;
  core::StreamSchedule streams;  // if the shape is_streamed
  float estimated_us = core::kInf;
};

// Whether Hopper's own kernel for expanded keys serves these widths. Elsewhere that path is `attention`.
bool suits_streaming(const PathShape& shape, const Target& target);

const core::AttentionKernel& expanded_kernel(const core::AttentionProblem& problem, const Target& target);
bool has_expanded_kernel(const PathShape& shape, const Target& target);

bool has_clusters(const core::MlaKernel& kernel);
// The latent kernel for a share of the device, given the best one for as many multiprocessors.
const core::MlaKernel& without_clusters(const core::MlaKernel& kernel, const Target& target);

// Of a call that expands and packs nothing.
float unpacked_us(const PathShape& shape, const Target& target);

// It bounds the workspace, and does not depend on the context.
int most_chunks(const PathShape& shape, const Target& target);
Shares best_shares(const PathShape& shape, const Target& target);
// Of expanding as many positions as the call has query tokens.
float extension_us(const PathShape& shape, const Target& target);

// The expanded path without its tensors. Its requests are each chunk of each group.
core::AttentionProblem expanded_problem(const PathShape& shape, int chunks);

// The same problem for choosing a kernel, which takes the capacity for the number of keys.
template <class Problem>
Problem with_keys(Problem problem, int keys) {
  problem.page_table.capacity = keys;
  return problem;
}

inline Target with_processors(Target target, int processors) {
  target.launch.device.processors = processors;
  return target;
}

}  // namespace latentia::runtime
