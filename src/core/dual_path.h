// The steps that a back end adds to its attention kernels for a call that takes several paths.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "core/arrays.h"
#include "core/divisor.h"
#include "core/expanded_jobs.h"
#include "core/kernel.h"
#include "core/key_division.h"
#include "core/paging.h"
#include "core/portable.h"
#include "core/softmax.h"
#include "core/tokens.h"

namespace latentia::core {

// A matrix for each head. One of its last two strides is the size of a value.
struct HeadWeights {
  const std::byte* data = nullptr;
  std::int64_t head_stride = 0;
  std::int64_t input_stride = 0;
  std::int64_t output_stride = 0;
  int inputs = 0;
  int outputs = 0;

  HeadWeights transposed() const { return {data, head_stride, output_stride, input_stride, outputs, inputs}; }

  LATENTIA_HD const std::byte* at(int head, int input, int output) const {
    return data + head * head_stride + input * input_stride + output * output_stride;
  }
};

// Which positions of a latent cache are expanded, and into which rows.
struct Expansion {
  PageTable page_table;  // for each group
  Divisor page_size{1};
  int pages = 0;
  Indices lengths;  // without it, every group has `length` positions
  int length = 0;
  Range* held = nullptr;  // null where a Route is not an expansion's
  int capacity = 0;
  bool is_ring = false;
  bool restarts = false;
  bool is_gathered = false;  // the rows are read from a copy, which has them in the order of the tokens

  // Negative if the length is out of range.
  LATENTIA_HD int end(int group) const {
    const int given = lengths ? lengths.saturated(group) : length;
    if (given < 0 || given > page_table.capacity) return -1;
    return is_ring ? given : smaller(given, capacity);
  }

  // Records that a group's last `tokens` positions were written. Older ones stay if they adjoin these.
  LATENTIA_HD void note(int group, int tokens) const {
    const int last = end(group);
    const int first = larger(last - tokens, 0);
    const bool adjoins = !restarts && held[group].begin >= 0 && held[group].covers({first, first});
    held[group] = last < 0 ? Range{-1, -1} : Range{larger(adjoins ? held[group].begin : first, last - capacity), last};
  }
};

struct Passage {
  enum class Kind : std::uint8_t {
    kSkipped,
    kLive,
    kPadding,  // a query token of a request without keys
    kLost,     // its page is outside the cache, so it becomes NaN
  };

  Kind kind = Kind::kSkipped;
  Query from;  // for a cache, a page and its row
  Query to;

  LATENTIA_HD bool reads() const { return kind == Kind::kLive || kind == Kind::kPadding; }
};

// Where each of a step's tokens is read and written.
struct Route {
  int tokens = 0;
  Divisor q_len{1};  // tokens of a request or a group; all of them when they are packed
  Expansion expansion;
  // With these, padding is told apart, and packed tokens that belong to no request are skipped.
  Indices kv_lengths;
  Indices q_offsets;
  int batch = 0;

  LATENTIA_HD Passage passage(int token) const {
    if (!expansion.held) return passage_of_query(token);
    Passage found = token < tokens ? expanded({q_len.quotient(token), q_len.remainder(token)}) : Passage{};
    if (expansion.is_gathered) found.from = {0, token};
    return found;
  }

  // Of an expansion's token, for a gather. It is negative if there is nothing to read.
  LATENTIA_HD std::int64_t slot(int token) const {
    const Passage found = expanded({q_len.quotient(token), q_len.remainder(token)});
    return found.reads() ? std::int64_t{found.from.request} * expansion.page_size.value() + found.from.token : -1;
  }

  // The same, where the route is known not to be an expansion's.
  LATENTIA_HD Passage passage_of_query(int token) const {
    if (token >= tokens) return {};
    const Query query{q_len.quotient(token), q_len.remainder(token)};
    if (!kv_lengths) return {Passage::Kind::kLive, query, query};
    if (q_offsets && !Range{q_offsets.saturated(0), q_offsets.saturated(batch)}.contains(token)) return {};
    const int request = q_offsets ? request_with(token, q_offsets, batch) : query.request;
    return {kv_lengths.saturated(request) == 0 ? Passage::Kind::kPadding : Passage::Kind::kLive, query, query};
  }

