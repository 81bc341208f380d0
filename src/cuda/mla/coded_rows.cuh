// The mainloop over a cache whose every value is a code: e4m3, int8 or int4. TMA loads the codes as if they were fewer
// 16-bit values, and both products are transposed, as in few_rows.cuh.
//
// e4m3 queries multiply e4m3 keys where they lie, in FP8. 16-bit ones multiply keys in fp16, decoded into registers.
// Values are always decoded: FP8 sums keep too few bits for a long context, and e4m3 weights too little range.
#pragma once

#include "cuda/mla/coded_queries.cuh"
#include "cuda/mla/codes.cuh"
#include "cuda/mla/row_major.cuh"
#include "cuda/mla/transposed.cuh"

namespace latentia::gpu {

template <class Codes, class Config>
struct CodedRows {
  static constexpr int kRows = Config::kValue.rows;
  static constexpr int kQueryBytes = Config::kValue.query_bytes;
  static constexpr int kKeyBlocks = Config::kValue.tile_keys / 64;

  using Element = typename Codes::Element;  // of the weights
  using CodeTile = KeyTile<Config::kValue.tile_keys, 512 * Codes::kBits / 16, kRows, Codes::kBits>;
  using Tile = std::conditional_t<Codes::kIsAffine, AffineTile<CodeTile>, CodeTile>;
  static constexpr int kBlocks = 4;
  using Sums = RowsOnNAdjacent<kRows, kBlocks>;
  static constexpr int kValueWidth = 512;

  static constexpr bool kCanFail = false;
  static constexpr bool kTensorBound = kRows == 64;
  static constexpr bool kTakesTurns = true;

  static constexpr int kLift = 7;  // the largest weights still fit fp16, headroom included

  __device__ __forceinline__ static float cache_scale(const core::PagedCache& cache) {
    return Codes::kIsAffine ? 1 : core::read_scale(cache, {0, 0}, 0);
  }
  __device__ __forceinline__ static float value_gain(const core::PagedCache& cache) {
    return cache_scale(cache) * Codes::kValueShortfall;
  }

  static constexpr int kQuerySlabs = kValueWidth * kQueryBytes / kLineBytes;
  using Base = TransposedScoreWarps<kRows, kQuerySlabs, kQueryBytes, kKeyBlocks>;

  struct RowMajorWarps : RowMajorScoreWarps<cute::float_e4m3_t, Tile> {
    using RowMajorWarps::RowMajorScoreWarps::RowMajorScoreWarps;

    // What the scores of multiply() must be multiplied by. A hidden key's score would turn 0 into NaN.
    __device__ __forceinline__ static float factor(const core::MlaProblem& problem) {
      const float product = cache_scale(problem.cache) * problem.q_scale.read();
      return product == 0 ? 0x1p-64F : product;
    }
  };

  class TransposedWarps : public Base {
   public:
    using Scores = typename Base::Scores;

    struct Storage : Base::Storage {
      alignas(8) float gains[kRows];  // what turns a row's products into its scores
      alignas(8) float sums[kRows];   // of a query's values, which a key's zero multiplies
    };

    __device__ __forceinline__ explicit TransposedWarps(Storage& storage) : Base(storage) {}

    __device__ __forceinline__ void load_queries(auto rows, auto requested) {
      const core::MlaProblem& problem = rows.params.problem;
      this->request_queries(rows);
      requested();
      const unsigned thread = late_thread_index() % kWarpgroupSize;
      const float key_scale = cache_scale(problem.cache) * Codes::kKeyShortfall;
      if constexpr (kQueryBytes == 1) {
        if (thread < kRows) storage().gains[thread] = key_scale * problem.q_scale.read();
        cutlass::arch::cp_async_wait<0>();
      } else {
#pragma unroll 1
        for (int first = 0; first < kRows; first += kQueryRowsAtOnce) {
          const int row = first + thread / kSlabChunks;
          cutlass::arch::cp_async_wait<kRows / kQueryRowsAtOnce - 1>();
          cutlass::arch::cp_async_fence();  // an empty group, so that the same wait admits the next rows
          const auto [factor, sum] = narrow_query<2 * kWordSteps, Codes::kOddPairExcess>(
              this->storage_.queries, row, thread % kSlabChunks, problem.q_dtype);
          if (thread % kSlabChunks == 0) {
            storage().gains[row] = key_scale * factor;
            if constexpr (Codes::kIsAffine) storage().sums[row] = sum;
          }
          __syncwarp();
        }
      }
      cutlass::arch::fence_view_async_shared();
      cutlass::arch::NamedBarrier::sync(kWarpgroupSize, kScoreWarpsBarrier);
    }

