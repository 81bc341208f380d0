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
inline constexpr int kCacheLine = 64;

// The products have no tails: rows are padded to these multiples, which suit every instruction set.
inline constexpr int kLatentMultiple = 64;
inline constexpr int kRopeMultiple = 32;
inline constexpr int kKeyMultiple = 4;
inline constexpr int kRowMultiple = 16;  // the scratch has room for rows up to this multiple

// How an instruction set wants its work cut.
struct Blocking {
  int tile_keys;
  int block_rows;
  float product_ns;  // roughly what one row spends on one key
};

// The keys of one tile, wherever they lie. The last is repeated up to a multiple of kKeyMultiple.
struct KeyTile {
  const core::PagedCache* cache = nullptr;
  std::array<core::KeyPlace, kMaxTileKeys> places;
  std::array<int, kMaxTileKeys> positions;            // in the request, for a mask
  std::array<const std::byte*, kMaxTileKeys> latent;  // what the products read: the cache, or a copy
  std::array<const std::byte*, kMaxTileKeys> rope;
  int count = 0;
};

// A block of query rows on its way through the keys.
struct RowBlock {
  int rows = 0;
  int latent_width = 0;  // padded
  int rope_width = 0;    // padded
  float scale = 1;       // from dot products to base-2 logits

  std::byte* queries = nullptr;     // [rows, latent_width + rope_width] of fp32, or of bf16 for score_bf16
  float* scores = nullptr;          // [rows, tile_keys]: the tile's logits, then its weights
  float* decays = nullptr;          // [rows]: what the tile does to the weight of earlier keys
  core::Softmax* states = nullptr;  // [rows]
  float* sums = nullptr;            // [rows, latent_width]: weighted sums of values
  float* packed = nullptr;          // Routines::packed_floats, for operands in an instruction set's own layout
};

inline bool is_fp8(const core::PagedCache& cache) { return cache.format != core::Format::kPlain; }

inline int round_up(int value, int multiple) { return core::ceil_div(value, multiple) * multiple; }

// One of `shares` nearly equal parts of [0, total).
inline core::Range even_share(int total, int index, int shares) {
  return {static_cast<int>(std::int64_t{total} * index / shares),
          static_cast<int>(std::int64_t{total} * (index + 1) / shares)};
}

}  // namespace latentia::cpu
