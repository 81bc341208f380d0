// Both products on AMX, for bf16 queries and keys.
//
// An instruction's left operand is 16 plain rows, and its right one has the summed axis interleaved in pairs. So:
// - Scores are keys x queries. Keys are read where they lie, queries are paired once a split, and the small result is
//   transposed for the softmax.
// - Sums are weights x values. Values are paired one slab of 32 channels at a time, which stays in L1 for all rows.
// Rows are padded to groups of 16. A padding row may hold anything, since no product mixes rows.
#ifdef __x86_64__
#define LATENTIA_ISA amx
#define LATENTIA_FEATURES "avx512f,avx512bw,avx512bf16,fma"
#include "cpu/isa/amx.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>

#include "cpu/isa/avx512.h"
#include "cpu/routines.h"
#include "cpu/simd/formats.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/transpose.h"

LATENTIA_BEGIN_TARGET
namespace latentia::cpu::amx {
namespace {

// Sums pass through the registers once a tile and keys come from memory once a block, so both are as large as suits an
// L2 cache of 2 MB that two threads may share.
constexpr Blocking kBlocking{.tile_keys = 128, .block_rows = 128, .product_ns = 1.5F};
constexpr int kTileKeys = kBlocking.tile_keys;

constexpr int kGroup = tmm::kRows;
constexpr int kDepth = tmm::kRowBytes / Bf16::kBytes;  // of one instruction's dot products, and the width of a slab
constexpr std::ptrdiff_t kLine = sizeof(Floats);
static_assert(kLine == tmm::kRowBytes && kGroup == kRowMultiple && kWidthMultiple % kDepth == 0);

// What RowBlock::packed holds, in lines of one vector.
struct Packed {
  explicit Packed(const RowBlock& block)
      : rows(round_up(block.rows, kGroup)),
        slabs(block.widths.value / kDepth),
        key_lines(block.widths.whole_key() / kDepth),
        rope_lines(block.widths.rope / kDepth),
        sums(reinterpret_cast<Floats*>(block.packed)),
        zeros(sums + slabs * rows * 2),
        queries(zeros + std::max(key_lines, slabs)),
        weights(queries + rows * key_lines),
        keys(weights + kTileKeys / kDepth * rows),
        values(keys + 2 * kGroup * key_lines) {}

  std::ptrdiff_t main_lines() const { return key_lines - rope_lines; }
  Floats* sums_of(int slab, int row) const { return sums + (slab * rows + row) * 2; }
  Floats* weights_of(int key, int row) const { return weights + key / kDepth * rows + row; }

