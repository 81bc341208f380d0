// The scores of a few rows, and the weighted values of any number. Both products read keys where they lie and widen
// them in registers.
//
// Vectors run along a key's values in both, so no row is ever padding and nothing is transposed. Rows are taken in
// groups of up to kGroupRows, each with a few columns of sums in registers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/portable.h"
#include "cpu/isa/vector.h"
#include "cpu/prefetch.h"
#include "cpu/simd/formats.h"
#include "cpu/simd/groups.h"
#include "cpu/tile.h"

LATENTIA_BEGIN_TARGET
namespace latentia::cpu::LATENTIA_ISA {

// A block's queries and sums, with a tile of keys, fit an L2 cache of 512 KB.
inline constexpr Blocking kBlocking{.tile_keys = 64, .block_rows = 64, .product_ns = 20};
inline constexpr int kTileKeys = kBlocking.tile_keys;
inline constexpr int kGroupRows = 6;

// As many columns as leave registers for the operands.
template <int kRows>
inline constexpr int kColumns = 4 * (kRows + 1) + 2 <= kRegisters ? 4 : 2;

// Each group of rows prefetches its share of the lines.
template <class Visitor>
inline void for_each_row_group(int rows, Lines ahead, Visitor visit) {
  const int groups = core::ceil_div(rows, kGroupRows);
  int group = 0;
  for_each_group<kGroupRows>(rows, [&](auto size, int first) { visit(size, first, ahead.share(group++, groups)); });
}

// fp32 queries against keys of any format.
template <class Format>
struct WidenedOperands {
  static constexpr int kStep = kLanes;
  static constexpr int kQueryBytes = 4;
  static constexpr int kKeyBytes = Format::kBytes;

  static Floats load_key(const std::byte* source) { return Format::read(source); }
  static Floats add_product(Floats query, Floats key, Floats sum) { return multiply_add(query, key, sum); }
};

template <class Operands, int kRows, int kKeys>
[[gnu::always_inline]] inline void add_dot_products(const std::byte* queries, std::ptrdiff_t query_stride,
                                                    const std::byte* const* keys, int width,
                                                    Floats (&dots)[kRows * kKeys + 2], Prefetcher& prefetcher) {
  for (std::ptrdiff_t index = 0; index < width; index += Operands::kStep) {
    prefetcher.step();
    Floats columns[kKeys];
    LATENTIA_UNROLL
    for (int key = 0; key < kKeys; ++key) columns[key] = Operands::load_key(keys[key] + index * Operands::kKeyBytes);
    LATENTIA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats query = in_register(load(queries + row * query_stride + index * Operands::kQueryBytes));
      LATENTIA_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        dots[row * kKeys + key] = Operands::add_product(query, columns[key], dots[row * kKeys + key]);
      }
    }
  }
}

template <class Operands, int kRows>
[[gnu::noinline]] void score_group(const RowBlock block, std::ptrdiff_t first_row, const KeyTile& tile, Lines ahead) {
  constexpr int kKeys = kColumns<kRows>;
  const std::ptrdiff_t width = block.widths.whole_key();
  const std::ptrdiff_t stride = width * Operands::kQueryBytes;
  const std::byte* queries = block.queries + first_row * stride;
  const std::byte* rope = queries + std::ptrdiff_t{block.widths.key} * Operands::kQueryBytes;
  float* scores = block.scores + first_row * kTileKeys;
  const int passes = core::ceil_div(tile.count, kKeys);
  BurstPrefetcher surplus(ahead.take_beyond(passes * (width / Operands::kStep)), passes);
  Prefetcher prefetcher(ahead, passes * (width / Operands::kStep));
  for (int key = 0; key < tile.count; key += kKeys) {
    surplus.step();
    Floats dots[kRows * kKeys + 2] = {};  // two spare, since they are summed in fours
    add_dot_products<Operands, kRows, kKeys>(queries, stride, &tile.keys[key], block.widths.key, dots, prefetcher);
    add_dot_products<Operands, kRows, kKeys>(rope, stride, &tile.rope[key], block.widths.rope, dots, prefetcher);
    LATENTIA_UNROLL
    for (int first = 0; first < kRows * kKeys; first += 4) {
      const FourFloats logits = sum_each(dots[first], dots[first + 1], dots[first + 2], dots[first + 3]) * block.scale;
      LATENTIA_UNROLL
      for (int dot = first; dot < first + 4; ++dot) {
        if (dot < kRows * kKeys) scores[dot / kKeys * kTileKeys + key + dot % kKeys] = logits[dot - first];
      }
    }
  }
}

template <class Operands>
inline void score_with(const RowBlock& block, const KeyTile& tile, Lines ahead) {
  for_each_row_group(block.rows, ahead, [&](auto rows, int first_row, Lines share) {
    score_group<Operands, rows>(block, first_row, tile, share);
  });
}

