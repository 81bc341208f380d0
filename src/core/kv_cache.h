// The keys and values of multi-head attention, as pages.
#pragma once

#include <cstdint>

#include "core/arrays.h"
#include "core/paging.h"
#include "core/portable.h"

namespace latentia::core {

// An fp32 value for each request and head. The strides are in entries, and may be 0. Without data, `value` serves all.
struct HeadValues {
  const float* data = nullptr;
  std::int64_t request_stride = 0;
  std::int64_t head_stride = 0;
  float value = 0;

  LATENTIA_HD float at(int request, int head) const {
    return data ? data[request * request_stride + head * head_stride] : value;
  }
};

// The keys, or the values.
struct HeadPages {
  Rows rows;  // by page, row of the page, and head
  int width = 0;
  HeadValues scale{.value = 1};  // what e4m3 codes are multiplied by; 1 in any other cache

  LATENTIA_HD std::byte* at(KeyPlace place, int head) const { return rows.at(place.page, place.row, head); }
};

// A contiguous batch has a page for each request, and packed keys are one page.
struct KvCache {
  HeadPages keys;
  HeadPages values;
  Dtype dtype = Dtype::kBfloat16;  // the queries' if is_fp8
  bool is_fp8 = false;             // one e4m3 code a value
  int heads = 0;
  int pages = 0;
  int page_size = 0;  // at most kMaxTokens; 0 only without a page table

  LATENTIA_HD bool has_page(int page) const { return static_cast<unsigned>(page) < static_cast<unsigned>(pages); }
};

}  // namespace latentia::core
