// Dense MLA: a request's keys are those that the mask shows, found through its page table.
#include "core/divisor.h"
#include "core/mask.h"
#include "cpu/attention.h"
#include "cpu/mla.h"

namespace latentia::cpu {
namespace {

// The candidates are the positions of the block's core::KeyTiles.
class VisibleKeys final : public KeySource {
 public:
  VisibleKeys(const core::MlaProblem& problem, int tile_keys) : problem_(problem), tile_keys_(tile_keys) {}

  bool is_scattered() const override { return false; }

  int units() const override { return problem_.batch; }

  Unit unit(int index) const override {
    const core::Request request = problem_.request(index);
    return {index, request.first_token, request.sequence.queries};
  }

  int tiles(const Unit& unit, core::Range rows) const override {
    return core::KeyTiles(visible_to_any(unit, rows), tile_keys_).count();
  }

  void take(const Block& block, core::Range& left, KeyTile& tile) const override {
    if (left.empty()) return;
    const core::PagedCache& cache = problem_.cache;
    const core::KeySet keys = visible_to_any(block.unit, block.rows);
    const core::Range positions = core::KeyTiles(keys, tile_keys_).keys(tile_keys_.quotient(left.begin));
    left.begin += positions.size();
    int entry = positions.begin / cache.page_size;
    int row = positions.begin % cache.page_size;
    int count = 0;
    for (int position = positions.begin; position < positions.end; ++position) {
      if (keys.contains(position)) {
        tile.places[count] = {problem_.page_table.page(block.unit.request, entry), row};
        tile.positions[count++] = position;
      }
      if (++row == cache.page_size) {
        row = 0;
        ++entry;
      }
    }
    tile.cache = &cache;
    tile.count = count;
  }

  void mask(const Block& block, const KeyTile& tile, float* scores) const override {
    const core::Sequence sequence = sequence_of(block.unit);
    const core::Range span{tile.positions[0], tile.positions[tile.count - 1] + 1};
    if (problem_.mask.visible_to_all(sequence, queries_of(block.rows)).covers(span)) return;
    for (int row = block.rows.begin; row < block.rows.end; ++row, scores += tile_keys_.value()) {
      const core::KeySet visible = problem_.mask.visible(sequence, row / problem_.heads);
      if (visible.covers(span)) continue;
      for (int key = 0; key < tile.count; ++key) {
        if (!visible.contains(tile.positions[key])) scores[key] = -core::kInf;
      }
    }
  }

 private:
  core::Sequence sequence_of(const Unit& unit) const { return problem_.request(unit.request).sequence; }

  core::Range queries_of(core::Range rows) const {
    return {rows.begin / problem_.heads, (rows.end - 1) / problem_.heads + 1};
  }

  core::KeySet visible_to_any(const Unit& unit, core::Range rows) const {
    return problem_.mask.visible_to_any(sequence_of(unit), queries_of(rows));
  }

  const core::MlaProblem& problem_;
  core::Divisor tile_keys_;
};

}  // namespace

void run_mla(const core::MlaProblem& problem, const core::Launch& launch, const Routines& routines) {
  run_attention(Attention(problem), VisibleKeys(problem, routines.blocking.tile_keys), launch, routines);
}

}  // namespace latentia::cpu
