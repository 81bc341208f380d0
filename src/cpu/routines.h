// The vectorised steps that each instruction set supplies. All other CPU code is compiled once, for any processor.
#pragma once

#include <array>
#include <cstddef>

#include "core/arrays.h"
#include "core/softmax.h"

namespace latentia::cpu {

inline constexpr int kTileKeys = 64;
inline constexpr int kCacheLine = 64;

// The products have no tails: rows are padded to these multiples, which suit every instruction set.
inline constexpr int kLatentMultiple = 64;
inline constexpr int kRopeMultiple = 32;
inline constexpr int kKeyMultiple = 4;

// Up to kTileKeys keys, wherever they lie. The last is repeated up to a multiple of kKeyMultiple.
struct KeyTile {
  std::array<const std::byte*, kTileKeys> latent;
  std::array<const std::byte*, kTileKeys> rope;
  std::array<int, kTileKeys> positions;
  int count = 0;
};

// Fetches the next tile a little at a time, so that memory is busy throughout the arithmetic on this one.
class Prefetcher {
 public:
  Prefetcher(const KeyTile& tile, int latent_bytes, int rope_bytes)
      : tile_(&tile), latent_bytes_(latent_bytes), rope_bytes_(rope_bytes) {}

  // Called `calls` times by each of the two products.
  void advance(int calls) {
    for (credit_ += kTileKeys / 2; credit_ >= calls && key_ < tile_->count; credit_ -= calls, ++key_) {
      fetch(tile_->latent[key_], latent_bytes_);
      fetch(tile_->rope[key_], rope_bytes_);
    }
  }

 private:
  static void fetch(const std::byte* row, int bytes) {
    for (int offset = 0; offset < bytes; offset += kCacheLine) __builtin_prefetch(row + offset, 0, 2);
  }

  const KeyTile* tile_;
  int latent_bytes_;
  int rope_bytes_;
  int key_ = 0;
  int credit_ = 0;
};

// A block of query rows on its way through the keys. Every array is aligned to a cache line.
struct RowBlock {
  int rows = 0;
  int latent_width = 0;  // padded
  int rope_width = 0;    // padded
  float scale = 1;       // from dot products to base-2 logits

  std::byte* queries = nullptr;     // [rows, latent_width + rope_width] of fp32, or of bf16 for score_bf16
  float* scores = nullptr;          // [rows, kTileKeys]: the tile's logits, then its weights
  float* decays = nullptr;          // [rows]: what the tile does to the weight of earlier keys
  core::Softmax* states = nullptr;  // [rows]
  float* sums = nullptr;            // [rows, latent_width]: weighted sums of values
};

struct Routines {
  using Product = void (*)(const RowBlock&, const KeyTile&, core::Dtype keys, Prefetcher&);

  // These three take any count and alignment. `narrow` multiplies by the factor first; `blend` leaves its result in a.
  void (*widen)(const std::byte* source, core::Dtype, int count, float* target);
  void (*narrow)(const float* source, float factor, int count, core::Dtype, std::byte* target);
  void (*blend)(const core::Merged&, float* a, const float* b, int count);

  Product score;                   // scores = scale * queries . keys
  void (*weigh)(const RowBlock&);  // turns scores into weights, and updates states and decays
  Product accumulate;              // sums = decays * sums + scores . values
  Product score_bf16 = nullptr;    // `score` for bf16 queries and keys, on a processor that multiplies those directly
};

const Routines& portable_routines();
#ifdef __x86_64__
const Routines& avx2_routines();
const Routines& avx512_routines();
const Routines& avx512_bf16_routines();
#endif

// Those of the widest instruction set that this processor has.
const Routines& widest_routines();

}  // namespace latentia::cpu
