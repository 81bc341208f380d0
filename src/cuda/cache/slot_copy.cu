// Moves 16-bit rows between linear tensors and cache slots. One warp takes a token; there are no barriers.
#include <cstdint>

#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {
namespace {

constexpr int kWarps = 4;

enum class Direction { kAppend, kGather };

// Word is the widest type to which every row is aligned.
template <Direction kDirection, class Word>
__global__ void __launch_bounds__(kWarps* kWarpSize) slot_copy_kernel(const __grid_constant__ core::SlotCopy copy) {
  const std::int64_t token = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  if (token >= copy.tokens) return;
  const core::PagedCache& cache = copy.cache;
  const std::int64_t slot = copy.slots[token];
  const bool exists = 0 <= slot && slot < cache.slots();
  if (kDirection == Direction::kAppend && !exists) return;

  Word filler;  // zeros for padding, and NaN for a slot past the cache
  memset(&filler, slot < 0 ? 0 : 0xff, sizeof(filler));
  const auto move = [&](const core::Rows& linear, const core::PagedRows& paged) {
    auto* outside = reinterpret_cast<Word*>(linear.at(0, token, 0));
    auto* inside = reinterpret_cast<Word*>(paged.at(slot / cache.page_size, slot % cache.page_size));
    const int words = paged.width * core::size_of(cache.dtype) / static_cast<int>(sizeof(Word));
    for (int word = lane_index(); word < words; word += kWarpSize) {
      if constexpr (kDirection == Direction::kAppend) {
        inside[word] = outside[word];
      } else {
        outside[word] = exists ? inside[word] : filler;
      }
    }
  };
  move(copy.latent, cache.latent);
  move(copy.rope, cache.rope);
}

template <Direction kDirection>
void copy_slots(const core::SlotCopy& copy, void* stream) {
  const auto suits_vectors = [&](const core::Rows& linear, const core::PagedRows& paged) {
    return paged.width == 0 || (paged.width * core::size_of(copy.cache.dtype) % sizeof(uint4) == 0 &&
                                linear.is_aligned(sizeof(uint4)) && paged.is_aligned(sizeof(uint4)));
  };
  const bool is_wide = suits_vectors(copy.latent, copy.cache.latent) && suits_vectors(copy.rope, copy.cache.rope);
  const Grid grid{.blocks = dim3(core::ceil_div<std::int64_t>(copy.tokens, kWarps)), .threads = kWarps * kWarpSize};
  launch(is_wide ? slot_copy_kernel<kDirection, uint4> : slot_copy_kernel<kDirection, std::uint16_t>, grid, stream,
         copy);
}

}  // namespace

void append(const core::SlotCopy& copy, void* stream) { copy_slots<Direction::kAppend>(copy, stream); }
void gather(const core::SlotCopy& copy, void* stream) { copy_slots<Direction::kGather>(copy, stream); }

}  // namespace latentia::gpu
