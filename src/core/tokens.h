// For operations that take a call's tokens one by one: where a token lies, and which request it belongs to.
#pragma once

#include <cstdint>

#include "core/arrays.h"
#include "core/portable.h"

namespace latentia::core {

// Where a query token lies in the caller's tensors. Packed tokens are all in request 0.
struct Query {
  int request = 0;
  int token = 0;
};

// Index values for each query token. The strides are in entries, and may be 0.
struct QueryIndices {
  Indices values;
  std::int64_t request_stride = 0;
  std::int64_t token_stride = 0;

  LATENTIA_HD std::int64_t first(Query query) const {
    return query.request * request_stride + query.token * token_stride;
  }
};

// The request whose offsets enclose a packed token, if any do. It is below a positive `batch` whatever they hold.
LATENTIA_HD int request_with(int token, const Indices& q_offsets, int batch) {
  Range candidates{0, batch};
  while (candidates.size() > 1) {
    const int middle = candidates.begin + candidates.size() / 2;
    const bool is_before = token < q_offsets.saturated(middle);
    candidates = is_before ? Range{candidates.begin, middle} : Range{middle, candidates.end};
  }
  return candidates.begin;
}

}  // namespace latentia::core
