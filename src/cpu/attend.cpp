#include "cpu/attend.h"

#include <algorithm>
#include <array>
#include <optional>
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

void locate_parts(KeyTile& tile) {
  locate_part(tile.pages.keys, tile, tile.keys);
  locate_part(tile.pages.rope, tile, tile.rope);
  locate_part(tile.pages.values, tile, tile.values);
}

// Of a block's queries or outputs. The rows of one head lie far apart, where the processor would not look for them.
void add_rows(const Block& block, int group, const core::Rows tensor, int row_bytes, LineList& line_list) {
  PerRow<const std::byte*> starts;
  block.for_each_row(group, [&](int row, const RowIndex& index) { starts[row] = index.in(tensor); });
  line_list.add(starts, block.all_rows(), row_bytes);
}

}  // namespace

Mainloop::Mainloop(const Attention& attention, const KeySource& keys, const Routines& routines)
    : attention_(attention),
      keys_(keys),
      routines_(routines),
      widths_(padded_widths(attention.storage)),
      staging_floats_(Operands::staging_floats(attention, routines)) {}

std::size_t Mainloop::head_floats(int rows, const Steps& steps) const {
  return query_floats(rows) + steps.packed_floats(round_up(rows, kRowMultiple), widths_);
}

std::size_t Mainloop::scratch_floats(const Block& block) const {
  const Operands operands(attention_, routines_, block.rows.size(), keys_.is_scattered());
  return 2 * score_floats() + staging_floats_ + block.kv_heads * head_floats(block.rows.size(), operands.steps());
}

RowBlock Mainloop::row_block(const Block& block, const Steps& steps, float* own, float* scores, float* decays,
                             Partials results) const {
  return {.rows = block.rows.size(),
          .widths = widths_,
          .scale = attention_.scale * core::kLog2E * attention_.key_scale.at(block.unit.request, block.unit.kv_head),
          .queries = as_bytes(own),
          .scores = scores,
          .row_stride = steps.rows_in_lanes ? 1 : routines_.blocking.tile_keys,
          .key_stride = steps.rows_in_lanes ? routines_.blocking.block_rows : 1,
          .decays = decays,
          .states = results.states,
          .sums = results.sums,
          .packed = own + query_floats(block.rows.size())};
}

void Mainloop::attend(const Block& block, int split, Turn turn, float* scratch, Partials results) const {
  std::fill_n(results.states, block.all_rows(), core::Softmax{});
  const core::Range tiles = even_share(block.tiles, split, block.splits);
  core::Range left{tiles.begin * routines_.blocking.tile_keys, tiles.end * routines_.blocking.tile_keys};
  // Kept between calls, since clearing them would take as long as a few keys of a short window.
  thread_local std::array<KeyTile, 2> located;
  thread_local std::array<std::optional<LogitRules>, kMaxBlockHeads> rules;
  KeyTile* tile = &located.front();
  KeyTile* next = &located.back();
  locate_keys(block, left, *tile);
  if (tile->count == 0) return;

  const Widths& widths = attention_.storage.widths;
  const int query_bytes = widths.key * (attention_.q_is_e4m3 ? 1 : size_of(attention_.q_dtype));
  const int output_bytes = widths.value * size_of(attention_.results.dtype);
  LineList line_list(attention_.storage);
  if (turn.previous == nullptr) {
    add_rows(block, attention_.group, attention_.q, query_bytes, line_list);
    // A short list or window may have no other tile, so the first arrives while the queries are prepared.
    if (keys_.is_scattered() || block.kv_heads > 1) line_list.add(*tile, block.kv_heads);
    BurstPrefetcher(line_list.take(), 1).step();
  }

  const Operands operands(attention_, routines_, block.rows.size(), keys_.is_scattered());
  const Steps& steps = operands.steps();
  float* scores = scratch;
  float* bias = scores + score_floats();
  float* staging = bias + score_floats();
  PerRow<float> decays{};
  std::array<RowBlock, kMaxBlockHeads> rows;
  for (int head = 0; head < block.kv_heads; ++head) {
    const Block part = block.of_head(head);
    float* own = staging + staging_floats_ + head * head_floats(part.rows.size(), steps);
    rows[head] = row_block(part, steps, own, scores, decays.data(), results.from(head * part.rows.size()));
    rules[head].emplace(attention_, routines_, part, bias);
    operands.load_queries(part, rows[head].queries);
    steps.open(rows[head]);
  }

  const bool has_read_keys = turn.previous != nullptr && has_left_keys_in_l2(*turn.previous, block);
  for (bool has_fetched_rows = false; tile->count > 0; std::swap(tile, next)) {
    locate_keys(block, left, *next);
    if (!has_read_keys || left.empty()) line_list.add(*next, block.kv_heads);
    if (next->count == 0 && turn.next != nullptr && !has_left_keys_in_l2(block, *turn.next)) {
      add_first_tile(*turn.next, *next, line_list);
    }
    // The last tile fetches the rows, or the one before if it is too short for that.
    if (left.empty() && 2 * next->count <= tile->count && !std::exchange(has_fetched_rows, true)) {
      if (block.splits == 1) add_rows(block, attention_.group, attention_.results.out, output_bytes, line_list);
      if (turn.next != nullptr) add_rows(*turn.next, attention_.group, attention_.q, query_bytes, line_list);
    }
    const Lines ahead = line_list.take();
    for (int head = 0; head < block.kv_heads; ++head) {
      if (head > 0) move_to_next_head(*tile);
      Lines own = ahead.share(head, block.kv_heads);
      operands.stage(*tile, as_bytes(staging), operands.take_share(own));
      steps.score(rows[head], *tile, operands.key_dtype(), own.share(0, 2));
      rules[head]->change_logits(rows[head], *tile);
      steps.weigh(rows[head], tile->count);
      rules[head]->drop_weights(rows[head], *tile);
      steps.accumulate(rows[head], *tile, operands.value_dtype(), own.share(1, 2));
      rows[head].has_sums = true;
    }
  }
  for (int head = 0; head < block.kv_heads; ++head) steps.close(rows[head]);
}

// The spare tile is left empty.
void Mainloop::add_first_tile(const Block& block, KeyTile& spare, LineList& line_list) const {
  core::Range all{0, block.tiles * routines_.blocking.tile_keys};
  locate_keys(block, all, spare);
  line_list.add(spare, block.kv_heads);
  spare.count = 0;
}

// All but the last tile, that is. The blocks of a unit share the others.
bool Mainloop::has_left_keys_in_l2(const Block& previous, const Block& block) const {
  const std::int64_t tile_bytes =
      routines_.blocking.tile_keys * widths_.multiply_adds() * attention_.storage.channel_bytes();
  return previous.rows.end == block.rows.begin && block.tiles * tile_bytes <= 2 * kMaxTileBytes;
}

void Mainloop::move_to_next_head(KeyTile& tile) const {
  for (core::PagedRows* part : {&tile.pages.keys, &tile.pages.values}) {
    part->data += std::ptrdiff_t{part->width} * attention_.storage.channel_bytes();
  }
  locate_parts(tile);
}

void Mainloop::locate_keys(const Block& block, core::Range& left, KeyTile& tile) const {
  tile.count = 0;
  keys_.take(block, left, tile);
  for (int key = tile.count; key % kKeyMultiple != 0; ++key) tile.places[key] = tile.places[key - 1];
  locate_parts(tile);
  if (keys_.is_scattered()) prefetch_translations(tile, attention_.storage);
}

}  // namespace latentia::cpu
