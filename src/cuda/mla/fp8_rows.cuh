// The mainloop over FP8 keys. Both products are transposed, as in few_rows.cuh, which makes the keys the operand that
// wgmma takes from registers. So each product decodes them for itself, and they are never expanded in memory.
//
// The score product runs in fp16 (fp16_range.cuh), which takes half the instructions of bf16. A warp whose queries or
// keys do not fit does them again in bf16 (wide_scores.cuh). The rotary part and the value product (fp8_values.cuh) are
// always bf16.
#pragma once

#include "cuda/mla/fp16_range.cuh"
#include "cuda/mla/fp8_values.cuh"
#include "cuda/mla/transposed.cuh"
#include "cuda/mla/wide_scores.cuh"

namespace latentia::gpu {

template <core::Format kFormat, int kRows>
struct Fp8Rows {
  using Element = __nv_bfloat16;
  using Tile = Fp8Tile<kFormat, kRows>;
  using Values = Fp8Values<Tile, kRows>;
  using Scores = RowsOnN<kRows, 1>;
  using Sums = typename Values::Sums;
  static constexpr int kValueWidth = Values::kWidth;

  static constexpr bool kCanFail = true;
  static constexpr bool kTensorBound = kRows == 64;
  static constexpr bool kTakesTurns = true;

  static constexpr core::Fp8Layout kLayout = Tile::kLayout;
  static constexpr int kSlabs = kLayout.latent_dim / kSlabColumns;

  class ScoreWarps : public TransposedScoreWarps<kRows, kSlabs> {
   public:
    using ScoreWarps::TransposedScoreWarps::TransposedScoreWarps;

    // Each warp converts the rows that it copied, while the later ones arrive.
    __device__ __forceinline__ void load_queries(auto rows, auto requested) {
      this->request_queries(rows);
      requested();
      const unsigned thread = late_thread_index();
      QueryNarrower narrower(rows.params.problem.scale);
#pragma unroll 1
      for (int first = 0; first < kRows; first += kQueryRowsAtOnce) {
        cutlass::arch::cp_async_wait<kRows / kQueryRowsAtOnce - 1>();
        cutlass::arch::cp_async_fence();  // an empty group, so that the same wait admits the next rows
        __syncwarp();
        narrower.convert(this->storage_.queries, first + warp_in_group(thread) * 4, thread % kWarpSize);
      }
      cutlass::arch::fence_view_async_shared();
      queries_fit_ = !this->any(!narrower.all_fit());
    }

    // What the scores of multiply() must be multiplied by.
    __device__ __forceinline__ static float factor(const auto& problem) {
      return core::reciprocal(query_gain(problem.scale) * kKeyGain);
    }

