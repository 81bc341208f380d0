// Both products as bf16 dot products, which multiply the two halves of each lane and add both to an fp32 sum.
#ifdef __x86_64__
#define LATENTIA_ISA avx512_bf16
#define LATENTIA_FEATURES "avx512f,avx512bw,avx512bf16,fma"
#include "cpu/isa/avx512.h"

#include "cpu/routines.h"
#include "cpu/simd/table.h"

LATENTIA_BEGIN_TARGET
namespace latentia::cpu::avx512_bf16 {
namespace {

// Each lane holds two bf16 values.
struct PairedOperands {
  static constexpr int kStep = 2 * kLanes;
  static constexpr int kQueryBytes = 2;
  static constexpr int kKeyBytes = 2;

  static Floats load_key(const std::byte* source) { return load(source); }

  static Floats add_product(Floats query, Floats key, Floats sum) {
    return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(query), bits_as<__m512bh>(key));
  }
};

void score_bf16(const RowBlock& block, const KeyTile& tile, core::Dtype /*stored*/, Lines ahead) {
  score_with<PairedOperands>(block, tile, ahead);
}

// Fewer rows are served sooner by widening the values in registers.
constexpr int kRowsToPair = 5;
constexpr int kSlabVectors = 4;

// A slab of a tile's values, with the same channel of two keys in each lane. It stays in L1 for all rows.
template <int kVectors>
using PairedValues = Floats[kTileKeys / 2][kVectors];

// Of the 32 values of each argument, the 16 from kFirstEven and from kFirstOdd on.
template <int kFirstEven, int kFirstOdd = kFirstEven>
Floats interleave(Floats even, Floats odd) {
  const Words lanes = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Words sources = (lanes + kFirstEven) | (lanes + kFirstOdd + 2 * kLanes) << 16;
  return bits_as<Floats>(
      _mm512_permutex2var_epi16(bits_as<__m512i>(even), bits_as<__m512i>(sources), bits_as<__m512i>(odd)));
}

Floats round_both(const float* low, const float* high) {
  return bits_as<Floats>(_mm512_cvtne2ps_pbh(load(high), load(low)));
}

// The bf16 weights of keys 2n and 2n + 1 replace that of key n. Their mass has been summed already.
void round_weights(const RowBlock block, int pairs) {
  if (block.has_rows_in_lanes()) {
    for (int pair = 0; pair < pairs; ++pair) {
      for (int row = 0; row < block.rows; row += kLanes) {
        const Floats halves = round_both(block.score(row, 2 * pair), block.score(row, 2 * pair + 1));
        store(block.score(row, pair), interleave<0, kLanes>(halves, halves));
      }
    }
    return;
  }
  for (int row = 0; row < block.rows; ++row) {
    float* weights = block.score(row, 0);
    LATENTIA_UNROLL
    for (int key = 0; key < kTileKeys; key += 2 * kLanes) {
      store(weights + key / 2, round_both(weights + key, weights + key + kLanes));
    }
  }
}

template <int kVectors>
[[gnu::always_inline]] inline void pair_values(const KeyTile& tile, std::ptrdiff_t key, std::ptrdiff_t channel,
                                               Floats (&paired)[kVectors], Prefetcher& prefetcher) {
  const __mmask16 odd_lanes = key + 1 < tile.count ? kAllLanes : 0;
  LATENTIA_UNROLL
  for (int column = 0; column < kVectors; column += 2) {
    prefetcher.step();
    const std::ptrdiff_t offset = (channel + column * kLanes) * Bf16::kBytes;
    const Floats even = in_register(load(tile.values[key] + offset));
    const Floats odd = in_register<Floats>(_mm512_maskz_loadu_ps(odd_lanes, tile.values[key + 1] + offset));
    paired[column] = interleave<0>(even, odd);
    paired[column + 1] = interleave<kLanes>(even, odd);
  }
}

// The first group of rows pairs the values for the others, where its products hide the wait for them.
template <int kRows, bool kIsFirst, int kVectors>
[[gnu::noinline]] Prefetcher accumulate_pairs(const RowBlock& block, std::ptrdiff_t first_row, std::ptrdiff_t channel,
                                              const KeyTile& tile, PairedValues<kVectors>& paired,
                                              Prefetcher prefetcher) {
  Floats sums[kRows][kVectors] = {};
  const std::ptrdiff_t pairs = (tile.count + 1) / 2;
  for (std::ptrdiff_t pair = 0; pair < pairs; ++pair) {
    prefetcher.step();
    if constexpr (kIsFirst) pair_values(tile, 2 * pair, channel, paired[pair], prefetcher);
    Floats values[kVectors];
    LATENTIA_UNROLL
    for (int column = 0; column < kVectors; ++column) values[column] = in_register(paired[pair][column]);
    LATENTIA_UNROLL
    for (std::ptrdiff_t row = 0; row < kRows; ++row) {
      const Floats weight = in_register(splat_word(block.score(first_row + row, pair)));
      LATENTIA_UNROLL
      for (int column = 0; column < kVectors; ++column) {
        sums[row][column] = PairedOperands::add_product(weight, values[column], sums[row][column]);
      }
    }
  }
  add_to_sums(block, first_row, channel, sums);
  return prefetcher;
}

void accumulate_bf16(const RowBlock& block, const KeyTile& tile, core::Dtype stored, Lines ahead) {
  if (block.rows < kRowsToPair) return accumulate(block, tile, stored, ahead);
  const int pairs = core::ceil_div(tile.count, 2);
  round_weights(block, pairs);
  const int slabs = core::ceil_div(block.widths.value, kSlabVectors * kLanes);
  const int steps_per_pair = block.widths.value / (2 * kLanes) + slabs * core::ceil_div(block.rows, kGroupRows);
  Prefetcher prefetcher(ahead, std::int64_t{pairs} * steps_per_pair);
  for_each_slab<kSlabVectors>(block.widths.value, [&](auto vectors, std::ptrdiff_t channel) {
    PairedValues<vectors> paired;
    for_each_group<kGroupRows>(block.rows, [&](auto rows, int first_row) {
      prefetcher = first_row == 0 ? accumulate_pairs<rows, true>(block, first_row, channel, tile, paired, prefetcher)
                                  : accumulate_pairs<rows, false>(block, first_row, channel, tile, paired, prefetcher);
    });
  });
}

// The processor's own rounding. It takes subnormal numbers for zero, as the products would anyway.
struct FlushedBf16 {
  static constexpr int kBytes = 2;
  static void write(std::byte* target, Floats values) { store(target, _mm512_maskz_cvtneps_pbh(kAllLanes, values)); }
};

void decode_flushed(const core::PagedCache& cache, core::KeyPlace place, core::Dtype dtype, std::byte* target) {
  if (dtype == core::Dtype::kBfloat16) return decode_as<FlushedBf16>(cache, place, target);
  decode(cache, place, dtype, target);
}

void decode_uniform_flushed(const core::PagedCache& cache, const core::PagedRows& part, core::KeyPlace place,
                            core::Dtype dtype, std::byte* target) {
  if (dtype == core::Dtype::kBfloat16) return decode_part<FlushedBf16>(cache, part, place, target);
  decode_uniform(cache, part, place, dtype, target);
}

void decode_e4m3_flushed(const std::byte* codes, int count, core::Dtype dtype, std::byte* target) {
  if (dtype == core::Dtype::kBfloat16) return decode_e4m3_as<FlushedBf16>(codes, count, target);
  decode_e4m3(codes, count, dtype, target);
}

}  // namespace
}  // namespace latentia::cpu::avx512_bf16
LATENTIA_END_TARGET

const latentia::cpu::Routines& latentia::cpu::avx512_bf16_routines() {
  static const Routines routines = [] {
    Routines extended = avx512_routines();
    extended.decode = avx512_bf16::decode_flushed;
    extended.decode_uniform = avx512_bf16::decode_uniform_flushed;
    extended.decode_e4m3 = avx512_bf16::decode_e4m3_flushed;
    extended.bf16 =
        avx512_bf16::steps_with<avx512_bf16::PairedOperands>(avx512_bf16::score_bf16, avx512_bf16::accumulate_bf16);
    return extended;
  }();
  return routines;
}
#endif
