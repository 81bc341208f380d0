// What one step of the mainloop works on: a tile of keys and a block of query rows.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/paging.h"
#include "core/portable.h"
#include "core/softmax.h"

namespace latentia::cpu {

inline constexpr int kMaxTileKeys = 128;
inline constexpr int kMaxBlockRows = 128;
inline constexpr int kMaxBlockHeads = 8;
inline constexpr int kMaxTileBytes = 256 << 10;  // that are prefetched: two tiles have to stay in L2
inline constexpr int kCacheLine = 64;

// The products have no tails: rows are padded to these multiples, which suit every instruction set.
inline constexpr int kWidthMultiple = 32;
inline constexpr int kKeyMultiple = 4;
inline constexpr int kRowMultiple = 16;  // the scratch has room for rows up to this multiple

// How an instruction set wants its work cut.
struct Blocking {
  int tile_keys;
  int block_rows;
  float product_ns;  // roughly what one row spends on one key of 576 channels, 512 of which are its values
};

// In channels. A query has the same two parts as a key.
struct Widths {
  int key = 0;
  int rope = 0;  // only a latent cache has a rotary part of its own
  int value = 0;

  int whole_key() const { return key + rope; }
  int multiply_adds() const { return key + rope + value; }  // of one row with one key
  bool operator==(const Widths&) const = default;
};

enum class Encoding : std::uint8_t {
  kPlain,
  kLatentCodes,  // one of core::Format's
  kE4m3,         // bare codes, whose scales are applied to the logits and the output
};

// How all of a call's keys and values are stored.
struct Storage {
  Widths widths;
  core::Dtype dtype;  // of whatever is not a code
  Encoding encoding;
  bool values_apart;          // a latent cache's values are the first channels of its keys
  bool heads_adjoin = false;  // a token's keys are one run of memory, and its values another

  int channel_bytes() const { return encoding == Encoding::kPlain ? size_of(dtype) : 1; }
};

// Where the keys of a tile lie: a latent cache, or one head of a KV cache.
struct KeyPages {
  core::PagedRows keys;
  core::PagedRows rope;
  core::PagedRows values;                          // of width 0 unless they lie apart
  const core::PagedCache* latent_cache = nullptr;  // for its scales

  static KeyPages of(const core::PagedCache& cache) { return {cache.latent, cache.rope, {}, &cache}; }
};

using KeyRows = std::array<const std::byte*, kMaxTileKeys>;

// The keys of one tile, wherever they lie. The last is repeated up to a multiple of kKeyMultiple.
struct KeyTile {
  KeyPages pages;
  std::array<core::KeyPlace, kMaxTileKeys> places;
  std::array<int, kMaxTileKeys> positions{};  // in the request, rising; a sparse call has none
  KeyRows keys;                               // these three are what the products read: the cache, or a copy
  KeyRows rope{};
  KeyRows values;
  int count = 0;

  core::Range span() const { return {positions[0], positions[count - 1] + 1}; }
};

// A block of query rows on its way through the keys.
struct RowBlock {
  int rows = 0;
  Widths widths;    // padded
  float scale = 1;  // from dot products to base-2 logits

  std::byte* queries = nullptr;   // [rows, whole key] of fp32, or of bf16 for the bf16 steps
  float* scores = nullptr;        // the tile's logits, then its weights
  std::ptrdiff_t row_stride = 0;  // of the scores; one of the two is 1
  std::ptrdiff_t key_stride = 0;
  float* decays = nullptr;          // [rows]: what the tile does to the weight of earlier keys
  core::Softmax* states = nullptr;  // [rows]
  float* sums = nullptr;            // [rows, widths.value]: weighted sums of values
  bool has_sums = false;            // until a tile has been added, they may hold anything
  float* packed = nullptr;          // Steps::packed_floats, for operands in an instruction set's own layout

  bool has_rows_in_lanes() const { return row_stride == 1; }
  float* score(std::ptrdiff_t row, std::ptrdiff_t key) const { return scores + row * row_stride + key * key_stride; }
};

template <class T>
using PerRow = std::array<T, kMaxBlockRows>;

// Each row's core::KeySet. No tile holds a key before the sinks.
struct VisibleRanges {
  PerRow<int> sinks_end;
  PerRow<int> window_begin;
  PerRow<int> window_end;
};

// Complete rows, and then what core::Finished holds of each.
struct FinishedRows {
  int count = 0;
  PerRow<float> peaks{};
  PerRow<float> masses{};
  PerRow<float> sink_logits{};
  PerRow<float> factors;
  PerRow<float> lses;
};

struct Alibi {
  PerRow<float> slopes;  // in base 2
  PerRow<int> own_keys;
};

inline int round_up(int value, int multiple) { return core::ceil_div(value, multiple) * multiple; }

// One of `shares` nearly equal parts of [0, total).
inline core::Range even_share(int total, int index, int shares) {
  return {static_cast<int>(std::int64_t{total} * index / shares),
          static_cast<int>(std::int64_t{total} * (index + 1) / shares)};
}

}  // namespace latentia::cpu