    // Calls `queued` once the tensor cores have work, and `issued` as they near its end.
    __device__ __forceinline__ bool multiply(Tile& tile, Scores& scores, auto queued, auto issued) {
      begin_products(scores.values);
      if constexpr (kQueryBytes == 1) {
        multiply_codes(tile, scores, queued, issued);
      } else {
        multiply_decoded(tile, scores, queued, issued);
      }
      await_batches(scores.values);
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) {
        const int row = Scores::row(threadIdx.x, i);
#pragma unroll
        for (int k = 0; k < Scores::kPerRow; ++k) {
          scores.at(i, k) *= storage().gains[row];
          if constexpr (Codes::kIsAffine) {
            const auto [scale, zero] =
                Codes::key_affine(tile.pairs[Scores::first_column(threadIdx.x) + Scores::column_offset(k)]);
            scores.at(i, k) = fmaf(scores.at(i, k), scale, zero * storage().sums[row]);
          }
        }
      }
      if constexpr (Codes::kBits == 4) regroup_pairs(tile);
      return true;
    }

   private:
    // A run is 32 bytes of a key.
    static constexpr int kLatentRuns = Tile::kSlabs * kSlabSteps;
    static constexpr int kRuns = kLatentRuns + kSlabColumns * Codes::kBits / 256;
    static constexpr int kWordSteps = 8 / Codes::kBits;

    __device__ __forceinline__ Storage& storage() const { return static_cast<Storage&>(this->storage_); }

    // Each score warp does this for its own keys, which spares every value warp doing it for all.
    __device__ __forceinline__ static void regroup_pairs(Tile& tile) {
      const bool has_key = lane_index() < 16 * kKeyBlocks;
      std::uint32_t& own = tile.pairs[lane_index() / 16 % kKeyBlocks * 64 + warp_in_group() * 16 + lane_index() % 16];
      const std::uint32_t regrouped = Codes::regrouped(own);
      __syncwarp();
      if (has_key) own = regrouped;
    }

    __device__ __forceinline__ void multiply_codes(const Tile& tile, Scores& scores, auto queued, auto issued) {
      const SharedOperand latent = tile.latent_operand();
      const SharedOperand rope(tile.rope);
      const SharedOperand queries(this->storage_.queries[0]);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const std::uint64_t keys =
            run < kLatentRuns ? latent.slab_step(run, sizeof(Atom)) : rope.slab_step(run - kLatentRuns);
        Wgmma<cute::float_e4m3_t, kRows>::multiply(scores.values, keys, queries.slab_step(run, sizeof(Slab<kRows>)),
                                                   run > 0);
        if (run == 1) queued();
      }
      cute::warpgroup_commit_batch();
      issued();
    }

