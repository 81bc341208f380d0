// Scores over an FP8 tile for queries or keys beyond fp16's range. It is several times slower, and needs only one warp.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "cuda/mla/block.cuh"
#include "cuda/tile/fp8_decode.cuh"
#include "cuda/tile/fp8_tile.cuh"
#include "cuda/tile/fragment.cuh"

namespace latentia::gpu {

// Multiplies the warp's 16 keys, as bf16(code * scale), by the caller's own queries. mma.sync leaves its sums in the
// same places as wgmma. Each thread takes 4 adjacent channels of every 16, from both operands.
template <class Tile, int kRows>
__device__ __forceinline__ void multiply_wide(auto rows, const Tile& tile, RowsOnN<kRows, 1>& scores) {
  constexpr core::Fp8Layout kLayout = Tile::kLayout;
  const auto& problem = rows.params.problem;
  const unsigned thread = late_thread_index();
  const int first_key = scores.first_column(thread);
  scores = {};
#pragma unroll 1
  for (int first = 0; first < kLayout.latent_dim + kLayout.kRopeDim; first += kStepDepth) {
    const bool is_rope = first >= kLayout.latent_dim;
    const int channel = first - (is_rope ? kLayout.latent_dim : 0) + thread % 4 * 4;
    const auto channels_of = [&](int key) {
      if (is_rope) return tile.template at<uint2>(key, kLayout.rope_offset() + 2 * channel);
      const auto codes = tile.template at<std::uint32_t>(key, channel);
      const float scale = tile.scale(key, channel / (kLayout.latent_dim / kLayout.groups));
      const auto scaled = [&](__half2 pair) {
        return pack_pair<__nv_bfloat16>(__low2float(pair) * scale, __high2float(pair) * scale);
      };
      return make_uint2(scaled(fp16_of_codes<0>(codes)), scaled(fp16_of_codes<1>(codes)));
    };
    const uint2 upper = channels_of(first_key);
    const uint2 lower = channels_of(first_key + 8);
#pragma unroll
    for (int block = 0; block < kRows / 8; ++block) {
      const int row = block * 8 + thread % kWarpSize / 4;
      const auto* words = reinterpret_cast<const uint2*>(rows.chunks(is_rope ? problem.q_rope : problem.q_latent, row));
      const uint2 query = rows.is_live(row) ? words[channel / 4] : uint2{};
      float* sums = scores.values + 4 * block;
      cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(sums[0], sums[1], sums[2], sums[3], upper.x, lower.x, upper.y, lower.y,
                                                query.x, query.y, sums[0], sums[1], sums[2], sums[3]);
    }
  }
}

}  // namespace latentia::gpu
