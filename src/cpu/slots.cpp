// Copies between linear tensors and cache slots.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/formats.h"
#include "cpu/backend.h"
#include "cpu/routines.h"
#include "cpu/threads.h"

namespace latentia::cpu {
namespace {

constexpr int kMaxFp8Width = core::layout_of(core::Format::kFp8x656).latent_dim;

// Of the part as gather gives it.
std::int64_t bytes_of(const core::PagedCache& cache, const core::PagedRows& part) {
  return std::int64_t{part.width} * size_of(cache.dtype);
}

// Calls move(latent, rope, place) with every token's linear rows. The place of a padding slot is not live.
template <class Move>
void for_each_token(const core::SlotCopy& copy, Move move) {
  constexpr int kSlotsPerRun = 16;
  const core::PagedCache& cache = copy.cache;
  const int threads = threads_to_move(copy.tokens * (bytes_of(cache, cache.latent) + bytes_of(cache, cache.rope)));
  parallel_for(threads, threads, [&](std::int64_t share, int /*thread*/) {
    for (std::int64_t token = 0; token < copy.tokens; ++token) {
      // Threads share out slots, not tokens, so that a slot named twice always ends up with its last token.
      const std::int64_t slot = copy.slots[token];
      if ((slot < 0 ? token : slot) / kSlotsPerRun % threads != share) continue;
      const core::KeyPlace place{static_cast<int>(slot / cache.page_size), static_cast<int>(slot % cache.page_size)};
      move(copy.latent.at(0, token, 0), copy.rope.at(0, token, 0), slot < 0 ? core::KeyPlace{} : place);
    }
  });
}

}  // namespace

void append(const core::SlotCopy& copy) {
  const core::PagedCache& cache = copy.cache;
  const Routines& routines = widest_routines();
  for_each_token(copy, [&](const std::byte* latent, const std::byte* rope, core::KeyPlace place) {
    if (!place.is_live()) return;
    std::array<float, kMaxFp8Width> values;
    if (is_fp8(cache)) {
      routines.widen(latent, copy.dtype, cache.latent.width, values.data());
      routines.encode(values.data(), cache, place);
    } else {
      std::copy_n(latent, bytes_of(cache, cache.latent), cache.latent.at(place.page, place.row));
    }
    std::byte* cached_rope = cache.rope.at(place.page, place.row);
    if (is_fp8(cache) && copy.dtype != cache.dtype) {
      routines.widen(rope, copy.dtype, cache.rope.width, values.data());
      routines.narrow(values.data(), 1, cache.rope.width, cache.dtype, cached_rope);
    } else {
      std::copy_n(rope, bytes_of(cache, cache.rope), cached_rope);
    }
  });
}

void gather(const core::SlotCopy& copy) {
  const core::PagedCache& cache = copy.cache;
  const Routines& routines = widest_routines();
  for_each_token(copy, [&](std::byte* latent, std::byte* rope, core::KeyPlace place) {
    if (!place.is_live()) {
      std::fill_n(latent, bytes_of(cache, cache.latent), std::byte{0});
      std::fill_n(rope, bytes_of(cache, cache.rope), std::byte{0});
      return;
    }
    if (is_fp8(cache)) {
      routines.decode(cache, place, cache.dtype, latent);
    } else {
      std::copy_n(cache.latent.at(place.page, place.row), bytes_of(cache, cache.latent), latent);
    }
    std::copy_n(cache.rope.at(place.page, place.row), bytes_of(cache, cache.rope), rope);
  });
}

}  // namespace latentia::cpu