 private:
  LATENTIA_HD Passage expanded(Query query) const {
    const int position = expansion.end(query.request) - q_len.value() + query.token;
    if (position < 0) return {};
    const KeyPlace place = expansion.page_table.place(query.request, position, expansion.page_size);
    return {Range{0, expansion.pages}.contains(place.page) ? Passage::Kind::kLive : Passage::Kind::kLost,
            {place.page, place.row},
            {query.request, position % expansion.capacity}};
  }
};

LATENTIA_HD std::byte* row_at(const Rows& rows, Query query, int head) {
  return rows.at(query.request, query.token, head);
}

// The rows of a batch as those of one request, if its tokens are evenly spaced.
inline std::optional<Rows> as_one_request(Rows rows, int requests, int q_len) {
  if (requests > 1) {
    if (q_len == 1) rows.token_stride = rows.request_stride;
    if (rows.request_stride != rows.token_stride * q_len) return std::nullopt;
  }
  rows.request_stride = 0;
  return rows;
}

// Normalised results over other keys, which are merged with a step's own. They have the results' dtype.
struct OtherParts {
  Rows own_lse;  // no data if the step merges nothing
  Rows out;
  Rows lse;
  std::int64_t out_stride = 0;  // from one part to the next
  std::int64_t lse_stride = 0;
  int count = 0;  // at most kMaxChunks

  LATENTIA_HD Softmax own_state(const Passage& passage, int head) const {
    return Softmax::from_lse(*reinterpret_cast<const float*>(row_at(own_lse, passage.to, head)));
  }

  // The paths over a prefix also attend for padding, which must not see it.
  LATENTIA_HD Softmax state(const Passage& passage, int head, int part) const {
    if (passage.kind == Passage::Kind::kPadding) return {};
    return Softmax::from_lse(*reinterpret_cast<const float*>(row_at(lse, passage.to, head) + part * lse_stride));
  }

  LATENTIA_HD const std::byte* values(Query query, int head, int part) const {
    return row_at(out, query, head) + part * out_stride;
  }
};

// results = from * weights for each head, merged with any other parts. Only a merge writes an LSE.
struct Projection {
  Route route;
  Rows from;
  HeadWeights weights;
  Dtype dtype = Dtype::kBfloat16;  // of those two
  OtherParts others;
  Results results;
  int heads = 0;
};

// Merges one other part into results that hold their own, and whose LSE is others.own_lse.
struct PartMerge {
  Route route;
  OtherParts others;
  Results results;
  int heads = 0;
  int width = 0;
};

// Writes two rows end to end, in `copies` places. In an expansion it also notes what the cache now holds.
struct RowJoin {
  Route route;
  Rows left;
  Rows right;
  int left_bytes = 0;
  int right_bytes = 0;
  Rows to;
  std::int64_t copy_stride = 0;
  int copies = 1;
  int heads = 0;
};

// A back end's steps. On a GPU, rows and weights are aligned to 16 bytes, and every width is a multiple of 8.
class DualPathSteps {
 public:
  virtual ~DualPathSteps() = default;

  virtual void divide(const KeyDivision& division, const Launch& launch) const = 0;
  virtual void join(const RowJoin& join, const Launch& launch) const = 0;
  virtual void list_slots(const Route& route, std::int64_t* slots, const Launch& launch) const = 0;
  // `follows_wait` says that the stream has just been made to wait for another.
  virtual void project(const Projection& projection, const Launch& launch, bool follows_wait) const = 0;
  virtual void merge(const PartMerge& merge, const Launch& launch, bool follows_wait) const = 0;

  // Each group's, or none if the back end does not check values.
  virtual std::vector<DivisionFault> read_faults(const KeyDivision& division, const Launch& launch) const = 0;

  // Whether the device has a kernel for expanded keys, and that can read such rows.
  virtual bool can_stream(const Rows& /*rows*/, const Device& /*device*/) const { return false; }
  // Runs that kernel beside the MLA kernel that `launch_latent` puts on the same stream. It must follow `divide`.
  virtual void stream(const ExpandedAttention& /*attention*/, const Launch& /*launch*/,
                      const std::function<void()>& /*launch_latent*/) const {}

  // A second stream, which waits for the work that `launch` has so far; and the reverse. Only a GPU has one.
  virtual void* fork(const Launch& launch) const = 0;
  virtual void rejoin(const Launch& launch) const = 0;

  // The device's roofline, as these steps reach it.
  virtual float bytes_per_us(const Device& device) const = 0;
  virtual float multiply_adds_per_us(const Device& device) const = 0;
};

}  // namespace latentia::core
