// A paged cache, and the table that maps a request's positions to its pages.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arrays.h"
#include "core/portable.h"

namespace latentia::core {

// One part of every cached token: its latent values or its rotary ones.
struct PagedRows {
  std::byte* data = nullptr;
  std::int64_t page_stride = 0;
  std::int64_t row_stride = 0;
  int width = 0;  // in elements; 0 for a cache without rotary values

  LATENTIA_HD std::byte* at(std::int64_t page, std::int64_t row) const {
    return data + page * page_stride + row * row_stride;
  }

  bool is_aligned(int bytes) const { return (address_of(data) | page_stride | row_stride) % bytes == 0; }
};

struct PagedCache {
  PagedRows latent;
  PagedRows rope;
  Dtype dtype = Dtype::kBfloat16;
  int pages = 0;
  int page_size = 1;

  LATENTIA_HD bool has_page(int page) const { return static_cast<unsigned>(page) < static_cast<unsigned>(pages); }
  LATENTIA_HD std::int64_t slots() const { return std::int64_t{pages} * page_size; }
};

struct PageTable {
  Indices pages;
  std::int64_t entries_per_request = 0;  // the distance between two requests' rows, in entries
  int capacity = 0;                      // the longest context that a row describes, at most kMaxTokens

  // Nothing is done to a 32-bit entry, so a GPU need not wait for it until it is used.
  LATENTIA_HD int page(int request, int entry) const {
    const std::int64_t index = request * entries_per_request + entry;
    return pages.is_64_bit ? pages.saturated(index) : static_cast<const std::int32_t*>(pages.data)[index];
  }
};

}  // namespace latentia::core