  std::ptrdiff_t rows;  // padded
  std::ptrdiff_t slabs;
  std::ptrdiff_t key_lines;
  std::ptrdiff_t rope_lines;  // the last of those
  Floats* sums;               // [slabs, rows, 2], with channels in the order that pair_values gives
  Floats* zeros;              // the key, and the values, that pad a tile
  Floats* queries;            // [groups, pairs of channels], with a row in each lane
  Floats* weights;            // [kTileKeys / kDepth, rows]
  Floats* keys;               // [2 * kGroup, key_lines]: copies of those that cannot be read in place
  Floats* values;             // [pairs of keys, 2]: one slab
};

std::size_t packed_floats(int rows, Widths widths) {
  const std::size_t key_lines = widths.whole_key() / kDepth;
  const std::size_t slabs = widths.value / kDepth;
  const std::size_t row_lines = 2 * slabs + key_lines + kTileKeys / kDepth;
  return (rows * row_lines + std::max(key_lines, slabs) + 2 * kGroup * key_lines + kTileKeys) * kLanes;
}

// Where one register is loaded from, and how far that moves for each kDepth of the summed axis.
struct Operand {
  const std::byte* data;
  std::ptrdiff_t stride;
  std::ptrdiff_t step;
};

Operand operand(const Floats* first, std::ptrdiff_t stride_lines, std::ptrdiff_t step_lines) {
  return {reinterpret_cast<const std::byte*>(first), stride_lines * kLine, step_lines * kLine};
}

// Register 2 * i + j gains the product of left i and right j. Each load serves two products.
template <int kLefts, int kRights, bool kStreamsRight>
[[gnu::always_inline]] inline void multiply(std::array<Operand, 2> left, std::array<Operand, 2> right, int steps,
                                            BurstPrefetcher& prefetcher) {
  constexpr auto kLoadFirstRight = kStreamsRight ? tmm::stream<6> : tmm::load<6>;
  constexpr auto kLoadSecondRight = kStreamsRight ? tmm::stream<7> : tmm::load<7>;
  for (int step = 0; step < steps; ++step) {
    tmm::load<4>(left[0].data + step * left[0].step, left[0].stride);
    kLoadFirstRight(right[0].data + step * right[0].step, right[0].stride);
    tmm::add_product<0, 4, 6>();
    if constexpr (kRights == 2) {
      kLoadSecondRight(right[1].data + step * right[1].step, right[1].stride);
      tmm::add_product<1, 4, 7>();
    }
    if constexpr (kLefts == 2) {
      tmm::load<5>(left[1].data + step * left[1].step, left[1].stride);
      tmm::add_product<2, 5, 6>();
      if constexpr (kRights == 2) tmm::add_product<3, 5, 7>();
    }
    prefetcher.step();
  }
}

// Lanes 0 to 15 are those of a, and 16 to 31 those of b.
Floats pick(Floats a, Floats b, Words lanes) { return _mm512_permutex2var_ps(a, bits_as<__m512i>(lanes), b); }

void open(const RowBlock& block) {
  const Packed packed(block);
  for (Floats* line = packed.sums; line != packed.queries; ++line) *line = Floats{};
  put_rows_in_lanes(reinterpret_cast<const Floats*>(block.queries), packed.rows, packed.key_lines, packed.queries);
  tmm::configure();
}

KeyRows padded_with_zeros(KeyRows keys, int count, const Packed& packed) {
  std::fill(keys.begin() + count, keys.end(), reinterpret_cast<const std::byte*>(packed.zeros));
  return keys;
}

// One part of a group of keys: in place if they are evenly spaced and no load would straddle cache lines.
Operand key_operand(const std::byte* const* keys, int lines, Floats* copies, std::ptrdiff_t copy_stride) {
  const std::ptrdiff_t stride = core::address_of(keys[1]) - core::address_of(keys[0]);
  bool in_place = (core::address_of(keys[0]) | stride) % kLine == 0;
  for (int key = 2; key < kGroup; ++key) {
    in_place &= core::address_of(keys[key]) - core::address_of(keys[key - 1]) == stride;
  }
  if (in_place) return {keys[0], stride, kLine};
  for (int key = 0; key < kGroup; ++key) {
    const std::byte* source = keys[key];
    for (int line = 0; line < lines; ++line) copies[key * copy_stride + line] = load(source + line * kLine);
  }
  return operand(copies, copy_stride, 1);
}

// Two groups of keys.
struct KeyOperands {
  std::array<Operand, 2> main;
  std::array<Operand, 2> rope;
};

template <int kGroups>
void score_groups(const RowBlock& block, const Packed& packed, const KeyOperands& keys, int key, int row,
                  BurstPrefetcher& prefetcher) {
  const auto queries_from = [&](std::ptrdiff_t line) {
    const Floats* first = packed.queries + row * packed.key_lines + line * kGroup;
    return std::array{operand(first, 1, kGroup), operand(first + kGroup * packed.key_lines, 1, kGroup)};
  };
  tmm::zero<0>();
  tmm::zero<2>();
  if constexpr (kGroups == 2) {
    tmm::zero<1>();
    tmm::zero<3>();
  }
  // The keys stay in L1 while the queries pass through it.
  multiply<2, kGroups, true>(keys.main, queries_from(0), packed.main_lines(), prefetcher);
  multiply<2, kGroups, true>(keys.rope, queries_from(packed.main_lines()), packed.rope_lines, prefetcher);

  Floats dots[kGroups][2][kGroup];
  tmm::store<0>(dots[0][0], kLine);
  tmm::store<2>(dots[0][1], kLine);
  if constexpr (kGroups == 2) {
    tmm::store<1>(dots[1][0], kLine);
    tmm::store<3>(dots[1][1], kLine);
  }
  const float scale = block.scale;
  for (int group = 0; group < kGroups; ++group) {
    for (int half = 0; half < 2; ++half) {
      float* scores = block.scores + (row + group * kGroup) * kTileKeys + key + half * kGroup;
      Floats by_row[kGroup];
      transpose(dots[group][half], 1, by_row);
      LATENTIA_UNROLL
      for (int line = 0; line < kGroup; ++line) store(scores + line * kTileKeys, by_row[line] * scale);
    }
  }
}

void score(const RowBlock& block, const KeyTile& tile, core::Dtype /*stored*/, Lines ahead) {
  const Packed packed(block);
  const KeyRows main = padded_with_zeros(tile.keys, tile.count, packed);
  const KeyRows rope = padded_with_zeros(tile.rope, tile.count, packed);
  const int passes = core::ceil_div(tile.count, 2 * kGroup) * core::ceil_div(block.rows, 2 * kGroup);
  BurstPrefetcher prefetcher(ahead, passes * packed.key_lines);
  for (int key = 0; key < tile.count; key += 2 * kGroup) {
    KeyOperands keys;
    for (int half = 0; half < 2; ++half) {
      const int first = key + half * kGroup;
      Floats* copies = packed.keys + half * kGroup * packed.key_lines;
      keys.main[half] = key_operand(&main[first], packed.main_lines(), copies, packed.key_lines);
      keys.rope[half] = key_operand(&rope[first], packed.rope_lines, copies + packed.main_lines(), packed.key_lines);
    }
    int row = 0;
    for (; row + kGroup < packed.rows; row += 2 * kGroup) score_groups<2>(block, packed, keys, key, row, prefetcher);
    if (row < packed.rows) score_groups<1>(block, packed, keys, key, row, prefetcher);
  }
}

// Weights are rounded to bf16 after their mass is summed. A row's sums are touched only if its peak rose.
void round_and_decay(const RowBlock& block, const Packed& packed) {
  for (int row = 0; row < block.rows; ++row) {
    const float decay = block.decays[row];
    const float* weights = block.scores + row * kTileKeys;
    LATENTIA_UNROLL
    for (int key = 0; key < kTileKeys; key += kDepth) {
      *packed.weights_of(key, row) =
          bits_as<Floats>(_mm512_cvtne2ps_pbh(load(weights + key + kLanes), load(weights + key)));
    }
    if (decay == 1) continue;
    for (int slab = 0; slab < packed.slabs; ++slab) {
      Floats* sums = packed.sums_of(slab, row);
      sums[0] *= decay;
      sums[1] *= decay;
    }
  }
}

// The cheapest interleave: of each eight channels, four go to a pair's first line and four to its second.
void pair_values(const std::byte* const* keys, std::ptrdiff_t offset, Floats* target) {
  LATENTIA_UNROLL
  for (int key = 0; key < kDepth; key += 2) {
    const auto even = bits_as<__m512i>(in_register(load(keys[key] + offset)));
    const auto odd = bits_as<__m512i>(in_register(load(keys[key + 1] + offset)));
    target[key] = bits_as<Floats>(_mm512_unpacklo_epi16(even, odd));
    target[key + 1] = bits_as<Floats>(_mm512_unpackhi_epi16(even, odd));
  }
}

template <int kGroups>
void accumulate_groups(const Packed& packed, int slab, int row, int steps, BurstPrefetcher& prefetcher) {
  Floats* sums = packed.sums_of(slab, row);
  tmm::load<0>(sums, 2 * kLine);
  tmm::load<1>(sums + 1, 2 * kLine);
  if constexpr (kGroups == 2) {
    tmm::load<2>(sums + 2 * kGroup, 2 * kLine);
    tmm::load<3>(sums + 2 * kGroup + 1, 2 * kLine);
  }
  const Floats* weights = packed.weights_of(0, row);
  multiply<kGroups, 2, false>({operand(weights, 1, packed.rows), operand(weights + kGroup, 1, packed.rows)},
                              {operand(packed.values, 2, kDepth), operand(packed.values + 1, 2, kDepth)}, steps,
                              prefetcher);
  tmm::store<0>(sums, 2 * kLine);
  tmm::store<1>(sums + 1, 2 * kLine);
  if constexpr (kGroups == 2) {
    tmm::store<2>(sums + 2 * kGroup, 2 * kLine);
    tmm::store<3>(sums + 2 * kGroup + 1, 2 * kLine);
  }
}

void accumulate(const RowBlock& block, const KeyTile& tile, core::Dtype /*stored*/, Lines ahead) {
  const Packed packed(block);
  round_and_decay(block, packed);
  const KeyRows values = padded_with_zeros(tile.values, tile.count, packed);
  const int steps = core::ceil_div(tile.count, kDepth);
  BurstPrefetcher prefetcher(ahead, packed.slabs * steps * (1 + core::ceil_div(block.rows, 2 * kGroup)));
  for (int slab = 0; slab < packed.slabs; ++slab) {
    for (int key = 0; key < tile.count; key += kDepth) {
      pair_values(&values[key], slab * kLine, packed.values + key);
      prefetcher.step();
    }
    int row = 0;
    for (; row + kGroup < packed.rows; row += 2 * kGroup) accumulate_groups<2>(packed, slab, row, steps, prefetcher);
    if (row < packed.rows) accumulate_groups<1>(packed, slab, row, steps, prefetcher);
  }
}

// Hands the sums over, with their channels back in order.
void close(const RowBlock& block) {
  tmm::release();
  const Packed packed(block);
  const Words low{0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23};
  float* target = block.sums;
  for (int row = 0; row < block.rows; ++row) {
    for (int slab = 0; slab < packed.slabs; ++slab, target += kDepth) {
      const Floats* sums = packed.sums_of(slab, row);
      store(target, pick(sums[0], sums[1], low));
      store(target + kLanes, pick(sums[0], sums[1], low + kLanes / 2));
    }
  }
}

}  // namespace
}  // namespace latentia::cpu::amx
LATENTIA_END_TARGET

// Single rows are converted and merged as with AVX-512.
const latentia::cpu::Routines& latentia::cpu::amx_routines() {
  static const Routines routines = [] {
    Routines tiled = avx512_bf16_routines();
    tiled.blocking = amx::kBlocking;
    const Steps steps{.rows_in_lanes = false,
                      .packed_floats = amx::packed_floats,
                      .open = amx::open,
                      .score = amx::score,
                      .weigh = amx::weigh<amx::kTileKeys>,
                      .accumulate = amx::accumulate,
                      .close = amx::close};
    tiled.fp32 = std::nullopt;
    tiled.bf16 = {steps, steps};
    return tiled;
  }();
  return routines;
}
#endif
