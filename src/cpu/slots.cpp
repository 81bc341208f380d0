// Copies between linear tensors and cache slots.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cpu/backend.h"
#include "cpu/threads.h"

namespace latentia::cpu {
namespace {

std::int64_t bytes_of(const core::PagedCache& cache, const core::PagedRows& part) {
  return std::int64_t{part.width} * size_of(cache.dtype);
}

// Calls move(linear, cached, bytes) on both parts of every token. `cached` is null for a padding slot.
template <class Move>
void for_each_part(const core::SlotCopy& copy, Move move) {
  constexpr int kSlotsPerRun = 16;
  const core::PagedCache& cache = copy.cache;
  const int threads = threads_to_move(copy.tokens * (bytes_of(cache, cache.latent) + bytes_of(cache, cache.rope)));
  parallel_for(threads, threads, [&](std::int64_t share, int /*thread*/) {
    for (std::int64_t token = 0; token < copy.tokens; ++token) {
      // Threads share out slots, not tokens, so that a slot named twice always ends up with its last token.
      const std::int64_t slot = copy.slots[token];
      if ((slot < 0 ? token : slot) / kSlotsPerRun % threads != share) continue;
      const auto move_part = [&](const core::Rows& linear, const core::PagedRows& part) {
        if (part.width == 0) return;
        std::byte* cached = slot < 0 ? nullptr : part.at(slot / cache.page_size, slot % cache.page_size);
        move(linear.at(0, token, 0), cached, bytes_of(cache, part));
      };
      move_part(copy.latent, cache.latent);
      move_part(copy.rope, cache.rope);
    }
  });
}

}  // namespace

void append(const core::SlotCopy& copy) {
  for_each_part(copy, [](const std::byte* linear, std::byte* cached, std::int64_t bytes) {
    if (cached != nullptr) std::copy_n(linear, bytes, cached);
  });
}

void gather(const core::SlotCopy& copy) {
  for_each_part(copy, [](std::byte* linear, const std::byte* cached, std::int64_t bytes) {
    if (cached != nullptr) {
      std::copy_n(cached, bytes, linear);
    } else {
      std::fill_n(linear, bytes, std::byte{0});
    }
  });
}

}  // namespace latentia::cpu