    // Calls `queued` once the tensor cores have work, and `issued` as they near its end. False if the warp must redo().
    __device__ __forceinline__ bool multiply(const Tile& tile, Scores& scores, auto queued, auto issued) {
      const SharedOperand queries(this->storage_.queries[0]);
      const auto query_step = [&](int step) { return queries.slab_step(step, sizeof(Slab<kRows>)); };
      const uint4* keys = &tile.rows[warp_in_group() * 16 + threadIdx.x % 16][threadIdx.x / 16 % 2];
      uint4 rope[kSlabSteps];
#pragma unroll
      for (int step = 0; step < kSlabSteps; ++step) rope[step] = read_matrices(keys[Tile::kRopeChunk + 2 * step]);
      uint4 codes[kBatchSteps / 2];
      const auto read_codes = [&](int first_step) {
#pragma unroll
        for (int i = 0; i < kBatchSteps / 2; ++i) codes[i] = read_matrices(keys[first_step + 2 * i]);
      };
      read_codes(0);
      const KeyScales scales(tile);

      begin_products(scores.values);
#pragma unroll
      for (int step = 0; step < kSlabSteps; ++step) {
        Wgmma<Element, kRows>::multiply(scores.values, rope[step], query_step(kSteps + step), step > 0);
      }
      cute::warpgroup_commit_batch();
      __half2 multipliers;
      __half2 next_multipliers = scales.of_group(0);
      const bool fits = __all_sync(kAllLanes, queries_fit_ & scales.suit_fp16);
      queued();

      // A batch of steps is decoded while the one before it is multiplied.
#pragma unroll
      for (int first = 0; first < kSteps; first += kBatchSteps) {
        uint4 operands[kBatchSteps];
#pragma unroll
        for (int i = 0; i < kBatchSteps; ++i) {
          if (const int group = (first + i) / kGroupSteps; (first + i) % kGroupSteps == 0) {
            multipliers = next_multipliers;
            if (group + 1 < kLayout.groups) next_multipliers = scales.of_group(group + 1);
          }
          const uint4& words = codes[i / 2];
          operands[i] = i % 2 == 0 ? decode(words.x, words.y, multipliers) : decode(words.z, words.w, multipliers);
        }
        if (first + kBatchSteps < kSteps) read_codes(first + kBatchSteps);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kBatchSteps; ++i) {
          Wgmma<__half, kRows>::multiply(scores.values, operands[i], query_step(first + i));
        }
        cute::warpgroup_commit_batch();
        if (first == kSteps - kStepsAfterTurn) issued();
        if (first + kBatchSteps < kSteps) cute::warpgroup_wait<1>();
      }
      await_batches(scores.values);
      return fits;
    }

    __device__ __forceinline__ static void redo(auto rows, const Tile& tile, Scores& scores) {
      multiply_wide(rows, tile, scores);
    }

   private:
    static constexpr int kSteps = kSlabs * kSlabSteps;
    static constexpr int kGroupSteps = kSteps / kLayout.groups;
    // Longer batches are faster, where the registers allow them.
    static constexpr int kBatchSteps = kRows == 16 || (kRows == 64 && kLayout.groups <= 4) ? 4 : 2;
    static constexpr int kStepsAfterTurn = kRows == 64 ? 4 : 8;

    // The scales of a thread's two keys, in fp16. The four lanes that have those keys hold the groups between them.
    struct KeyScales {
      std::uint32_t own[core::ceil_div(kLayout.groups, 4)];
      bool suit_fp16 = true;

      __device__ __forceinline__ explicit KeyScales(const Tile& tile) {
#pragma unroll
        for (int i = 0; 4 * i < kLayout.groups; ++i) {
          const int key = Scores::first_column(threadIdx.x);
          const int group = min(4 * i + threadIdx.x % 4, kLayout.groups - 1);
          const float2 scales = {tile.scale(key, group), tile.scale(key + 8, group)};
          own[i] = pack_pair<__half>(scales.x * kKeyGain, scales.y * kKeyGain);
          suit_fp16 &= suits_fp16(scales.x) & suits_fp16(scales.y);
        }
      }

      __device__ __forceinline__ __half2 of_group(int group) const {
        return pair_of<__half2>(__shfl_sync(kAllLanes, own[group / 4], group % 4, 4));
      }
    };

    // 4 adjacent codes of two keys.
    __device__ __forceinline__ static uint4 decode(std::uint32_t first, std::uint32_t second, __half2 multipliers) {
      const __half2 of_first = __low2half2(multipliers);
      const __half2 of_second = __high2half2(multipliers);
      return {word_of(fp16_of_codes<0>(first) * of_first), word_of(fp16_of_codes<0>(second) * of_second),
              word_of(fp16_of_codes<1>(first) * of_first), word_of(fp16_of_codes<1>(second) * of_second)};
    }

    bool queries_fit_ = false;
  };

  __device__ __forceinline__ static void add_values(const Tile& tile, int /*half*/, Sums& sums, auto await_turn) {
    Values::add(tile, sums, await_turn);
  }
};

}  // namespace latentia::gpu
