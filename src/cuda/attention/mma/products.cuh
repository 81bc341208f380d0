// A warp's two products, by mma.sync: its queries, which stay in registers, with a stage's keys, and the weights with
// its values. e4m3 codes are converted on their way from the stage into an operand.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "cuda/attention/mma/job_list.cuh"
#include "cuda/tile/l2.cuh"

namespace latentia::gpu::mma_attention {

// A sum over channels may take them in any order, so a thread has whole chunks of its queries and of the keys.
template <class Traits>
class Queries {
  using Operand = typename Traits::Operand;
  using Keys = typename Traits::Keys;
  static constexpr int kWords = Traits::kKeyWidth / 8;  // that a thread has of a row
  static constexpr int kChunkWords = Traits::kChunkValues / 2;

  static constexpr int kStepBytes = Traits::kConfig.step_bytes();
  // Operands that lie in what a step leaves of a stage, for want of registers.
  static constexpr int kParked = (Traits::kStageBytes - kStepBytes) / (kWarpSize * sizeof(uint4));

 public:
  // The thread's first chunk of each of its rows, and the channels from there on.
  struct Rows {
    const std::byte* chunks[2];
    int widths[2];
  };

  __device__ __forceinline__ static Rows rows_of(const Params& params, const Seat& seat, Job::Rows job) {
    const core::AttentionProblem& problem = params.problem;
    const unsigned thread = late_thread_index();
    const int first = thread % 4 * Traits::kChunkValues;
    Rows rows;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Row row(params, seat, job.queries, own_row(thread, i));
      rows.chunks[i] = problem.q.at(job.request_index, job.first_token + row.query, row.head) + 2 * first;
      rows.widths[i] = row.is_live ? problem.cache.keys.width - first : 0;
    }
    return rows;
  }

  __device__ __forceinline__ static void prefetch(const Rows& rows) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int channel = 0; channel < Traits::kKeyWidth; channel += kLineBytes / 2) {
        if (channel < rows.widths[i]) prefetch_line(rows.chunks[i] + 2 * channel);
      }
    }
  }

  // Starts to read them.
  __device__ __forceinline__ void request(const Rows& rows) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int word = 0; word < kWords; word += 4) {
        const int channel = word / kChunkWords * 4 * Traits::kChunkValues + word % kChunkWords * 2;
        uint4 chunk{};
        if (channel < rows.widths[i]) chunk = *reinterpret_cast<const uint4*>(rows.chunks[i] + 2 * channel);
        words_[i][word] = chunk.x, words_[i][word + 1] = chunk.y;
        words_[i][word + 2] = chunk.z, words_[i][word + 3] = chunk.w;
      }
    }
  }

  // Makes operands of them. `stage` is one of the warp's own.
  __device__ __forceinline__ void receive(const Params& params, const Seat& seat, const Job& job, std::byte* stage) {
    if constexpr (Traits::kIsFp8) {
      const core::AttentionProblem& problem = params.problem;
      const float key_scale = problem.cache.keys.scale.at(job.rows.request_index, params.packing.kv_head(seat.pack));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        factors_[i] = problem.q_dtype == core::Dtype::kBfloat16 ? narrow(words_[i]) : 1;
        factors_[i] *= problem.scale * key_scale;
      }
    }
    // An operand's registers are adjacent, and so are a load's. After a mere copy, ptxas would move them at every step.
    parked_ = reinterpret_cast<uint4*>(stage + kStepBytes) + lane_index();
    const unsigned zero = opaque_zero(params);
