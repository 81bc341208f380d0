// One token of a slot copy, and the kLanes adjacent lanes that move it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/slot_copy.h"
#include "cuda/tile/pending_index.cuh"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {

template <int kLanes>
struct SlotToken {
  unsigned index;     // the last block may have some past the copy's tokens, which are padding
  std::byte* latent;  // its linear rows
  std::byte* rope;
  core::KeyPlace place;
  PendingIndex pending_position;

  __device__ __forceinline__ SlotToken(const core::SlotCopy& copy, unsigned index)
      : index(index),
        latent(copy.latent.at(0, row(copy), 0)),
        rope(copy.rope.at(0, row(copy), 0)),
        pending_position(copy.positions, row(copy), static_cast<bool>(copy.positions)) {}

  // Reads the index tensors. It waits for them, so loads that do not need the place go first.
  __device__ __forceinline__ void locate(const core::SlotCopy& copy) {
    if (index < copy.tokens) place = copy.place(row(copy));
  }

  // For a rotation.
  __device__ __forceinline__ int position(const core::SlotCopy& copy) const {
    return pending_position.get(copy.positions);
  }

  __device__ __forceinline__ bool is_in(const core::PagedCache& cache) const {
    return place.is_live() && cache.has_page(place.page);
  }

  __device__ __forceinline__ static int lane() { return threadIdx.x % kLanes; }
  __device__ __forceinline__ std::byte* in(const core::PagedRows& part) const { return part.at(place.page, place.row); }

 private:
  __device__ __forceinline__ int row(const core::SlotCopy& copy) const { return min(index, copy.tokens - 1U); }
};

}  // namespace latentia::gpu
