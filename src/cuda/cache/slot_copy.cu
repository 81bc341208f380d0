// Moves rows between linear tensors and cache slots. One warp takes a token; there are no barriers.
#include <cstdint>
#include <type_traits>

#include "cuda/backend.h"
#include "cuda/cache/fp8_codec.cuh"
#include "cuda/cache/token.cuh"
#include "cuda/launch.cuh"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {
namespace {

constexpr int kWarps = 4;

enum class Direction { kAppend, kGather };

// Calls visit(linear, cached) on the lane's words of both of a token's 16-bit rows.
template <class Word, class Visit>
__device__ __forceinline__ void for_each_word(const core::PagedCache& cache, const SlotToken& token, Visit visit) {
  const auto visit_part = [&](std::byte* linear, const core::PagedRows& part) {
    const int words = part.width * core::size_of(cache.dtype) / static_cast<int>(sizeof(Word));
    for (int word = lane_index(); word < words; word += kWarpSize) {
      visit(reinterpret_cast<Word*>(linear) + word, reinterpret_cast<Word*>(token.in(part)) + word);
    }
  };
  visit_part(token.latent, cache.latent);
  visit_part(token.rope, cache.rope);
}

// With kIsWide, every row is aligned for the widest access that its format makes.
template <Direction kDirection, bool kIsFp8, bool kIsWide>
__global__ void __launch_bounds__(kWarps* kWarpSize) slot_copy_kernel(const __grid_constant__ core::SlotCopy copy) {
  using Word = std::conditional_t<kIsWide, uint4, std::uint16_t>;
  const std::int64_t index = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  if (index >= copy.tokens) return;
  const core::PagedCache& cache = copy.cache;
  const std::int64_t slot = copy.slots[index];
  const SlotToken token{.latent = copy.latent.at(0, index, 0),
                        .rope = copy.rope.at(0, index, 0),
                        .place = {static_cast<int>(slot / cache.page_size), static_cast<int>(slot % cache.page_size)}};

  if (slot < 0 || slot >= cache.slots()) {
    if constexpr (kDirection == Direction::kGather) {
      Word filler;  // zeros for padding, and NaN for a slot past the cache
      memset(&filler, slot < 0 ? 0 : 0xff, sizeof(filler));
      for_each_word<Word>(cache, token, [&](Word* linear, const Word* /*cached*/) { *linear = filler; });
    }
  } else if constexpr (!kIsFp8) {
    for_each_word<Word>(cache, token, [](Word* linear, Word* cached) {
      if constexpr (kDirection == Direction::kAppend) {
        *cached = *linear;
      } else {
        *linear = *cached;
      }
    });
  } else if constexpr (kDirection == Direction::kAppend) {
    with_element(copy.dtype,
                 [&]<class Element>(Element) { Fp8Codec<kIsWide>::template encode<Element>(cache, token); });
  } else {
    Fp8Codec<kIsWide>::decode(cache, token);
  }
}

template <Direction kDirection, bool kIsFp8>
void launch_copy(const core::SlotCopy& copy, void* stream) {
  constexpr int kCacheAlignment = kIsFp8 ? Fp8Codec<true>::kRun : sizeof(uint4);
  const auto suits_vectors = [&](const core::Rows& linear, const core::PagedRows& paged) {
    return paged.width == 0 || (paged.width * core::size_of(copy.dtype) % sizeof(uint4) == 0 &&
                                linear.is_aligned(sizeof(uint4)) && paged.is_aligned(kCacheAlignment));
  };
  const bool is_wide = suits_vectors(copy.latent, copy.cache.latent) && suits_vectors(copy.rope, copy.cache.rope);
  const Grid grid{.blocks = dim3(core::ceil_div<std::int64_t>(copy.tokens, kWarps)), .threads = kWarps * kWarpSize};
  launch(is_wide ? slot_copy_kernel<kDirection, kIsFp8, true> : slot_copy_kernel<kDirection, kIsFp8, false>, grid,
         stream, copy);
}

template <Direction kDirection>
void copy_slots(const core::SlotCopy& copy, void* stream) {
  if (copy.cache.format == core::Format::kPlain) return launch_copy<kDirection, false>(copy, stream);
  launch_copy<kDirection, true>(copy, stream);
}

}  // namespace

void append(const core::SlotCopy& copy, void* stream) { copy_slots<Direction::kAppend>(copy, stream); }
void gather(const core::SlotCopy& copy, void* stream) { copy_slots<Direction::kGather>(copy, stream); }

}  // namespace latentia::gpu
