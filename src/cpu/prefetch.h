// Fetches the next tile during the arithmetic on this one. Pages defeat the processor's own prefetcher, and a burst of
// requests would stall the arithmetic, so the products' inner loops ask for a cache line at a time.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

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

  // Removes, and returns, those that a Prefetcher with this many steps would pass over.
  Lines take_beyond(std::int64_t steps) {
    const int all = count;
    count = static_cast<int>(std::min<std::int64_t>(all, steps));
    return {first + count, all - count};
  }
};

class LineList {
 public:
  explicit LineList(const Storage& storage) : storage_(storage) {}

  // Of a tile's head and those that adjoin it.
  // Several keys are interleaved, because memory serves a few streams faster than one.
  void add(const KeyTile& tile, int heads) {
    if (tile.count == 0) return;  // its pages may be those of an earlier call
    const int most_bytes =
        kMaxTileBytes / std::max(round_up(tile.count, kKeyMultiple), 1) / (storage_.values_apart ? 2 : 1);
    const core::PagedCache* cache = tile.pages.latent_cache;
    const int key_bytes =
        std::min(cache != nullptr ? cache->latent_bytes() : heads * tile.pages.keys.width * storage_.channel_bytes(),
                 most_bytes);
    const int value_bytes = std::min(heads * tile.pages.values.width * storage_.channel_bytes(), most_bytes);
    const int rope_bytes = cache != nullptr ? std::min(cache->rope_bytes(), kMaxRopeBytes) : 0;
    int count = count_;
    for (int first = 0; first < tile.count; first += kKeyMultiple) {
      const auto add_part = [&](const KeyRows& rows, const core::PagedRows& part, int bytes) {
        if (bytes == 0) return;
        std::array<const std::byte*, kKeyMultiple> streams;
        for (int stream = 0; stream < kKeyMultiple; ++stream) streams[stream] = rows[first + stream];
        const auto add_lines = [&](int offset) {
          for (const std::byte* row : streams) lines_[count++] = row + offset;
        };
        for (int offset = 0; offset < bytes; offset += kCacheLine) add_lines(offset);
        if (!part.is_aligned(kCacheLine)) add_lines(bytes - 1);
      };
      add_part(tile.keys, tile.pages.keys, key_bytes);
      add_part(tile.rope, tile.pages.rope, rope_bytes);
      add_part(tile.values, tile.pages.values, value_bytes);
      if (cache == nullptr || core::has_fixed_scale(*cache)) continue;
      for (int key = first; key < first + kKeyMultiple; ++key) {
        lines_[count++] = cache->scales.at(tile.places[key].page, tile.places[key].row);
      }
    }
    count_ = count;
  }

  // A block's queries or outputs.
  void add(const PerRow<const std::byte*>& rows, int row_count, int row_bytes) {
    const int bytes = std::min(row_bytes, kMaxRowBytes);
    int count = count_;
    for (int row = 0; row < row_count; ++row) {
      for (int offset = 0; offset < bytes; offset += kCacheLine) lines_[count++] = rows[row] + offset;
    }
    count_ = count;
  }

  // Those of up to one tile and two sets of rows. They are valid until more are added.
  Lines take() {
    lines_[count_] = reinterpret_cast<const std::byte*>(this);  // any mapped address: an unmapped one costs a page walk
    return {lines_.data(), std::exchange(count_, 0)};
  }

 private:
  // The rest of a wider row is left to the processor.
  static constexpr int kMaxRopeBytes = 256;
  static constexpr int kMaxRowBytes = 1024;
  // Keys and values may each round up to a line, a part may end in one more, and the scales have their own.
  static constexpr int kMaxTileLines = kMaxTileBytes / kCacheLine + kMaxTileKeys * (kMaxRopeBytes / kCacheLine + 4);
  static constexpr int kMaxRowLines = kMaxBlockRows * kMaxRowBytes / kCacheLine;

  const Storage& storage_;
  int count_ = 0;
  std::array<const std::byte*, kMaxTileLines + 2 * kMaxRowLines + 1> lines_;
};

[[gnu::always_inline]] inline void prefetch_to_l2(const std::byte* line) {
  __builtin_prefetch(line, /*for writing*/ 0, /*locality*/ 2);
}

// Scattered keys each miss the TLB. Asked for together, the page walks overlap; spread out, each stalls the arithmetic.
// GCC drops a call to a function that does nothing but prefetch, unless it is inlined first.
[[gnu::always_inline]] inline void prefetch_translations(const KeyTile& tile, const Storage& storage) {
  for (int key = 0; key < tile.count; ++key) prefetch_to_l2(tile.keys[key]);
  if (storage.widths.rope == 0 || tile.count == 0) return;
  const int last_byte = tile.pages.latent_cache->rope_bytes() - 1;  // which may lie in the next page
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