#pragma unroll
    for (int j = 0; j < kWords; j += 2) {
      step(j / 2) = {words_[0][j] | zero, words_[1][j] | zero, words_[0][j + 1] | zero, words_[1][j + 1] | zero};
    }
  }

  // What turns a raw score of an e4m3 cache into a logit.
  __device__ __forceinline__ float factor(int i) const { return factors_[i]; }

  __device__ __forceinline__ typename Traits::Scores multiply(const std::byte* stage) {
    typename Traits::Scores scores = {};
    const unsigned first = Keys::offset_of(lane_index() / 4, lane_index() % 4);
#pragma unroll
    for (int chunk = 0; chunk < Keys::kChunks; chunk += 4) {
      const int word = chunk / 4 * kChunkWords;
#pragma unroll
      for (int block = 0; block < Traits::kStepKeys / 8; ++block) {
        const auto keys = *reinterpret_cast<const uint4*>(Keys::moved(stage, first, 8 * block, chunk));
        const std::uint32_t parts[] = {keys.x, keys.y, keys.z, keys.w};
#pragma unroll
        for (int j = 0; j < kChunkWords; j += 2) {
          const uint4 rows = step((word + j) / 2);
          if constexpr (Traits::kIsFp8) {
            multiply_add<Operand>(scores, block, rows, fp16_pair<0>(parts[j / 2]), fp16_pair<1>(parts[j / 2]));
          } else {
            multiply_add<Operand>(scores, block, rows, parts[j], parts[j + 1]);
          }
        }
      }
    }
    return scores;
  }

 private:
  __device__ __forceinline__ uint4& step(int i) { return i < kParked ? parked_[i * kWarpSize] : steps_[i]; }

  // Turns a bf16 row into fp16 by a power of two, and gives its inverse. Values down to 2^-31 of the row's largest stay
  // exact, which is beyond what the product's fp32 sums resolve.
  __device__ __forceinline__ static float narrow(std::uint32_t (&words)[kWords]) {
    __nv_bfloat162 largest{};
#pragma unroll
    for (const std::uint32_t word : words) largest = __hmax2(largest, __habs2(pair_of<__nv_bfloat162>(word)));
    const float2 pair = floats_of_bf16(word_of(largest));
    const float size = core::clamped(reduce_lanes<1, 2>(fmaxf(pair.x, pair.y), kLarger), 0x1p-100F, 0x1p127F);
    const unsigned exponent = (__float_as_uint(size) >> 23) - 14;
    const float gain = __uint_as_float((254 - exponent) << 23);
#pragma unroll
    for (std::uint32_t& word : words) {
      const float2 values = floats_of_bf16(word);
      word = pack_pair<__half>(values.x * gain, values.y * gain);
    }
    return __uint_as_float(exponent << 23);
  }

  std::uint32_t words_[2][kWords];
  uint4 steps_[kWords / 2];
  uint4* parked_;
  float factors_[2];
};

// Weights that meet e4m3 values are raised by this, so that fp16 holds those down to 2^-21 of the peak's in full.
template <class Traits>
inline constexpr float kWeightGain = Traits::kIsFp8 ? 128 : 1;

// With e4m3, each 16 columns of the sums hold their even channels and then their odd ones.
template <class Traits>
__device__ __forceinline__ void add_weighted_values(typename Traits::Scores& weights, const std::byte* stage,
                                                    typename Traits::Sums& sums) {
  using Operand = typename Traits::Operand;
  using Values = typename Traits::Values;
  if constexpr (Traits::kIsFp8) {
#pragma unroll
    for (float& weight : weights.values) weight *= kWeightGain<Traits>;
  }
  const unsigned lane = late_thread_index() % kWarpSize;
  const unsigned first = Values::offset_of(lane % 16, lane / 16);
#pragma unroll
  for (int key = 0; key < Traits::kStepKeys; key += 16) {
    const uint4 rows = pack_step<Operand>(weights, key / 16);
#pragma unroll
    for (int chunk = 0; chunk < Values::kChunks; chunk += 2) {
      std::uint32_t words[4];
      const std::byte* from = Values::moved(stage, first, key, chunk);
      cute::SM75_U16x8_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(from), words[0], words[1], words[2],
                                    words[3]);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        if constexpr (Traits::kIsFp8) {
          // A word has two channels of one key and then of the next, and an operand two keys of one channel.
          const std::uint32_t low = __byte_perm(words[2 * j], 0, 0x3120);
          const std::uint32_t high = __byte_perm(words[2 * j + 1], 0, 0x3120);
          const int block = 2 * (chunk + j);
          multiply_add<Operand>(sums, block, rows, fp16_pair<0>(low), fp16_pair<0>(high));
          multiply_add<Operand>(sums, block + 1, rows, fp16_pair<1>(low), fp16_pair<1>(high));
        } else {
          multiply_add<Operand>(sums, chunk + j, rows, words[2 * j], words[2 * j + 1]);
        }
      }
    }
  }
}

}  // namespace latentia::gpu::mma_attention
