// The ways from a tile's sums to the output: straight from registers, through TMA, or summed across a cluster.
//
// A quad is a thread's four sums for 8 tokens: its upper row for two adjacent tokens, and then its lower row.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/matmul/expand.cuh"
#include "cuda/matmul/hopper/stage.cuh"
#include "cuda/tile/elements.cuh"

namespace latentia::gpu {

inline constexpr int kQuadTokens = 8;

template <int kTokens>
struct Q8Sums {
  static constexpr int kQuads = kTokens / kQuadTokens;

  float values[4 * kQuads];

  __device__ __forceinline__ float4 quad(int index) const {
    return {values[4 * index], values[4 * index + 1], values[4 * index + 2], values[4 * index + 3]};
  }
};

// The two adjacent rows that a lane has of a warp's panel.
class RowPair {
 public:
  __device__ __forceinline__ RowPair(const Q8Params& params, const Q8Job& job, int warp)
      : params_(params), row_(job.first_row + warp * core::kQ8PanelRows + lane_index() / 4 * 2) {
    const core::Q8Problem& problem = params.problem;
    if (problem.bias == nullptr || job.expert >= problem.weights.experts) return;
    const void* biases = static_cast<const std::byte*>(problem.bias) +
                         std::int64_t{job.expert} * problem.weights.rows * core::size_of(problem.bias_dtype);
    if (has_row(0)) bias.x = load_floats<1>(biases, row_, problem.bias_dtype).values[0];
    if (has_row(1)) bias.y = load_floats<1>(biases, row_ + 1, problem.bias_dtype).values[0];
  }

  // Calls `action` with a function that stores a quad, given its index.
  template <class Element>
  __device__ __forceinline__ void with_store(auto column_of, auto action) const {
    const auto act = [&]<class Out>(Out) {
      action([&](int quad, float4 sums) {
        const int column = quad * kQuadTokens + lane_index() % 4 * 2;
        store<Out>(column_of(column), sums.x, sums.z);
        store<Out>(column_of(column + 1), sums.y, sums.w);
      });
    };
    params_.problem.out_dtype == core::Dtype::kFloat32 ? act(float{}) : act(Element{});
  }

  float2 bias{};

 private:
  __device__ __forceinline__ bool has_row(int i) const { return row_ + i < params_.problem.weights.rows; }

  template <class Out>
  __device__ __forceinline__ void store(Q8Column column, float upper, float lower) const {
    using Both = Packet<Out, 2>;
    const float2 values{fmaf(upper, column.factor, bias.x), fmaf(lower, column.factor, bias.y)};
    Both both;
    if constexpr (sizeof(Out) == 2) {
      both = pair_of<Both>(pack_pair<Out>(values.x, values.y));
    } else {
      both = {values.x, values.y};
    }
    Out* out = reinterpret_cast<Out*>(params_.problem.out.data + column.offset) + row_;
    if (column.is_live & has_row(0) & params_.stores_pairs) *reinterpret_cast<Both*>(out) = both;
    if (column.is_live & has_row(0) & !params_.stores_pairs) out[0] = both.values[0];
    if (column.is_live & has_row(1) & !params_.stores_pairs) out[1] = both.values[1];
  }

  const Q8Params& params_;
  int row_;
};

// One warpgroup's 16-bit results, which TMA stores while the next tile is multiplied. Its first thread issues that.
template <int kTokens>
class StagedResults {
 public:
  template <class Element>
  __device__ __forceinline__ void store(const Q8Params& params, const Q8Job& job, const Q8Sums<kTokens>& sums,
                                        float2 bias, int warp) {
    const int warpgroup = warp / kWarpgroupWarps;
    const auto barrier = static_cast<cutlass::arch::ReservedNamedBarriers>(kFirstResultsBarrier + warpgroup);
    await_last_store();
    cutlass::arch::NamedBarrier::sync(kWarpgroupSize, barrier);
    const int row_pair = warp % kWarpgroupWarps * (core::kQ8PanelRows / 2) + lane_index() / 4;
    const auto word = [&](int token) {
      return reinterpret_cast<std::uint32_t*>(&slab_.chunk(lane_index() % 4 * 2 + token, row_pair / 4)) + row_pair % 4;
    };
    std::uint32_t* const words[] = {word(0), word(1)};
#pragma unroll
    for (int index = 0; index < sums.kQuads; ++index) {
      const float4 quad = sums.quad(index);
      words[0][index * sizeof(Atom) / 4] = pack_pair<Element>(quad.x + bias.x, quad.z + bias.y);
      words[1][index * sizeof(Atom) / 4] = pack_pair<Element>(quad.y + bias.x, quad.w + bias.y);
    }
    cutlass::arch::fence_view_async_shared();
    cutlass::arch::NamedBarrier::sync(kWarpgroupSize, barrier);
    if (threadIdx.x % kWarpgroupSize == 0) {
      cute::SM90_TMA_STORE_4D::copy(&params.out, &slab_, job.first_row + warpgroup * kSlabColumns, job.first_token, 0,
                                    0);
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

  __device__ __forceinline__ static void await_last_store() { cute::tma_store_wait<0>(); }

 private:
  Slab<kTokens> slab_;
};

// The blocks that split a tile deal each warp's quads round the cluster, to the same warp of every block. That warp
// adds up those that it is dealt, in the order of the splits.
//
// This memory is the ring's, so the cluster meets first. Each warp then waits on an mbarrier of its own, `dealt`. No
// block exits before all that is sent to it has arrived.
template <int kTokens>
class SplitSums {
  static constexpr int kQuads = Q8Sums<kTokens>::kQuads;

 public:
  __device__ __forceinline__ static void meet() {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  __device__ __forceinline__ void deal(const Q8Params& params, const Q8Sums<kTokens>& sums, int warp,
                                       cutlass::arch::ClusterTransactionBarrier& dealt) {
    const int splits = params.splits.value();
    const int own_quads = params.splits.quotient(kQuads - first_own(params, warp) + splits - 1);
    if (cute::elect_one_sync()) dealt.arrive_and_expect_tx(own_quads * splits * sizeof(parts_[0][0]));
    __syncwarp();
    meet();
    const int split = params.splits.remainder(blockIdx.x);
#pragma unroll
    for (int index = 0; index < kQuads; ++index) {
      const int owner = params.splits.remainder(index + warp);
      float4* place = &parts_[index - params.splits.remainder(index) + split][warp][lane_index()];
      const float4 quad = sums.quad(index);
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
              cute::set_block_rank(cute::cast_smem_ptr_to_uint(place), owner)),
          "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(&dealt), owner)), "f"(quad.x), "f"(quad.y), "f"(quad.z),
          "f"(quad.w)
          : "memory");
    }
    dealt.wait(0);
  }

  __device__ __forceinline__ void add_up(const Q8Params& params, int warp, auto store) const {
    const int splits = params.splits.value();
    const int own = first_own(params, warp);
#pragma unroll 2
    for (int first = 0; first + own < kQuads; first += splits) {
      float4 total = parts_[first][warp][lane_index()];
#pragma unroll
      for (int from = 1; from < kMostSplits; ++from) {
        if (from == splits) break;
        const float4 part = parts_[first + from][warp][lane_index()];
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      store(first + own, total);
    }
  }

 private:
  __device__ __forceinline__ static int first_own(const Q8Params& params, int warp) {
    return params.splits.remainder(blockIdx.x + kTilePanels * params.splits.value() - warp);
  }

  float4 parts_[kQuads + kMostSplits - 1][kTilePanels][kWarpSize];
};

}  // namespace latentia::gpu
