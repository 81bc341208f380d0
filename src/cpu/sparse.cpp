// Sparse MLA: a token's keys are those that its index lists select.
#include <algorithm>

#include "core/sparse.h"
#include "cpu/attention.h"
#include "cpu/run.h"

namespace latentia::cpu {
namespace {

// The candidates are the counted entries of the first list, then those of the second.
class SelectedKeys final : public KeySource {
 public:
  SelectedKeys(const core::SparseMlaProblem& problem, int tile_keys) : problem_(problem), tile_keys_(tile_keys) {}

  bool is_scattered() const override { return true; }

  int units() const override { return problem_.tokens; }

  Unit unit(int index) const override {
    const core::Query query = problem_.query(index);
    return {.request = query.request, .first_token = query.token, .sequence = {{}, problem_.is_padding(query) ? 0 : 1}};
  }

  int tiles(const Block& block) const override {
    int entries = 0;
    for (const core::KeyList& list : problem_.lists)
      entries += list.count({block.unit.request, block.unit.first_token});
    return core::ceil_div(entries, tile_keys_);
  }

  // A tile is filled past skipped entries, so they cost no arithmetic. It ends where its list does.
  void take(const Block& block, core::Range& left, KeyTile& tile) const override {
    const core::Query query{block.unit.request, block.unit.first_token};
    int first = 0;  // the candidate that is the list's first entry
    for (const core::KeyList& list : problem_.lists) {
      const int entries = list.count(query);
      const int end = std::min(first + entries, left.end);
      if (left.begin < end) left.begin = first + fill(list, query, {left.begin - first, end - first}, tile);
      if (tile.count > 0) return;
      first += entries;
    }
  }

 private:
  // Returns the first entry that it did not read.
  int fill(const core::KeyList& list, core::Query query, core::Range entries, KeyTile& tile) const {
    const int owner = problem_.owner(query);
    int entry = entries.begin;
    int count = 0;
    for (; entry < entries.end && count < tile_keys_; ++entry) {
      const core::KeyPlace place = list.place(list.index(query, entry), owner);
      tile.places[count] = place;
      count += place.is_live() ? 1 : 0;
    }
    tile.pages = KeyPages::of(list.cache);
    tile.count = count;
    return entry;
  }

  const core::SparseMlaProblem& problem_;
  int tile_keys_;
};

}  // namespace

void run(const core::SparseMlaProblem& problem, const core::Launch& launch, const Routines& routines) {
  run(Attention(problem), SelectedKeys(problem, routines.blocking.tile_keys), launch, routines);
}

}  // namespace latentia::cpu
