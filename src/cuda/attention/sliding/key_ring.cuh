// The keys and values that a block's windows are passing over. Each is loaded once for a strip.
//
// The ring's first stages are repeated after its last, so that a tile can begin anywhere. Before it lies a box for sink
// tokens, whose two atoms the strips take in turn. Positions that no query sees load as zeros: they may hold NaN, which
// a weight of zero would not hide.
#pragma once

#include "cuda/attention/sliding/strips.cuh"
#include "cuda/tile/key_tile.cuh"

namespace latentia::gpu::sliding {

template <class Traits>
class KeyRing {
  static constexpr int kBoxKeys = core::kBoxKeys;
  static constexpr int kStageBoxes = kStageKeys / kBoxKeys;
  static constexpr unsigned kEveryBox = (1U << kStageBoxes) - 1;
  static constexpr int kTileStages = kTileKeys / kStageKeys;
  static constexpr int kSinkBoxes = Traits::kHasSinkTokens ? 1 : 0;
  static constexpr int kRingBoxes = kStages * kStageBoxes;
  static constexpr int kBoxes = kSinkBoxes + kRingBoxes + Traits::kTileBoxes;
  static constexpr int kFirstRow = kSinkBoxes * kBoxKeys;
  static constexpr int kRows = kStages * kStageKeys;
  static_assert(kAtomKeys == kAtomRows && kStages > kMostTiles * kTileStages);

 public:
  // Stages are numbered on through a block's strips. The first are not among those that are loaded twice.
  static constexpr unsigned kFirstStage = kTileStages;

  // The stages that a multiplying warp holds.
  struct Reader {
    unsigned released = kFirstStage;
    unsigned awaited = kFirstStage;
  };

  // Of the key that lies `offset` past the start of a stage.
  __device__ __forceinline__ static int row_of(unsigned stage, unsigned offset) {
    return kFirstRow + (stage % kStages * kStageKeys + offset) % kRows;
  }
  __device__ __forceinline__ static int next_tile(int row) {
    return row + (row + kTileKeys < kFirstRow + kRows ? kTileKeys : kTileKeys - kRows);
  }
  __device__ __forceinline__ static int sink_row(unsigned strip) { return strip % 2 * kAtomKeys; }

  __device__ __forceinline__ SharedOperand keys() const { return SharedOperand(parts_[0]); }
  __device__ __forceinline__ SharedOperand values() const { return SharedOperand(parts_[1]); }

  __device__ __forceinline__ void set_up() {
    if (threadIdx.x >= kStages) return;
    loaded_[threadIdx.x].init(1);
    drained_[threadIdx.x].init(Traits::kConfig.warpgroups * kWarpgroupWarps);
  }

  // Waits for a step's stages. The warp never waits while it holds an earlier one, which the loader may be waiting for.
  __device__ __forceinline__ void advance(Reader& reader, unsigned first, unsigned end) {
#pragma unroll 1
    for (; reader.awaited < end; ++reader.awaited) {
#pragma unroll 1
      for (; reader.released < min(first, reader.awaited); ++reader.released) {
        if (cute::elect_one_sync()) drained_[reader.released % kStages].arrive();
        __syncwarp();
      }
      await(loaded_, reader.awaited);
    }
  }

  // The loading warp's whole work.
  __device__ __forceinline__ void fill(const AttentionParams& params) {
    unsigned stage = kFirstStage;
    unsigned strips = 0;
    unsigned previous_first_stage = 0;
    for_each_strip<Traits>(params, [&](const Strip& strip) {
      const core::Range positions = strip.walk.positions(strip.steps);
      const core::Sequence sequence = strip.walk.sequence;
      const core::KeySet seen = params.problem.mask.visible_to_any(sequence, {0, sequence.queries});
      const unsigned first_stage = stage;
      // Each lane looks up one box, which serves ten stages. Those of this stage begin at `first_lane`.
      core::KeyPlace place;
      int first_lane = 0;
#pragma unroll 1
      for (int key = positions.begin; key < positions.end; key += kStageKeys, ++stage) {
        if (first_lane == 0)
          place = mapped_place(params, strip, key + lane_index() * kBoxKeys, seen.window, positions.end);
        if (stage == kFirstStage) start(params, strip, place);
        if (stage >= kFirstStage + kStages) await(drained_, stage - kStages);
        // No step begins without this stage, and the earlier ones are on their way meanwhile.
        const bool brings_sinks = strip.walk.has_sinks && stage == first_stage + kTileStages - 1;
        if (brings_sinks) {
          // Their atom is free once the strip before last has drained.
          if (strips >= 2 && stage < previous_first_stage + kStages) await(drained_, previous_first_stage - 1);
          copy_rows<kAtomKeys>(params, strip, seen.sinks.begin, seen.sinks, sink_row(strips));
        }
        load_stage(params, strip, stage % kStages, key, seen.window, place, lane_index() - first_lane, brings_sinks);
        first_lane = first_lane + 2 * kStageBoxes > kWarpSize ? 0 : first_lane + kStageBoxes;
      }
      previous_first_stage = first_stage;
      ++strips;
    });
  }