inline void score(const RowBlock& block, const KeyTile& tile, core::Dtype stored, Lines ahead) {
  with_format(stored, [&]<class Format>(Format) { score_with<WidenedOperands<Format>>(block, tile, ahead); });
}

template <int kRows, int kVectors>
[[gnu::always_inline]] inline void add_to_sums(const RowBlock& block, std::ptrdiff_t first_row, std::ptrdiff_t channel,
                                               const Floats (&tile_sums)[kRows][kVectors]) {
  const std::ptrdiff_t stride = block.widths.value;
  const float* decays = block.decays + first_row;
  float* sums = block.sums + first_row * stride + channel;
  if (!block.has_sums) {
    LATENTIA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      LATENTIA_UNROLL
      for (std::ptrdiff_t column = 0; column < kVectors; ++column)
        store(sums + row * stride + column * kLanes, tile_sums[row][column]);
    }
    return;
  }
  LATENTIA_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const Floats decay = splat(decays[row]);
    LATENTIA_UNROLL
    for (std::ptrdiff_t column = 0; column < kVectors; ++column) {
      float* total = sums + row * stride + column * kLanes;
      store(total, multiply_add(load(total), decay, tile_sums[row][column]));
    }
  }
}

// Calls visit(vectors, channel) for each slab of kVectors vectors, and for the half slab in which a width may end.
template <int kVectors, class Visitor>
[[gnu::always_inline]] inline void for_each_slab(std::ptrdiff_t width, Visitor visit) {
  constexpr int kSlabWidth = kVectors * kLanes;
  static_assert(2 * kWidthMultiple % kSlabWidth == 0);
  std::ptrdiff_t channel = 0;
  for (; channel + kSlabWidth <= width; channel += kSlabWidth) visit(std::integral_constant<int, kVectors>{}, channel);
  if constexpr (kSlabWidth > kWidthMultiple) {
    if (channel < width) visit(std::integral_constant<int, kVectors / 2>{}, channel);
  }
}

template <class Format, int kRows, int kVectors, int kFetches>
[[gnu::always_inline]] inline void accumulate_slab(const RowBlock& block, std::ptrdiff_t first_row,
                                                   std::ptrdiff_t channel, const KeyTile& tile,
                                                   Prefetcher& prefetcher) {
  // The tile is summed on its own, so that rounding errors grow with the number of tiles and not of keys.
  Floats sums[kRows][kVectors] = {};
  for (std::ptrdiff_t key = 0; key < tile.count; ++key) {
    LATENTIA_UNROLL
    for (int fetch = 0; fetch < kFetches; ++fetch) prefetcher.step();
    Floats values[kVectors];
    LATENTIA_UNROLL
    for (std::ptrdiff_t column = 0; column < kVectors; ++column) {
      values[column] = Format::read(tile.values[key] + (channel + column * kLanes) * Format::kBytes);
    }
    LATENTIA_UNROLL
    for (std::ptrdiff_t row = 0; row < kRows; ++row) {
      const Floats weight = splat(*block.score(first_row + row, key));
      LATENTIA_UNROLL
      for (int column = 0; column < kVectors; ++column) {
        sums[row][column] = multiply_add(weight, values[column], sums[row][column]);
      }
    }
  }
  add_to_sums(block, first_row, channel, sums);
}

template <class Format, int kRows>
[[gnu::noinline]] void accumulate_group(const RowBlock block, std::ptrdiff_t first_row, const KeyTile& tile,
                                        Lines ahead) {
  constexpr int kSlabWidth = kColumns<kRows> * kLanes;
  // A small group is usually the only one, so it has to fetch as many lines as it reads.
  constexpr int kFetches = kRows <= 4 ? core::ceil_div(kSlabWidth * Format::kBytes, kCacheLine) : 1;
  Prefetcher prefetcher(ahead, std::int64_t{tile.count} * core::ceil_div(block.widths.value, kSlabWidth) * kFetches);
  for_each_slab<kColumns<kRows>>(
      block.widths.value, [&](auto vectors, std::ptrdiff_t channel) __attribute__((always_inline)) {
        accumulate_slab<Format, kRows, vectors, kFetches>(block, first_row, channel, tile, prefetcher);
      });
}

inline void accumulate(const RowBlock& block, const KeyTile& tile, core::Dtype stored, Lines ahead) {
  with_format(stored, [&]<class Format>(Format) {
    for_each_row_group(block.rows, ahead, [&](auto rows, int first_row, Lines share) {
      accumulate_group<Format, rows>(block, first_row, tile, share);
    });
  });
}

}  // namespace latentia::cpu::LATENTIA_ISA
LATENTIA_END_TARGET
