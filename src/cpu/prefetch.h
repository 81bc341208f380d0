// Fetches the next tile during the arithmetic on this one. Pages defeat the processor's own prefetcher, and a burst of
// requests would stall the arithmetic, so the products' inner loops ask for a cache line at a time.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/fp8.h"
#include "core/paging.h"
#include "cpu/tile.h"

namespace latentia::cpu {

// Addresses of cache lines. The entry at `count` can be read too.
struct Lines {
  const std::byte* const* first;
  int count;

  Lines share(int index, int shares) const {
    const core::Range range = even_share(count, index, shares);
    return {first + range.begin, range.size()};
  }
};

class LineList {
 public:
  // Several keys are interleaved, because memory serves a few streams faster than one.
  Lines of(const KeyTile& tile) {
    int count = 0;
    for (int first = 0; first < tile.count; first += kKeyMultiple) {
      const auto add = [&](const std::byte* const* keys, int offset) {
        for (int key = 0; key < kKeyMultiple; ++key) lines_[count++] = keys[key] + offset;
      };
      const auto add_part = [&](const std::byte* const* keys, const core::PagedRows& part, int bytes) {
        for (int offset = 0; offset < bytes; offset += kCacheLine) add(keys, offset);
        if (bytes > 0 && !part.is_aligned(kCacheLine)) add(keys, bytes - 1);
      };
      const core::PagedCache& cache = *tile.cache;
      const int latent_bytes = cache.latent.width * (is_fp8(cache) ? 1 : size_of(cache.dtype));
      add_part(&tile.latent[first], cache.latent, std::min(latent_bytes, kMaxLatentBytes));
      add_part(&tile.rope[first], cache.rope, std::min(cache.rope.width * size_of(cache.dtype), kMaxRopeBytes));
      if (!is_fp8(cache) || core::has_fixed_scale(cache)) continue;
      for (int key = first; key < first + kKeyMultiple; ++key) {
        lines_[count++] = cache.scales.at(tile.places[key].page, tile.places[key].row);
      }
    }
    lines_[count] = reinterpret_cast<const std::byte*>(this);  // any mapped address: an unmapped one costs a page walk
    return {lines_.data(), count};
  }

 private:
  // The rest of a wider row is left to the processor.
  static constexpr int kMaxLatentBytes = 2048;
  static constexpr int kMaxRopeBytes = 256;
  // Each part may end in one more line, and the scales have their own.
  static constexpr int kMaxKeyLines = (kMaxLatentBytes + kMaxRopeBytes) / kCacheLine + 3;

  std::array<const std::byte*, kMaxTileKeys * kMaxKeyLines + 1> lines_;
};

[[gnu::always_inline]] inline void prefetch_to_l2(const std::byte* line) {
  __builtin_prefetch(line, /*for writing*/ 0, /*locality*/ 2);
}

// Scattered keys each miss the TLB. Asked for together, the page walks overlap; spread out, each stalls the arithmetic.
// GCC drops a call to a function that does nothing but prefetch, unless it is inlined first.
[[gnu::always_inline]] inline void prefetch_translations(const KeyTile& tile) {
  for (int key = 0; key < tile.count; ++key) prefetch_to_l2(tile.latent[key]);
  if (tile.count == 0 || tile.cache->rope.width == 0) return;
  const int last_byte = tile.cache->rope.width * size_of(tile.cache->dtype) - 1;  // which may lie in the next page
  for (int key = 0; key < tile.count; ++key) prefetch_to_l2(tile.rope[key] + last_byte);
}

// Spreads lines evenly over a loop of at most `steps` steps.
class Prefetcher {
 public:
  Prefetcher(Lines lines, std::int64_t steps)
      : lines_(lines.first), pace_((std::int64_t{lines.count} << kFractionBits) / std::max<std::int64_t>(steps, 1)) {}

  void step() {
    prefetch_to_l2(lines_[position_ >> kFractionBits]);
    position_ += pace_;
  }

 private:
  static constexpr int kFractionBits = 16;

  const std::byte* const* lines_;
  std::int64_t pace_;
  std::int64_t position_ = 0;
};

// For a loop that has fewer steps than there are lines.
class BurstPrefetcher {
 public:
  BurstPrefetcher(Lines lines, std::ptrdiff_t steps)
      : next_(lines.first), end_(next_ + lines.count), burst_(core::ceil_div<std::ptrdiff_t>(lines.count, steps)) {}

  void step() {
    for (const auto* stop = next_ + std::min(burst_, end_ - next_); next_ != stop; ++next_) prefetch_to_l2(*next_);
  }

 private:
  const std::byte* const* next_;
  const std::byte* const* end_;
  std::ptrdiff_t burst_;
};

}  // namespace latentia::cpu