 private:
  __device__ __forceinline__ static void await(const auto(&barriers)[kStages], unsigned stage) {
    barriers[stage % kStages].wait((stage - kFirstStage) / kStages % 2);
  }

  // Brings the first steps' boxes to L2 beside the previous kernel, and then waits for that.
  __device__ __forceinline__ static void start(const AttentionParams& params, const Strip& strip,
                                               core::KeyPlace place) {
    if (has_lengths(params.problem)) return;
    if (place.is_live() && lane_index() < params.most_tiles * Traits::kTileBoxes + kStageBoxes) {
      prefetch_box(params.maps[0].boxes, box_at(params, strip, place), l2_policy(false));
      prefetch_box(params.maps[1].boxes, box_at(params, strip, place), l2_policy(false));
    }
    cudaGridDependencySynchronize();
  }

  // Where TMA finds the box that begins at `key`. It is not live if the box must be copied row by row.
  __device__ __forceinline__ static core::KeyPlace mapped_place(const AttentionParams& params, const Strip& strip,
                                                                int key, core::Range seen, int end) {
    const core::AttentionProblem& problem = params.problem;
    if (!params.has_maps) return {};
    if (key + kBoxKeys <= seen.begin || key >= min(seen.end, end)) return {.page = -1, .row = 0};  // gives zeros
    if (!seen.covers({key, key + kBoxKeys})) return {};
    const core::KeyPlace place = problem.place(strip.request_index, key);
    const bool is_whole = problem.cache.has_page(place.page) && place.row + kBoxKeys <= problem.cache.page_size;
    return is_whole ? place : core::KeyPlace{};
  }

  __device__ __forceinline__ static int4 box_at(const AttentionParams& params, const Strip& strip,
                                                core::KeyPlace place) {
    return {0, place.row, params.packing.kv_head(strip.pack), place.page};
  }

  // A lane has the place of the stage's box `own_box`, if there is such a box.
  __device__ __forceinline__ void load_stage(const AttentionParams& params, const Strip& strip, int index, int key,
                                             core::Range seen, core::KeyPlace place, unsigned own_box,
                                             bool brings_sinks) {
    const bool is_mapped = own_box < kStageBoxes && place.is_live();
    const unsigned mapped = __reduce_or_sync(kAllLanes, is_mapped ? 1U << own_box : 0);
    const int copies = index < kTileStages ? 2 : 1;
    if (lane_index() == 0) loaded_[index].expect_transaction(__popc(mapped) * copies * 2 * sizeof(Slab<kBoxKeys>));
    __syncwarp();
#pragma unroll 1
    for (int first = kSinkBoxes + index * kStageBoxes; first < kBoxes; first += kRingBoxes) {
      if (is_mapped) {
        const int4 at = box_at(params, strip, place);
#pragma unroll
        for (int part = 0; part < 2; ++part) {
          cute::SM90_TMA_LOAD_4D::copy(&params.maps[part].boxes, reinterpret_cast<std::uint64_t*>(&loaded_[index]),
                                       l2_policy(false), parts_[part].chunks[(first + own_box) * kBoxKeys], at.x, at.y,
                                       at.z, at.w);
        }
      }
      __syncwarp();
#pragma unroll 1
      for (unsigned left = ~mapped & kEveryBox; left != 0; left &= left - 1) {
        const int box = __ffs(left) - 1;
        copy_rows<kBoxKeys>(params, strip, key + box * kBoxKeys, seen, (first + box) * kBoxKeys);
      }
    }
    if (brings_sinks || mapped != kEveryBox) {
      await_copies();
      cutlass::arch::fence_view_async_shared();
      __syncwarp();
    }
    if (lane_index() == 0) loaded_[index].arrive();
  }

  // The first kCount lanes find the keys' rows, and the next the values'.
  template <int kCount>
  __device__ __forceinline__ void copy_rows(const AttentionParams& params, const Strip& strip, int first_key,
                                            core::Range seen, int first_row) {
    const core::AttentionProblem& problem = params.problem;
    const auto pages_of = [&](int i) -> auto& { return i < kCount ? problem.cache.keys : problem.cache.values; };
    const void* addresses = nullptr;
    if (const int key = first_key + lane_index() % kCount; seen.contains(key)) {
      const core::KeyPlace place = problem.place(strip.request_index, key);
      addresses = &kNanRow;
      if (problem.cache.has_page(place.page)) {
        addresses = pages_of(lane_index()).at(place, params.packing.kv_head(strip.pack));
      }
    }
    const int chunk = lane_index() % kSlabChunks;
#pragma unroll 1
    for (unsigned i = lane_index() / kSlabChunks; i < 2 * kCount; i += kWarpSize / kSlabChunks) {
      const auto* from = static_cast<const uint4*>(pointer_in_lane(addresses, i));
      copy_chunk_async(parts_[i / kCount].chunk(first_row + i % kCount, chunk), from + chunk,
                       from != nullptr && chunk * kChunkValues < pages_of(i).width);
    }
  }

  Slab<kBoxes * kBoxKeys> parts_[2];  // the keys, and the values
  cutlass::arch::ClusterTransactionBarrier loaded_[kStages];
  cutlass::arch::ClusterBarrier drained_[kStages];
};

}  // namespace latentia::gpu::sliding
