// The keys and values that a block's windows are passing over. Each is loaded once for a strip.
//
// The ring's first stages are repeated after its last, so that a tile can begin anywhere. Positions that no query sees
// load as zeros: they may hold NaN, which a weight of zero would not hide.
#pragma once

#include "cuda/attention/sliding/strips.cuh"
#include "cuda/tile/key_tile.cuh"

namespace latentia::gpu::sliding {

template <class Traits>
class KeyRing {
  static constexpr int kStages = Traits::kConfig.stages;
  static constexpr int kBoxKeys = core::kBoxKeys;
  static constexpr int kStageBoxes = kSlidingStageKeys / kBoxKeys;
  static constexpr unsigned kEveryBox = (1U << kStageBoxes) - 1;
  static constexpr int kRepeatedStages = Traits::kTileKeys / kSlidingStageKeys;
  static constexpr int kRingBoxes = kStages * kStageBoxes;
  static constexpr int kSinkBox = kRingBoxes + Traits::kTileBoxes;  // strips take turns at two
  static constexpr int kBoxes = kSinkBox + (Traits::kHasSinkTokens ? 2 : 0);

 public:
  static constexpr int kRows = kStages * kSlidingStageKeys;

  // Stages are numbered on through a block's strips. The first are not among those that are loaded twice.
  static constexpr unsigned kFirstStage = kRepeatedStages;

  // How far a multiplying warp has come.
  struct Reader {
    unsigned released = kFirstStage;
    unsigned awaited = kFirstStage;
  };

  __device__ __forceinline__ static unsigned stages_for(int keys) {
    return core::ceil_div<unsigned>(keys, kSlidingStageKeys);
  }
  __device__ __forceinline__ static int sink_row(unsigned strip) { return (kSinkBox + strip % 2) * kBoxKeys; }

  __device__ __forceinline__ SharedOperand keys() const { return SharedOperand(boxes_[0][0]); }
  __device__ __forceinline__ SharedOperand values() const { return SharedOperand(boxes_[1][0]); }

  __device__ __forceinline__ void set_up() {
    if (threadIdx.x >= kStages) return;
    loaded_[threadIdx.x].init(1);
    drained_[threadIdx.x].init(Traits::kConfig.warpgroups * kWarpgroupWarps);
  }

  // Waits for a step's stages. It frees earlier ones only if they stand in the way.
  __device__ __forceinline__ void await_stages(Reader& reader, unsigned first, unsigned end) {
#pragma unroll 1
    for (; reader.awaited < end; ++reader.awaited) {
      if (reader.awaited - reader.released == kStages) release_stages(reader, min(first, reader.awaited));
      await(loaded_, reader.awaited);
    }
  }

  __device__ __forceinline__ void release_stages(Reader& reader, unsigned end) {
#pragma unroll 1
    for (; reader.released < end; ++reader.released) {
      if (cute::elect_one_sync()) drained_[reader.released % kStages].arrive();
      __syncwarp();
    }
  }

  // The loading warp's whole work.
  __device__ __forceinline__ void fill(const AttentionParams& params) {
    unsigned stage = kFirstStage;
    unsigned strips = 0;
    unsigned previous_first_stage = 0;
    for_each_strip<Traits>(params, [&](const Strip<Traits>& strip) {
      const core::Range positions = strip.positions();
      const core::Sequence sequence = strip.request.sequence;
      const core::KeySet seen = params.problem.mask.visible_to_any(sequence, {0, sequence.queries});
      const unsigned first_stage = stage;
      core::KeyPlace place;
#pragma unroll 1
      for (int key = positions.begin, lane = 0; key < positions.end; key += kSlidingStageKeys, ++stage) {
        if (lane == 0) place = mapped_place(strip, key + lane_index() * kBoxKeys, seen.window, positions.end);
        if (stage == kFirstStage) {
          if (!(params.knobs & 1) && !has_lengths(params.problem) && place.is_live() && lane_index() < params.most_tiles * Traits::kTileBoxes + kStageBoxes) {
#pragma unroll
            for (const PageMaps& maps : params.maps) prefetch_box(maps.boxes, box_at(strip, place), l2_policy(false));
          }
          cudaGridDependencySynchronize();
        }
        if (stage >= kFirstStage + kStages) await(drained_, stage - kStages);
        // No step begins without this stage, and the earlier ones are on their way meanwhile.
        const bool has_sinks = Strip<Traits>::sink_columns(params) > 0 && stage == first_stage + kRepeatedStages - 1;
        if (has_sinks) {
          if (strips >= 2 && stage < previous_first_stage + kStages) await(drained_, previous_first_stage - 1);
          copy_box(strip, seen.sinks.begin, seen.sinks, sink_row(strips) / kBoxKeys);
        }
        load_stage(strip, stage % kStages, key, seen.window, place, lane_index() - lane, has_sinks);
        lane = lane + 2 * kStageBoxes > kWarpSize ? 0 : lane + kStageBoxes;
      }
      previous_first_stage = first_stage;
      ++strips;
    });
  }

