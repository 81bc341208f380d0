#include "cpu/operands.h"

#include <algorithm>

namespace latentia::cpu {
namespace {

using core::Dtype;

// From about this many rows on, lanes that are only padding cost less than summing across lanes does.
constexpr int kManyRows = 24;
// From about this many rows on, widening keys once costs less than reading them in place for every row group.
constexpr int kRowsToWidenOnce = 48;
// The products of fewer rows end before the next tile has arrived, so staging has to ask for some of it.
constexpr int kRowsToHideFetches = 16;

Dtype operand_dtype(const Attention& attention, const Routines& routines) {
  return routines.bf16 && suits_bf16_products(attention) ? Dtype::kBfloat16 : Dtype::kFloat32;
}

const Steps& steps_for(const Routines& routines, Dtype dtype, int rows, const Widths& widths) {
  const StepChoice& choice = steps_of(routines, dtype);
  const bool is_narrow = dtype == Dtype::kBfloat16 || widths.whole_key() <= kWidestSerialSum;
  return rows >= kManyRows && is_narrow ? choice.many_rows : choice.few_rows;
}

// The spare line keeps a column of the tile from falling into a few of the cache's sets.
std::ptrdiff_t staged_bytes(int width, Dtype dtype) { return std::ptrdiff_t{width} * size_of(dtype) + kCacheLine; }

}  // namespace

Widths padded_widths(const Storage& storage) {
  return {.key = round_up(storage.widths.key, kWidthMultiple),
          .rope = round_up(storage.widths.rope, kWidthMultiple),
          .value = round_up(storage.widths.value, kWidthMultiple)};
}

bool suits_bf16_products(const Attention& attention) {
  const Storage& storage = attention.storage;
  return attention.q_dtype == Dtype::kBfloat16 && storage.dtype == Dtype::kBfloat16 &&
         (storage.values_apart || padded_widths(storage) == storage.widths);
}

Operands::Operands(const Attention& attention, const Routines& routines, int rows, bool keys_are_scattered)
    : attention_(attention),
      routines_(routines),
      padded_(padded_widths(attention.storage)),
      dtype_(operand_dtype(attention, routines)),
      steps_(steps_for(routines, dtype_, rows, padded_)),
      rows_(rows) {
  const Storage& storage = attention.storage;
  const bool widens = steps_.rows_in_lanes || (keys_are_scattered && rows >= kRowsToWidenOnce);
  const bool converts = storage.encoding != Encoding::kPlain || (widens && storage.dtype != dtype_);
  stages_keys_ = converts || padded_.whole_key() != storage.widths.whole_key();
  stages_values_ = storage.values_apart ? converts || padded_.value != storage.widths.value : stages_keys_;
}

std::size_t Operands::staging_floats(const Attention& attention, const Routines& routines) {
  const Widths padded = padded_widths(attention.storage);
  const Dtype dtype = operand_dtype(attention, routines);
  const std::size_t value_bytes = attention.storage.values_apart ? staged_bytes(padded.value, dtype) : 0;
  return routines.blocking.tile_keys * (staged_bytes(padded.whole_key(), dtype) + value_bytes) / sizeof(float);
}

void Operands::copy(const std::byte* source, Dtype dtype, int width, int padded_width, std::byte* target) const {
  copy_padded(routines_, source, dtype, width, padded_width, dtype_, target);
}

void Operands::copy_e4m3(const std::byte* source, int width, int padded_width, std::byte* target) const {
  routines_.decode_e4m3(source, width, dtype_, target);
  pad_row(target, dtype_, width, padded_width);
}

void Operands::copy_stored(const std::byte* source, int width, int padded_width, std::byte* target) const {
  if (attention_.storage.encoding == Encoding::kPlain) {
    return copy(source, attention_.storage.dtype, width, padded_width, target);
  }
  copy_e4m3(source, width, padded_width, target);
}

void Operands::copy_query(const std::byte* source, int width, int padded_width, std::byte* target) const {
  if (attention_.q_is_e4m3) return copy_e4m3(source, width, padded_width, target);
  copy(source, attention_.q_dtype, width, padded_width, target);
}

void Operands::decode_uniform(const core::PagedCache& cache, const core::PagedRows& part, core::KeyPlace place,
                              int padded_width, std::byte* target) const {
  routines_.decode_uniform(cache, part, place, dtype_, target);
  pad_row(target, dtype_, part.width, padded_width);
}

void Operands::load_queries(const Block& block, std::byte* target) const {
  const Widths& widths = attention_.storage.widths;
  const std::ptrdiff_t stride = padded_.whole_key() * size_of(dtype_);
  block.for_each_row(attention_.group, [&](int row, const RowIndex& index) {
    std::byte* query = target + row * stride;
    copy_query(index.in(attention_.q), widths.key, padded_.key, query);
    if (widths.rope == 0) return;
    copy_query(index.in(attention_.q_rope), widths.rope, padded_.rope, query + padded_.key * size_of(dtype_));
  });
  const int rows = block.rows.size();
  if (steps_.rows_in_lanes)
    std::fill(target + rows * stride, target + round_up(rows, kRowMultiple) * stride, std::byte{0});
}

Lines Operands::take_share(Lines& ahead) const {
  return ahead.take_beyond(stages_keys_ ? ahead.count * rows_ / kRowsToHideFetches : ahead.count);
}

void Operands::stage(KeyTile& tile, std::byte* staging, Lines ahead) const {
  const Storage& storage = attention_.storage;
  const int count = round_up(tile.count, kKeyMultiple);
  const core::PagedCache* cache = tile.pages.latent_cache;
  const bool has_codes = storage.encoding == Encoding::kLatentCodes;
  const bool is_uniform = has_codes && core::is_uniform(cache->format);
  BurstPrefetcher prefetcher(ahead, count);
  for (int key = 0; stages_keys_ && key < count; ++key, staging += staged_bytes(padded_.whole_key(), dtype_)) {
    prefetcher.step();
    if (is_uniform) {
      decode_uniform(*cache, cache->latent, tile.places[key], padded_.key, staging);
    } else if (has_codes) {
      routines_.decode(*cache, tile.places[key], dtype_, staging);
    } else {
      copy_stored(tile.keys[key], storage.widths.key, padded_.key, staging);
    }
    tile.keys[key] = staging;
    if (storage.widths.rope == 0) continue;
    std::byte* rope = staging + padded_.key * size_of(dtype_);
    if (is_uniform) {
      decode_uniform(*cache, cache->rope, tile.places[key], padded_.rope, rope);
    } else {
      copy(tile.rope[key], storage.dtype, storage.widths.rope, padded_.rope, rope);
    }
    tile.rope[key] = rope;
  }
  // Rotary values that belong to the output follow the latent ones in every copy.
  if (!storage.values_apart) {
    std::copy_n(tile.keys.begin(), count, tile.values.begin());
    return;
  }
  for (int key = 0; stages_values_ && key < count; ++key, staging += staged_bytes(padded_.value, dtype_)) {
    copy_stored(tile.values[key], storage.widths.value, padded_.value, staging);
    tile.values[key] = staging;
  }
}

}  // namespace latentia::cpu
