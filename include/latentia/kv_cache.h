// The keys and values of multi-head attention.
#pragma once

#include <dlpack/dlpack.h>

#include <optional>

namespace latentia {

// What a cache's e4m3 codes are multiplied by: at most one of these, and 1 with neither.
struct KvScale {
  std::optional<double> value = {};
  const DLTensor* tensor = nullptr;  // fp32: one element, [kv_heads] or [batch, kv_heads]
};

// A view of the caller's memory: [batch, positions, kv_heads, width], [pages, page_size, kv_heads, width], or packed
// [positions, kv_heads, width]. The two share a dtype, and may differ in width. uint8 stands for float8_e4m3fn.
struct KvCache {
  const DLTensor* k = nullptr;
  const DLTensor* v = nullptr;
  KvScale k_scale = {};
  KvScale v_scale = {};
};

}  // namespace latentia