 private:
  __device__ __forceinline__ static void await(const auto (&barriers)[kStages], unsigned stage) {
    barriers[stage % kStages].wait((stage - kFirstStage) / kStages % 2);
  }

  // Where TMA finds the box that begins at `key`. It is not live if the box must be copied row by row.
  __device__ __forceinline__ static core::KeyPlace mapped_place(const Strip<Traits>& strip, int key, core::Range seen,
                                                                int end) {
    const core::AttentionProblem& problem = strip.params.problem;
    if (!strip.params.has_maps) return {};
    if (key + kBoxKeys <= seen.begin || key >= min(seen.end, end)) return {.page = -1, .row = 0};  // gives zeros
    if (!seen.covers({key, key + kBoxKeys})) return {};
    const core::KeyPlace place = problem.place(strip.request_index, key);
    const bool is_whole = problem.cache.has_page(place.page) && place.row + kBoxKeys <= problem.cache.page_size;
    return is_whole ? place : core::KeyPlace{};
  }

  __device__ __forceinline__ static int4 box_at(const Strip<Traits>& strip, core::KeyPlace place) {
    return {0, place.row, strip.params.packing.kv_head(strip.pack), place.page};
  }

  // A lane has the place of the stage's box `own_box`, if there is such a box.
  __device__ __forceinline__ void load_stage(const Strip<Traits>& strip, int index, int key, core::Range seen,
                                             core::KeyPlace place, unsigned own_box, bool has_sinks) {
    const AttentionParams& params = strip.params;
    const bool is_mapped = own_box < kStageBoxes && place.is_live();
    const unsigned mapped = __reduce_or_sync(kAllLanes, is_mapped ? 1U << own_box : 0);
    const int copies = index < kRepeatedStages ? 2 : 1;
    if (lane_index() == 0) loaded_[index].expect_transaction(__popc(mapped) * copies * 2 * sizeof(Slab<kBoxKeys>));
    __syncwarp();
#pragma unroll 1
    for (int first = index * kStageBoxes; first < kSinkBox; first += kRingBoxes) {
      if (is_mapped) {
        const int4 at = box_at(strip, place);
#pragma unroll
        for (int part = 0; part < 2; ++part) {
          cute::SM90_TMA_LOAD_4D::copy(&params.maps[part].boxes, reinterpret_cast<std::uint64_t*>(&loaded_[index]),
                                       l2_policy(false), &boxes_[part][first + own_box], at.x, at.y, at.z, at.w);
        }
      }
      __syncwarp();
#pragma unroll 1
      for (unsigned left = ~mapped & kEveryBox; left != 0; left &= left - 1) {
        const int box = __ffs(left) - 1;
        copy_box(strip, key + box * kBoxKeys, seen, first + box);
      }
    }
    if (has_sinks || mapped != kEveryBox) {
      await_copies();
      cutlass::arch::fence_view_async_shared();
      __syncwarp();
    }
    if (lane_index() == 0) loaded_[index].arrive();
  }

  // The warp's first half finds the keys' rows, and its second the values'.
  __device__ __forceinline__ void copy_box(const Strip<Traits>& strip, int first_key, core::Range seen, int box) {
    const core::AttentionProblem& problem = strip.params.problem;
    const auto pages_of = [&](int row) -> auto& { return row < kBoxKeys ? problem.cache.keys : problem.cache.values; };
    const void* addresses = nullptr;
    if (const int key = first_key + lane_index() % kBoxKeys; seen.contains(key)) {
      const core::KeyPlace place = problem.place(strip.request_index, key);
      addresses = &kNanRow;
      if (problem.cache.has_page(place.page)) {
        addresses = pages_of(lane_index()).at(place, strip.params.packing.kv_head(strip.pack));
      }
    }
    const int chunk = lane_index() % kSlabChunks;
#pragma unroll 1
    for (int row = lane_index() / kSlabChunks; row < 2 * kBoxKeys; row += kWarpSize / kSlabChunks) {
      const auto* from = static_cast<const uint4*>(pointer_in_lane(addresses, row));
      copy_chunk_async(boxes_[row / kBoxKeys][box].chunk(row % kBoxKeys, chunk), from + chunk,
                       from != nullptr && chunk * kChunkValues < pages_of(row).width);
    }
  }

  Slab<kBoxKeys> boxes_[2][kBoxes];  // of keys, and of values
  cutlass::arch::ClusterTransactionBarrier loaded_[kStages];
  cutlass::arch::ClusterBarrier drained_[kStages];
};

}  // namespace latentia::gpu::sliding
