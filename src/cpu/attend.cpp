#include "cpu/attend.h"

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/logits.h"
#include "cpu/operands.h"
#include "cpu/prefetch.h"

namespace latentia::cpu {
namespace {

std::byte* as_bytes(float* values) { return reinterpret_cast<std::byte*>(values); }

void locate_part(const core::PagedRows part, const KeyTile& tile, KeyRows& rows) {
  if (part.width == 0) return;
  const int count = round_up(tile.count, kKeyMultiple);
  for (int key = 0; key < count; ++key) rows[key] = part.at(tile.places[key].page, tile.places[key].row);
}

}  // namespace

Mainloop::Mainloop(const Attention& attention, const KeySource& keys, const Routines& routines)
    : attention_(attention),
      keys_(keys),
      routines_(routines),
      widths_(padded_widths(attention.storage)),
      staging_floats_(Operands::staging_floats(attention, routines)) {}

std::size_t Mainloop::scratch_floats(int rows) const {
  const int padded_rows = round_up(rows, kRowMultiple);
  const Operands operands(attention_, routines_, rows, keys_.is_scattered());
  return 2 * score_floats() + staging_floats_ + static_cast<std::size_t>(padded_rows) * widths_.whole_key() +
         operands.steps().packed_floats(padded_rows, widths_);
}

void Mainloop::attend(const Block& block, int split, float* scratch, Partials results) const {
  const Blocking& blocking = routines_.blocking;
  std::fill_n(results.states, block.rows.size(), core::Softmax{});
  const core::Range tiles = even_share(block.tiles, split, block.splits);
  core::Range left{tiles.begin * blocking.tile_keys, tiles.end * blocking.tile_keys};
  std::array<KeyTile, 2> located;
  KeyTile* tile = &located.front();
  KeyTile* next = &located.back();
  locate_keys(block, left, *tile);
  if (tile->count == 0) return;

  const Operands operands(attention_, routines_, block.rows.size(), keys_.is_scattered());
  const Steps& steps = operands.steps();
  float* scores = scratch;
  float* bias = scores + score_floats();
  float* staging = bias + score_floats();
  float* queries = staging + staging_floats_;
  PerRow<float> decays{};
  const RowBlock rows{
      .rows = block.rows.size(),
      .widths = widths_,
      .scale = attention_.scale * core::kLog2E * attention_.key_scale.at(block.unit.request, block.unit.kv_head),
      .queries = as_bytes(queries),
      .scores = scores,
      .row_stride = steps.rows_in_lanes ? 1 : blocking.tile_keys,
      .key_stride = steps.rows_in_lanes ? blocking.block_rows : 1,
      .decays = decays.data(),
      .states = results.states,
      .sums = results.sums,
      .packed = queries + std::ptrdiff_t{round_up(block.rows.size(), kRowMultiple)} * widths_.whole_key()};
  LineList line_list(attention_.storage);
  const auto lines_of = [&](const core::Rows& tensor, int width, core::Dtype dtype) {
    PerRow<const std::byte*> starts;
    block.for_each_row(attention_.group, [&](int row, const RowIndex& index) { starts[row] = index.in(tensor); });
    return line_list.of(starts, rows.rows, width * size_of(dtype));
  };
  // The rows of one head lie far apart, where the processor would not look for them.
  BurstPrefetcher(lines_of(attention_.q, attention_.storage.widths.key, attention_.q_dtype), 1).step();
  // A short list may have no other tile, so the first arrives while the queries are prepared.
  if (keys_.is_scattered()) BurstPrefetcher(line_list.of(*tile), 1).step();
  const LogitRules rules(attention_, routines_, block, bias);
  operands.load_queries(block, rows.queries);
  steps.open(rows);

  for (; tile->count > 0; std::swap(tile, next)) {
    locate_keys(block, left, *next);
    const bool writes_next = next->count == 0 && block.splits == 1;
    const Lines ahead =
        writes_next ? lines_of(attention_.results.out, attention_.storage.widths.value, attention_.results.dtype)
                    : line_list.of(*next);

    operands.stage(*tile, as_bytes(staging));
    steps.score(rows, *tile, operands.key_dtype(), ahead.share(0, 2));
    rules.change_logits(rows, *tile);
    steps.weigh(rows, tile->count);
    rules.drop_weights(rows, *tile);
    steps.accumulate(rows, *tile, operands.value_dtype(), ahead.share(1, 2));
  }
  steps.close(rows);
}

void Mainloop::locate_keys(const Block& block, core::Range& left, KeyTile& tile) const {
  tile.count = 0;
  keys_.take(block, left, tile);
  for (int key = tile.count; key % kKeyMultiple != 0; ++key) tile.places[key] = tile.places[key - 1];
  locate_part(tile.pages.keys, tile, tile.keys);
  locate_part(tile.pages.rope, tile, tile.rope);
  locate_part(tile.pages.values, tile, tile.values);
  if (keys_.is_scattered()) prefetch_translations(tile, attention_.storage);
}

}  // namespace latentia::cpu
