#include "cpu/attend.h"

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/prefetch.h"

namespace latentia::cpu {
namespace {

using core::Dtype;

std::byte* as_bytes(float* values) { return reinterpret_cast<std::byte*>(values); }

bool needs_padding(const core::PagedCache& cache) {
  return cache.latent.width % kLatentMultiple != 0 || cache.rope.width % kRopeMultiple != 0;
}

// From about this many rows on, widening scattered keys once costs less than reading them in place for every row group.
constexpr int kRowsToWidenOnce = 48;

bool stages_keys(const Attention& attention, const KeySource& keys, Dtype operand_dtype) {
  if (is_fp8(attention.cache) || needs_padding(attention.cache)) return true;
  return keys.is_scattered() && attention.heads >= kRowsToWidenOnce && attention.cache.dtype != operand_dtype;
}

}  // namespace

bool suits_bf16_products(const Attention& attention) {
  return attention.q_dtype == Dtype::kBfloat16 && attention.cache.dtype == Dtype::kBfloat16 &&
         !needs_padding(attention.cache);
}

Mainloop::Mainloop(const Attention& attention, const KeySource& keys, const Routines& routines)
    : attention_(attention),
      keys_(keys),
      routines_(routines),
      latent_width_(round_up(attention.cache.latent.width, kLatentMultiple)),
      rope_width_(round_up(attention.cache.rope.width, kRopeMultiple)),
      value_width_(round_up(attention.cache.value_width(), kLatentMultiple)),
      operand_dtype_(routines.score_bf16 != nullptr && suits_bf16_products(attention) ? Dtype::kBfloat16
                                                                                      : Dtype::kFloat32),
      stages_keys_(stages_keys(attention, keys, operand_dtype_)) {}

std::size_t Mainloop::scratch_floats(int rows) const {
  const int padded_rows = round_up(rows, kRowMultiple);
  return padded_rows * (key_width() + tile_keys()) + staging_floats() +
         routines_.packed_floats(padded_rows, value_width_, key_width() - value_width_);
}

void Mainloop::attend(const Block& block, int split, float* scratch, Partials results) const {
  std::fill_n(results.states, block.rows.size(), core::Softmax{});
  const core::Range tiles = even_share(block.tiles, split, block.splits);
  core::Range left{tiles.begin * tile_keys(), tiles.end * tile_keys()};
  std::array<KeyTile, 2> located;
  KeyTile* tile = &located.front();
  KeyTile* next = &located.back();
  locate_keys(block, left, *tile);
  if (tile->count == 0) return;

  const int padded_rows = round_up(block.rows.size(), kRowMultiple);
  float* scores = scratch + padded_rows * key_width();
  float* staging = scores + padded_rows * tile_keys();
  std::array<float, kMaxBlockRows> decays{};
  // Rotary values that belong to the output follow the latent ones in every copy, and so pass for latent values.
  const RowBlock rows{.rows = block.rows.size(),
                      .latent_width = value_width_,
                      .rope_width = static_cast<int>(key_width() - value_width_),
                      .scale = attention_.scale * core::kLog2E,
                      .queries = as_bytes(scratch),
                      .scores = scores,
                      .decays = decays.data(),
                      .states = results.states,
                      .sums = results.sums,
                      .packed = staging + staging_floats()};
  const bool is_bf16 = operand_dtype_ == Dtype::kBfloat16;
  const Routines::Product score = is_bf16 ? routines_.score_bf16 : routines_.score;
  const Routines::Product accumulate = is_bf16 ? routines_.accumulate_bf16 : routines_.accumulate;
  const Dtype key_dtype = stages_keys_ ? operand_dtype_ : attention_.cache.dtype;
  LineList line_list;
  // A short list may have no other tile, so the first arrives while the queries are prepared.
  if (keys_.is_scattered()) BurstPrefetcher(line_list.of(*tile), 1).step();
  load_queries(block, rows.queries);
  routines_.open(rows);

  for (; tile->count > 0; std::swap(tile, next)) {
    locate_keys(block, left, *next);
    const Lines ahead = line_list.of(*next);

    if (stages_keys_) stage_keys(*tile, as_bytes(staging));
    score(rows, *tile, key_dtype, ahead.share(0, 2));
    mask_scores(block, *tile, scores);
    routines_.weigh(rows);
    accumulate(rows, *tile, key_dtype, ahead.share(1, 2));
  }
  routines_.close(rows);
}

void Mainloop::copy_part(const std::byte* source, Dtype dtype, int width, int padded_width, std::byte* target) const {
  if (operand_dtype_ == Dtype::kBfloat16) {
    std::copy_n(source, width * size_of(dtype), target);
    return;
  }
  auto* values = reinterpret_cast<float*>(target);
  routines_.widen(source, dtype, width, values);
  std::fill(values + width, values + padded_width, 0.0F);
}

void Mainloop::load_queries(const Block& block, std::byte* target) const {
  const core::PagedCache& cache = attention_.cache;
  for (int row = 0; row < block.rows.size(); ++row, target += key_width() * size_of(operand_dtype_)) {
    const RowIndex index = block.index_of(row, attention_.heads);
    std::byte* rope = target + latent_width_ * size_of(operand_dtype_);
    copy_part(index.in(attention_.q_latent), attention_.q_dtype, cache.latent.width, latent_width_, target);
    copy_part(index.in(attention_.q_rope), attention_.q_dtype, cache.rope.width, rope_width_, rope);
  }
}

void Mainloop::locate_keys(const Block& block, core::Range& left, KeyTile& tile) const {
  tile.count = 0;
  keys_.take(block, left, tile);
  const int padded_count = round_up(tile.count, kKeyMultiple);
  for (int key = 0; key < padded_count; ++key) {
    if (key >= tile.count) tile.places[key] = tile.places[key - 1];
    const auto [page, row] = tile.places[key];
    tile.latent[key] = tile.cache->latent.at(page, row);
    tile.rope[key] = tile.cache->rope.at(page, row);
  }
  if (keys_.is_scattered()) prefetch_translations(tile);
}

void Mainloop::stage_keys(KeyTile& tile, std::byte* target) const {
  const core::PagedCache& cache = *tile.cache;
  for (int key = 0; key < round_up(tile.count, kKeyMultiple); ++key, target += staged_key_bytes()) {
    std::byte* rope = target + latent_width_ * size_of(operand_dtype_);
    if (is_fp8(cache)) {
      routines_.decode(cache, tile.places[key], operand_dtype_, target);
    } else {
      copy_part(tile.latent[key], cache.dtype, cache.latent.width, latent_width_, target);
    }
    copy_part(tile.rope[key], cache.dtype, cache.rope.width, rope_width_, rope);
    tile.latent[key] = target;
    tile.rope[key] = rope;
  }
}

void Mainloop::mask_scores(const Block& block, const KeyTile& tile, float* scores) const {
  keys_.mask(block, tile, scores);
  if (tile.count == tile_keys()) return;
  for (int row = 0; row < block.rows.size(); ++row, scores += tile_keys()) {
    std::fill(scores + tile.count, scores + tile_keys(), -core::kInf);
  }
}

}  // namespace latentia::cpu
