// The lists of MLA kernels, dense and sparse, and how each is launched.
#include <algorithm>
#include <array>
#include <vector>

#include "cuda/backend.h"
#include "cuda/mla/layout.h"
#include "cuda/mla/mma/kernels.h"
#include "cuda/mla/params.h"
#include "cuda/mla/refusals.h"
#include "cuda/mla/teams.h"

namespace latentia::gpu {
namespace {

using core::MlaProblem;
using core::SparseMlaProblem;

// Of the kernel that an invariant call takes where each one may round in its own way.
int invariant_rows(int heads) { return heads <= 16 ? 16 : heads <= 32 ? 32 : 64; }

// A dense kernel has a configuration for 16-bit caches, one for packed FP8, and one for uniform formats with each kind
// of query.
template <class Config, class Fp8>
struct Dense {
  using Problem = MlaProblem;

  static constexpr int kRows = Config::kValue.rows;

  static bool is_plain(const Problem& problem) { return problem.cache.format == core::Format::kPlain; }
  static bool is_packed(const Problem& problem) { return core::is_packed_fp8(problem.cache.format); }
  static MlaConfig config(const Problem& problem) {
    if (is_plain(problem)) return Config::kValue;
    if (is_packed(problem)) return Fp8::kValue;
    if (kRows == 16 && problem.cache.format == core::Format::kInt4) return Rows16Int4::kValue;
    return problem.q_is_e4m3 ? RowsCoded<kRows, 1>::kValue : RowsCoded<kRows, 2>::kValue;
  }

  static std::string refusal(const Problem& problem, const core::Device& device) {
    if (Config::kValue.cluster > 1 && !is_plain(problem)) return "cache must be bf16 or fp16";
    if (kRows > kMostIntegerRows && core::has_integer_codes(problem.cache.format))
      return "cache must not be int8 or int4";
    return hopper_refusal(problem, device);
  }

  // The two mainloops round differently, so an invariant call chooses between them by its head count alone.
  static bool suits_invariant(const Problem& problem) {
    if (is_packed(problem)) return kRows == invariant_rows(problem.heads);
    if (core::has_integer_codes(problem.cache.format)) {
      return kRows == std::min(invariant_rows(problem.heads), kMostIntegerRows);
    }
    return Config::kValue.has_few_rows() == (problem.heads <= Rows32::kValue.rows);
  }

  static void launch(const Problem& problem, const core::Schedule& schedule, const Partials& partials,
                     const core::Launch& launch) {
    constexpr int kClusterRows = Config::kValue.cluster * kRows;
    const bool reads_once = schedule.units_per_request.value() == 1 && schedule.unit_rows == kClusterRows;
    const MlaParams params{describe_keys(problem.cache, reads_once), problem, schedule, partials};
    if (is_packed(problem)) return launch_mla_packed<Fp8>(params, launch);
    (is_plain(problem) ? launch_mla<Config> : launch_mla_coded<kRows>)(params, launch);
  }
};

// A sparse kernel has one for 16-bit caches and one for FP8.
template <class Plain, class Fp8>
struct Sparse {
  using Problem = SparseMlaProblem;

  static bool is_plain(const Problem& problem) { return problem.cache().format == core::Format::kPlain; }
  static MlaConfig config(const Problem& problem) { return is_plain(problem) ? Plain::kValue : Fp8::kValue; }
  static std::string refusal(const Problem& problem, const core::Device& device) {
    return hopper_refusal(problem, device);
  }

  static bool suits_invariant(const Problem& problem) { return Plain::kValue.rows == invariant_rows(problem.heads); }

  static void launch(const Problem& problem, const core::Schedule& schedule, const Partials& partials,
                     const core::Launch& launch) {
    (is_plain(problem) ? launch_sparse_mla<Plain>
                       : launch_mla_packed<Fp8, SparseMlaParams>)({problem, schedule, partials}, launch);
  }
};

template <class Kind>
float estimated_us(const typename Kind::Problem& problem, const core::Device& device) {
  if (problem.batch_invariant && !Kind::suits_invariant(problem)) return kLastResortUs;
  return best_layout(Kind::config(problem), workload_of(problem), device).estimated_us;
}

// It is the same for all the kernels that selection may take, since that choice follows the width of the page table or
// the lists.
template <class Kind>
std::size_t workspace_bytes(const typename Kind::Problem& problem, const core::Device& device) {
  const bool has_few_rows = Kind::config(problem).has_few_rows();
  const MlaConfig largest = problem.batch_invariant && has_few_rows ? Rows32::kValue : Rows64::kValue;
  return partials_bytes(largest, problem, cache_of(problem).value_width(), device);
}

template <class Kind>
void run(const typename Kind::Problem& problem, const core::Launch& launch) {
  run_teams(Kind::config(problem), problem, cache_of(problem).value_width(), launch, Kind::launch);
}

template <class Kind>
constexpr core::Kernel<typename Kind::Problem> listed(std::string_view name, std::string_view summary) {
  return {name, summary, Kind::refusal, estimated_us<Kind>, workspace_bytes<Kind>, run<Kind>};
}

constexpr std::array kDense{
    listed<Dense<Rows16, Rows16Fp8>>("sm90_rows16", "Hopper, 16 query rows a block, keys on the M side"),
    listed<Dense<Rows32, Rows32Fp8>>("sm90_rows32", "Hopper, 32 query rows a block, keys on the M side"),
    listed<Dense<Rows64, Rows64Fp8>>("sm90_rows64", "Hopper, 64 query rows a block, queries in registers"),
    listed<Dense<Rows64Paired, Rows64Fp8>>("sm90_rows64_paired",
                                           "Hopper, two blocks of 64 query rows that share each key tile"),
};

constexpr std::array kSparse{
    listed<Sparse<Rows16Listed, Rows16Fp8>>("sm90_sparse_rows16", "Hopper, 16 heads a block"),
    listed<Sparse<Rows32Listed, Rows32Fp8>>("sm90_sparse_rows32", "Hopper, 32 heads a block"),
    listed<Sparse<Rows64Listed, Rows64Fp8>>("sm90_sparse_rows64", "Hopper, 64 heads a block"),
};

template <class Problem>
std::vector<core::Kernel<Problem>> with_mma_kernels(std::span<const core::Kernel<Problem>> hopper) {
  std::vector<core::Kernel<Problem>> all(hopper.begin(), hopper.end());
  for (const auto& mma : mma_kernels<Problem>()) all.push_back(mma.kernel);
  return all;
}

}  // namespace

std::span<const core::MlaKernel> mla_kernels() {
  static const auto kernels = with_mma_kernels<MlaProblem>(kDense);
  return kernels;
}

std::span<const core::SparseMlaKernel> sparse_mla_kernels() {
  static const auto kernels = with_mma_kernels<SparseMlaProblem>(kSparse);
  return kernels;
}

}  // namespace latentia::gpu
