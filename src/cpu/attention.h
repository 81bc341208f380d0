// An attention call in the terms that dense and sparse calls share. They differ only in where the keys come from.
#pragma once

#include "core/arrays.h"
#include "core/paging.h"
#include "core/portable.h"
#include "core/problems.h"
#include "core/sparse.h"
#include "cpu/rows.h"
#include "cpu/tile.h"

namespace latentia::cpu {

struct Attention {
  explicit Attention(const core::MlaProblem& problem) : Attention(problem, problem.cache) {}
  explicit Attention(const core::SparseMlaProblem& problem) : Attention(problem, problem.cache()) {}

  const core::Rows& q_latent;
  const core::Rows& q_rope;
  const core::PagedCache& cache;  // for the format and widths, which all of a call's caches share
  const core::Results& results;
  core::Dtype q_dtype;
  float scale;
  int heads;
  bool batch_invariant;

 private:
  template <class Problem>
  Attention(const Problem& problem, const core::PagedCache& first_cache)
      : q_latent(problem.q_latent),
        q_rope(problem.q_rope),
        cache(first_cache),
        results(problem.results),
        q_dtype(problem.q_dtype),
        scale(problem.scale),
        heads(problem.heads),
        batch_invariant(problem.batch_invariant) {}
};

// Query tokens that draw on the same keys: a dense request, or one token of a sparse call.
struct Unit {
  int request = 0;
  int first_token = 0;  // in the query tensors
  int tokens = 0;
};

// Consecutive rows of one unit, which read each key once between them. Rows are numbered token * heads + head.
struct Block {
  Unit unit;
  core::Range rows;
  int tiles = 0;
  int splits = 1;

  RowIndex index_of(int row_in_block, int heads) const {
    const int row = rows.begin + row_in_block;
    return {unit.request, unit.first_token + row / heads, row % heads};
  }
};

// Offers each block a sequence of candidates, a tile's worth for each of its tiles. Some of them are its keys.
class KeySource {
 public:
  virtual ~KeySource() = default;

  // Whether neighbours in a tile usually lie far apart in memory.
  virtual bool is_scattered() const = 0;

  virtual int units() const = 0;
  virtual Unit unit(int index) const = 0;
  virtual int tiles(const Unit& unit, core::Range rows) const = 0;

  // Takes candidates from the front of `left`, and adds those that some row sees to an empty tile. Nothing is read of
  // the others. The tile stays empty only if no key is left.
  virtual void take(const Block& block, core::Range& left, KeyTile& tile) const = 0;

  // Gives a score of -inf to each of the tile's keys in the rows that do not see it.
  virtual void mask(const Block& block, const KeyTile& tile, float* scores) const = 0;
};

}  // namespace latentia::cpu
