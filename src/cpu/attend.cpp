#include "cpu/attend.h"

#include <algorithm>
#include <array>

#include "cpu/prefetch.h"

namespace latentia::cpu {
namespace {

using core::Dtype;

std::byte* as_bytes(float* values) { return reinterpret_cast<std::byte*>(values); }

bool needs_padding(const core::PagedCache& cache) {
  return cache.latent.width % kLatentMultiple != 0 || cache.rope.width % kRopeMultiple != 0;
}

}  // namespace

bool suits_bf16_products(const core::MlaProblem& problem) {
  return problem.q_dtype == Dtype::kBfloat16 && problem.cache.dtype == Dtype::kBfloat16 &&
         !needs_padding(problem.cache);
}

Mainloop::Mainloop(const core::MlaProblem& problem, const Routines& routines)
    : problem_(problem),
      routines_(routines),
      latent_width_(round_up(problem.cache.latent.width, kLatentMultiple)),
      rope_width_(round_up(problem.cache.rope.width, kRopeMultiple)),
      stages_keys_(needs_padding(problem.cache)),
      scores_in_bf16_(routines.score_bf16 != nullptr && suits_bf16_products(problem)) {}

std::size_t Mainloop::scratch_floats(int rows) const {
  const int padded_rows = round_up(rows, kRowMultiple);
  return padded_rows * (key_width() + tile_keys()) + staging_floats() +
         routines_.packed_floats(padded_rows, latent_width_, rope_width_);
}

void Mainloop::attend(const Block& block, core::Range tiles, float* scratch, Partials results) const {
  const core::PagedCache& cache = problem_.cache;
  std::fill_n(results.states, block.rows.size(), core::Softmax{});
  if (tiles.empty()) return;

  const int padded_rows = round_up(block.rows.size(), kRowMultiple);
  float* scores = scratch + padded_rows * key_width();
  float* staging = scores + padded_rows * tile_keys();
  std::array<float, kMaxBlockRows> decays{};
  const RowBlock rows{.rows = block.rows.size(),
                      .latent_width = latent_width_,
                      .rope_width = rope_width_,
                      .scale = problem_.scale * core::kLog2E,
                      .queries = as_bytes(scratch),
                      .scores = scores,
                      .decays = decays.data(),
                      .states = results.states,
                      .sums = results.sums,
                      .packed = staging + staging_floats()};
  const Routines::Product score = scores_in_bf16_ ? routines_.score_bf16 : routines_.score;
  const Dtype key_dtype = stages_keys_ ? Dtype::kFloat32 : cache.dtype;
  load_queries(block, scratch);
  routines_.open(rows);

  std::array<KeyTile, 2> located;
  LineList line_list;
  locate_keys(block, tiles.begin, located[tiles.begin % 2]);
  for (int index = tiles.begin; index < tiles.end; ++index) {
    KeyTile& tile = located[index % 2];
    KeyTile& next = located[(index + 1) % 2];
    next.count = 0;
    if (index + 1 < tiles.end) locate_keys(block, index + 1, next);
    const Lines ahead = line_list.of(next, cache);

    if (stages_keys_) stage_keys(tile, staging);
    score(rows, tile, key_dtype, ahead.share(0, 2));
    mask_scores(block, tile, scores);
    routines_.weigh(rows);
    routines_.accumulate(rows, tile, key_dtype, ahead.share(1, 2));
  }
  routines_.close(rows);
}

void Mainloop::widen_row(const std::byte* latent, const std::byte* rope, Dtype dtype, float* target) const {
  const auto widen_part = [&](const std::byte* source, int width, int padded_width, float* part) {
    routines_.widen(source, dtype, width, part);
    std::fill(part + width, part + padded_width, 0.0F);
  };
  widen_part(latent, problem_.cache.latent.width, latent_width_, target);
  widen_part(rope, problem_.cache.rope.width, rope_width_, target + latent_width_);
}

void Mainloop::load_queries(const Block& block, float* target) const {
  constexpr std::ptrdiff_t kBf16Bytes = size_of(Dtype::kBfloat16);
  for (int row = 0; row < block.rows.size(); ++row) {
    const RowIndex index = block.index_of(row, problem_.heads);
    const std::byte* latent = index.in(problem_.q_latent);
    const std::byte* rope = index.in(problem_.q_rope);
    if (scores_in_bf16_) {
      std::byte* packed = as_bytes(target) + row * key_width() * kBf16Bytes;
      std::copy_n(rope, rope_width_ * kBf16Bytes, std::copy_n(latent, latent_width_ * kBf16Bytes, packed));
    } else {
      widen_row(latent, rope, problem_.q_dtype, target + row * key_width());
    }
  }
}

// Lists only keys that some row sees, so neither unused memory nor an unused table entry is ever read.
void Mainloop::locate_keys(const Block& block, int index, KeyTile& tile) const {
  const core::PagedCache& cache = problem_.cache;
  const core::Range positions = block.tiles.keys(index);
  int entry = positions.begin / cache.page_size;
  int row = positions.begin % cache.page_size;
  int count = 0;
  for (int position = positions.begin; position < positions.end; ++position) {
    if (block.keys.contains(position)) {
      const int page = problem_.page_table.page(block.request_index, entry);
      tile.latent[count] = cache.latent.at(page, row);
      tile.rope[count] = cache.rope.at(page, row);
      tile.positions[count++] = position;
    }
    if (++row == cache.page_size) {
      row = 0;
      ++entry;
    }
  }
  tile.count = count;
  for (; count % kKeyMultiple != 0; ++count) {
    tile.latent[count] = tile.latent[count - 1];
    tile.rope[count] = tile.rope[count - 1];
  }
}

void Mainloop::stage_keys(KeyTile& tile, float* staging) const {
  for (int key = 0; key < round_up(tile.count, kKeyMultiple); ++key) {
    float* row = staging + key * key_width();
    widen_row(tile.latent[key], tile.rope[key], problem_.cache.dtype, row);
    tile.latent[key] = as_bytes(row);
    tile.rope[key] = as_bytes(row + latent_width_);
  }
}

void Mainloop::mask_scores(const Block& block, const KeyTile& tile, float* scores) const {
  const core::Sequence& sequence = block.request.sequence;
  const core::Range span{tile.positions[0], tile.positions[tile.count - 1] + 1};
  if (tile.count == tile_keys() && problem_.mask.visible_to_all(sequence, block.queries).covers(span)) return;
  for (int row = block.rows.begin; row < block.rows.end; ++row, scores += tile_keys()) {
    std::fill(scores + tile.count, scores + tile_keys(), -core::kInf);
    const core::KeySet visible = problem_.mask.visible(sequence, row / problem_.heads);
    if (visible.covers(span)) continue;
    for (int key = 0; key < tile.count; ++key) {
      if (!visible.contains(tile.positions[key])) scores[key] = -core::kInf;
    }
  }
}

}  // namespace latentia::cpu
