// An attention call in the terms that all operators share. Beyond these, they differ in where the keys come from.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arrays.h"
#include "core/attention.h"
#include "core/mask.h"
#include "core/paging.h"
#include "core/portable.h"
#include "core/problems.h"
#include "core/sparse.h"
#include "cpu/rows.h"
#include "cpu/tile.h"

namespace latentia::cpu {

struct Attention {
  explicit Attention(const core::MlaProblem& problem) : Attention(problem, problem.cache) {
    mask = &problem.mask;
    q_is_e4m3 = problem.q_is_e4m3;
    key_scale = {.data = problem.q_scale.data, .value = problem.q_scale.value};  // either one scales the logits
  }
  explicit Attention(const core::SparseMlaProblem& problem) : Attention(problem, problem.cache()) {}

  explicit Attention(const core::AttentionProblem& problem)
      : q(problem.q),
        storage{.widths = {.key = problem.cache.keys.width, .value = problem.cache.values.width},
                .dtype = problem.cache.dtype,
                .encoding = problem.cache.is_fp8 ? Encoding::kE4m3 : Encoding::kPlain,
                .values_apart = true},
        results(problem.results),
        q_dtype(problem.q_dtype),
        scale(problem.scale),
        group(problem.group()),
        kv_heads(problem.cache.heads),
        batch_invariant(problem.batch_invariant),
        mask(&problem.mask),
        key_scale(problem.cache.keys.scale),
        value_scale(problem.cache.values.scale),
        changes(problem.changes),
        dropout(problem.dropout) {
    const auto adjoin = [&](const core::HeadPages& part) {
      return part.rows.head_stride == std::int64_t{part.width} * storage.channel_bytes();
    };
    storage.heads_adjoin = adjoin(problem.cache.keys) && adjoin(problem.cache.values);
  }

  core::Rows q;
  core::Rows q_rope;
  Storage storage;
  const core::Results& results;
  core::Dtype q_dtype;
  bool q_is_e4m3 = false;  // the queries are codes, whatever q_dtype says
  float scale;
  int group;  // query heads that read one KV head
  int kv_heads = 1;
  bool batch_invariant;
  const core::Mask* mask = nullptr;  // without one, a row sees every key of its unit
  core::HeadValues key_scale{.value = 1};
  core::HeadValues value_scale{.value = 1};
  core::LogitChanges changes;
  core::Dropout dropout;

 private:
  // All of a call's latent caches have the same format and widths.
  template <class Problem>
  Attention(const Problem& problem, const core::PagedCache& cache)
      : q(problem.q_latent),
        q_rope(problem.q_rope),
        storage{.widths = {cache.latent.width, cache.rope.width, cache.value_width()},
                .dtype = cache.dtype,
                .encoding = cache.format == core::Format::kPlain ? Encoding::kPlain : Encoding::kLatentCodes,
                .values_apart = false},
        results(problem.results),
        q_dtype(problem.q_dtype),
        scale(problem.scale),
        group(problem.heads),
        batch_invariant(problem.batch_invariant) {}
};

// Query rows that draw on the same keys: those of one KV head in a dense request, or one token of a sparse call.
struct Unit {
  int request = 0;
  int kv_head = 0;
  int first_token = 0;      // in the query tensors
  core::Sequence sequence;  // a sparse call gives only the number of queries
};

// Consecutive rows of one unit, which read each key once between them. Rows are numbered query * group + head.
// A block may also have the same rows of the next few KV heads, so that whole tokens are read from memory together.
struct Block {
  Unit unit;
  core::Range rows;
  int tiles = 0;
  int splits = 1;
  int kv_heads = 1;
  std::int64_t cost = 0;  // a rough time in nanoseconds

  int all_rows() const { return rows.size() * kv_heads; }

  Block of_head(int head) const {
    Block block = *this;
    block.unit.kv_head += head;
    block.kv_heads = 1;
    return block;
  }

  core::Range queries(int group) const { return {rows.begin / group, (rows.end - 1) / group + 1}; }

  // Calls visit(row, index) for some rows, which are counted from the block's first, one KV head after another.
  template <class Visitor>
  void for_rows(core::Range some, int group, Visitor visit) const {
    for (int row = some.begin; row < some.end;) {
      const int head = row / rows.size();
      const int first = rows.begin + row % rows.size();
      const int first_head = (unit.kv_head + head) * group;
      int token = unit.first_token + first / group;
      int member = first % group;
      for (const int end = std::min(some.end, (head + 1) * rows.size()); row < end; ++row) {
        visit(row, RowIndex{unit.request, token, first_head + member});
        if (++member < group) continue;
        member = 0;
        ++token;
      }
    }
  }

  template <class Visitor>
  void for_each_row(int group, Visitor visit) const {
    for_rows({0, all_rows()}, group, visit);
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
  virtual int tiles(const Block& block) const = 0;

  // Takes candidates from the front of `left`, and adds those that some row sees to an empty tile. Nothing is read of
  // the others. The tile stays empty only if no key is left.
  virtual void take(const Block& block, core::Range& left, KeyTile& tile) const = 0;
};

}  // namespace latentia::cpu