    // A batch is decoded while the one before it is multiplied.
    __device__ __forceinline__ void multiply_decoded(Tile& tile, Scores& scores, auto queued, auto issued) {
      constexpr int kRunSteps = 2 * kWordSteps;
      constexpr int kBatchSteps = kRows * kKeyBlocks == 16 ? 4 : 2;
      constexpr int kSteps = kRuns * kRunSteps;
      const SharedOperand queries(this->storage_.queries[0]);
      uint4 runs[kKeyBlocks][kRuns];
      const auto read_batch = [&](int first) {
#pragma unroll
        for (int step = first; step < min(first + kBatchSteps, kSteps); ++step) {
          if (step % kRunSteps != 0) continue;
#pragma unroll
          for (int block = 0; block < kKeyBlocks; ++block)
            runs[block][step / kRunSteps] = read_run(tile, block, step / kRunSteps);
        }
      };
      read_batch(0);
#pragma unroll
      for (int first = 0; first < kSteps; first += kBatchSteps) {
        uint4 operands[kBatchSteps * kKeyBlocks];
#pragma unroll
        for (int i = 0; i < kBatchSteps * kKeyBlocks; ++i) {
          const int step = first + i / kKeyBlocks;
          const uint4& run = runs[i % kKeyBlocks][step / kRunSteps];
          const bool is_low = step % kRunSteps < kWordSteps;
          operands[i] = Codes::keys(is_low ? run.x : run.z, is_low ? run.y : run.w, step % kWordSteps);
          // The compiler would otherwise finish it after the warpgroup's arrival, and ptxas then splits the batch.
          asm volatile("" : "+r"(operands[i].x), "+r"(operands[i].y), "+r"(operands[i].z), "+r"(operands[i].w));
        }
        read_batch(first + kBatchSteps);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kBatchSteps * kKeyBlocks; ++i) {
          const int step = first + i / kKeyBlocks;
          Wgmma<__half, kRows>::multiply(scores.values + i % kKeyBlocks * Scores::kPerBlock, operands[i],
                                         queries.slab_step(step, sizeof(Slab<kRows>)), step > 0);
        }
        cute::warpgroup_commit_batch();
        if (first == 0) queued();
        if (first + (kKeyBlocks == 1 ? 2 : 1) * kBatchSteps == kSteps) issued();
        if (first + kBatchSteps < kSteps) cute::warpgroup_wait<1>();
      }
    }

    // A run of each of the warp's 16 keys in a block.
    __device__ __forceinline__ static uint4 read_run(Tile& tile, int block, int run) {
      const int key = block * 64 + warp_in_group() * 16 + threadIdx.x % 16;
      const int chunk = run % kSlabSteps * 2 + threadIdx.x / 16 % 2;
      return read_matrices(run < kLatentRuns ? tile.latent_chunk(key, run / kSlabSteps, chunk)
                                             : tile.rope.chunk(key, chunk));
    }
  };

  using ScoreWarps = std::conditional_t<kRows == 64 && kQueryBytes == 1, RowMajorWarps, TransposedWarps>;
  using Scores = typename ScoreWarps::Scores;

  // A warp has 64 adjacent channels. Of every 16 keys, a thread reads 8 channels of 4.
  __device__ __forceinline__ static void add_values(Tile& tile, int /*half*/, Sums& sums, auto await_turn) {
    using Run = typename Codes::Run;
    constexpr int kChunkRuns = sizeof(uint4) / sizeof(Run);
    // One batch is decoded while another is multiplied, so each is as long as the registers allow.
    constexpr int kBatchBlocks = core::smaller((Codes::kIsAffine ? 32 : 128) / kRows, kBlocks);
    constexpr int kSteps = Tile::kKeys / kStepDepth;
    Run runs[kOwnKeys];
    std::uint32_t pairs[kOwnKeys];
    const auto read_step = [&](int step) {
      const int chunk = threadIdx.x / 4 / kChunkRuns;
#pragma unroll
      for (int own = 0; own < kOwnKeys; ++own) {
        const int key = step * kStepDepth + own / 2 * 8 + threadIdx.x % 4 * 2 + own % 2;
        const uint4& all = tile.latent_chunk(key, chunk / kSlabChunks, chunk % kSlabChunks);
        runs[own] = reinterpret_cast<const Run*>(&all)[threadIdx.x / 4 % kChunkRuns];
        if constexpr (Codes::kIsAffine) pairs[own] = tile.pairs[key];
      }
    };
    read_step(0);
    const SharedOperand weights(tile.weights);
    fence_sums(sums.values);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int first = 0; first < kBlocks; first += kBatchBlocks) {
        cute::warpgroup_wait<1>();
        uint4 operands[kBatchBlocks];
#pragma unroll
        for (int i = 0; i < kBatchBlocks; ++i) operands[i] = Codes::values(runs, pairs, first + i);
        if (first + kBatchBlocks == kBlocks && step + 1 < kSteps) read_step(step + 1);
        if (step == 0 && first == 0) await_turn();
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kBatchBlocks; ++i) {
          Wgmma<Element, kRows>::multiply(sums.values + (first + i) * Sums::kPerBlock, operands[i],
                                          weights.matrix_step(step));
        }
        cute::warpgroup_commit_batch();
      }
    }
  }
};

}  // namespace latentia::gpu
