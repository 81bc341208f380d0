// The value product over an FP8 tile: output^T [channels x rows] += V^T [channels x keys] * P^T, with V in registers.
//
// A warp has 64 adjacent channels. Of every 16 keys, a thread reads 8 channels of 4, and decodes them to
// bf16(code * scale) as its part of four operands. bf16 keeps the whole range of the values and of the weights.
#pragma once

#include <cute/algorithm/tuple_algorithms.hpp>

#include "cuda/mla/block.cuh"
#include "cuda/tile/fp8_decode.cuh"
#include "cuda/tile/fp8_tile.cuh"
#include "cuda/tile/fragment.cuh"

namespace latentia::gpu {

template <class Tile, int kRows>
class Fp8Values {
  static constexpr core::Fp8Layout kLayout = Tile::kLayout;
  static constexpr int kBlocks = 4;
  static constexpr int kOwnKeys = 4;
  using Pair = __nv_bfloat162;

 public:
  using Sums = RowsOnNAdjacent<kRows, kBlocks>;
  static constexpr int kWidth = 2 * kBlocks * kSlabColumns;

  __device__ __forceinline__ static void add(const Tile& tile, Sums& sums, auto await_turn) {
    const Scales scales(tile);
    Codes codes = read_codes(tile, 0);
    const bool has_rope = kLayout.rope_is_value && warp_index() == kValueWarps - 1;

    // Only the decoding differs between warps: all four of a warpgroup must run the same wgmma.
    fence_sums(sums.values);
#pragma unroll
    for (int step = 0; step < Tile::kSteps; ++step) {
      const Pair high[] = {scales.of(scales.high, step, 0), scales.of(scales.high, step, 1)};
      cute::warpgroup_wait<kPending>();
      uint4 operands[kBlocks];
      if (has_rope) {
        read_rope(tile, step, operands);
      } else if (scales.are_plain) [[likely]] {
        decode(codes, operands, [&](Pair code, int half) { return code * high[half]; });
      } else {
        const Pair low[] = {scales.of(scales.low, step, 0), scales.of(scales.low, step, 1)};
        const Pair gain = __float2bfloat162_rn(scales.are_large ? kCodeShortfall : 1);
        decode(codes, operands,
               [&](Pair code, int half) { return __hfma2(code * gain, high[half], code * gain * low[half]); });
      }
      if (step == 0) await_turn();
      cute::warpgroup_arrive();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        Wgmma<__nv_bfloat16, kRows>::multiply(sums.values + block * Sums::kPerBlock, operands[block],
                                              tile.weights_of_step(step));
      }
      cute::warpgroup_commit_batch();
      if (step + 1 < Tile::kSteps) codes = read_codes(tile, step + 1);
    }
  }

 private:
  // Batches of products that may run while the next is decoded. Wider sums leave no registers for one, and the other
  // warpgroups keep the tensor cores busy instead.
  static constexpr int kPending = kRows <= 16 ? 1 : 0;

  __device__ __forceinline__ static int first_channel() { return threadIdx.x / 4 * Sums::kAdjacent; }

  // The tile's scales for the thread's channels, each as the sum of two bf16 numbers. The lanes that share a group
  // hold them between them, in pairs of adjacent keys.
  struct Scales {
    static constexpr int kGroupChannels = kLayout.latent_dim / kLayout.groups;
    static constexpr int kLanes = core::smaller(kGroupChannels / Sums::kAdjacent * 4, kWarpSize);
    static constexpr int kPairs = Tile::kKeys / 2 / kLanes;

    std::uint32_t high[kPairs];
    std::uint32_t low[kPairs];
    bool are_large;  // too large to include kCodeShortfall, as they otherwise do
    bool are_plain;  // not large, and with no low parts

    __device__ __forceinline__ explicit Scales(const Tile& tile) {
      const int group = min(first_channel() / kGroupChannels, kLayout.groups - 1);
      float2 scales[kPairs];
      bool is_large = false;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const int key = 2 * (i * kLanes + threadIdx.x % kLanes);
        scales[i] = {tile.scale(key, group), tile.scale(key + 1, group)};
        is_large |= !(fabsf(scales[i].x) < 255) | !(fabsf(scales[i].y) < 255);
      }
      are_large = __any_sync(kAllLanes, is_large);
      const float gain = are_large ? 1 : kCodeShortfall;
      bool has_low = false;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const float2 scale = {scales[i].x * gain, scales[i].y * gain};
        high[i] = pack_pair<__nv_bfloat16>(scale.x, scale.y);
        const float2 rounded = floats_of_bf16(high[i]);
        const bool is_exact = kLayout.scales == core::ScalePlace::kPageEnd;  // e8m0 is
        low[i] = is_exact ? 0 : pack_pair<__nv_bfloat16>(scale.x - rounded.x, scale.y - rounded.y);
        has_low |= low[i] != 0;
      }
      are_plain = !__any_sync(kAllLanes, has_low | is_large);
    }

    // For the thread's first or last two keys of a step.
    __device__ __forceinline__ static Pair of(const std::uint32_t (&parts)[kPairs], int step, int half) {
      const int first_pair = (step * kStepDepth + half * 8) / 2;
      return pair_of<Pair>(value_in_kindred_lane<(kWarpSize - kLanes) | 3>(parts[first_pair / kLanes], first_pair));
    }
  };

  struct Codes {
    uint2 of_key[kOwnKeys];
  };

  __device__ __forceinline__ static int key_of(int step, int own) {
    return step * kStepDepth + threadIdx.x % 4 * 2 + own / 2 * 8 + own % 2;
  }

  __device__ __forceinline__ static Codes read_codes(const Tile& tile, int step) {
    Codes codes;
#pragma unroll
    for (int own = 0; own < kOwnKeys; ++own) {
      codes.of_key[own] = tile.template at<uint2>(key_of(step, own), first_channel());
    }
    return codes;
  }

  // An operand's registers hold its two channels for the thread's first two keys, and then for its last two.
  __device__ __forceinline__ static void decode(const Codes& codes, uint4 (&operands)[kBlocks], auto scaled) {
    cute::for_each(cute::make_int_sequence<kBlocks>{}, [&](auto block) {
      constexpr int kByte = block % 2 * 2;
      const auto word = [&](int own) { return block < 2 ? codes.of_key[own].x : codes.of_key[own].y; };
      operands[block] = {word_of(scaled(short_bf16_of_codes<kByte>(word(0), word(1)), 0)),
                         word_of(scaled(short_bf16_of_codes<kByte + 1>(word(0), word(1)), 0)),
                         word_of(scaled(short_bf16_of_codes<kByte>(word(2), word(3)), 1)),
                         word_of(scaled(short_bf16_of_codes<kByte + 1>(word(2), word(3)), 1))};
    });
  }

  __device__ __forceinline__ static void read_rope(const Tile& tile, int step, uint4 (&operands)[kBlocks]) {
    constexpr int kLowHalves = 0x5410;
    constexpr int kHighHalves = 0x7632;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int offset = kLayout.rope_offset() + 2 * (first_channel() - kLayout.latent_dim) + 4 * block;
      const auto word = [&](int own) { return tile.template at<std::uint32_t>(key_of(step, own), offset); };
      operands[block] = {__byte_perm(word(0), word(1), kLowHalves), __byte_perm(word(0), word(1), kHighHalves),
                         __byte_perm(word(2), word(3), kLowHalves), __byte_perm(word(2), word(3), kHighHalves)};
    }
  }
};

}  // namespace latentia::gpu
