// What one instance of the attention kernel knows at compile time, and the call as that instance sees it.
#pragma once

#include "cuda/attention/params.h"
#include "cuda/attention/served_requests.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/wgmma.cuh"

namespace latentia::gpu {

template <Family kFamily, int kWidthIndex, class ElementType, core::SinkMode kMode>
struct AttentionTraits {
  using Element = ElementType;

  static constexpr AttentionConfig kConfig = config_of(kFamily, kWidthIndex);
  static constexpr HeadWidths kWidths = kHeadWidths[kWidthIndex];
  static constexpr int kTileKeys = kConfig.tile_keys;
  static constexpr int kTileBoxes = kTileKeys / core::kBoxKeys;
  static constexpr bool kHasShortJobs = kFamily == Family::kWindow;
  static constexpr bool kSlides = kFamily == Family::kSliding;
  static constexpr bool kSplitsKeys = splits_keys(kFamily);
  static constexpr bool kHasEveryOption = has_every_option(kFamily);
  static constexpr bool kHasSinkTokens = core::has_sink_tokens(kMode);
  static constexpr bool kHasSinkLogits = core::has_sink_logits(kMode);

  using Scores = RowsOnM<kTileKeys>;
  using Sums = RowsOnM<kWidths.values>;
  using Weights = uint4[kTileKeys / kStepDepth];
  using Queries = Slab<core::Packing::kRows>[core::ceil_div(kWidths.keys, kSlabColumns)];
  using Results = Slab<core::Packing::kRows>[core::ceil_div(kWidths.values, kSlabColumns)];
  using Keys = Slab<kTileKeys>[core::ceil_div(kWidths.keys, kSlabColumns)];
  using Values = Slab<kTileKeys>[core::ceil_div(kWidths.values, kSlabColumns)];

  // Short jobs want what follows from this kept in registers, and long ones have none to spare.
  __device__ __forceinline__ static unsigned thread_index() {
    return kHasShortJobs ? threadIdx.x : late_thread_index();
  }

  __device__ __forceinline__ static core::KeySet in_mode(core::KeySet keys) {
    return {kHasSinkTokens ? keys.sinks : core::Range{}, keys.window};
  }

  __device__ __forceinline__ static core::KeyTiles boxes_of(const core::Job& job) {
    return job.key_boxes.known_as<core::kBoxKeys, kHasSinkTokens>();
  }
};

// The problem, in the terms that core::Schedule asks for.
template <class Traits>
struct ProblemView : ServedRequests<AttentionParams> {
  static constexpr bool batch_invariant = false;

  __device__ __forceinline__ core::KeySet visible_to_any(core::Sequence all, core::Range queries) const {
    return Traits::in_mode(params.problem.mask.visible_to_any(all, queries));
  }

  __device__ __forceinline__ core::KeySet visible_to_all(core::Sequence all, core::Range queries) const {
    return Traits::in_mode(params.problem.mask.visible_to_all(all, queries));
  }

  // It is complete once it has taken its boxes.
  __device__ __forceinline__ core::Job job(int index, const core::Request& request, core::Range queries,
                                           int pack) const {
    return {.request_index = index,
            .request = request,
            .queries = queries,
            .heads = params.packing.heads_of(pack),
            .kv_head = params.packing.kv_head(pack)};
  }
};

// One of the two rows that a thread has of a job. A row that is not live computes on anything, and is never stored.
struct JobRow {
  int query;  // these two exist even if the row is not live
  int head;
  bool is_live;

  __device__ __forceinline__ JobRow(const core::Packing& packing, const core::Job& job, unsigned thread, int i) {
    const int row = RowsOnM<kStepDepth>::row(thread, i);
    const int token = packing.heads.quotient(row);
    query = job.queries.begin + thread / kWarpgroupSize * packing.tokens + token;
    head = job.heads.begin + packing.heads.remainder(row);
    is_live = token < packing.tokens && query < job.queries.end && head < job.heads.end;
    query = min(query, job.queries.end - 1);
    head = min(head, job.heads.end - 1);
  }
};

}  // namespace latentia::gpu
