// The paged cache of latent attention.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>

#include "latentia/export.h"

namespace latentia {

// An FP8 format is named for the bytes that a token takes. Its data is uint8, int8 or float8_e4m3fn.
enum class CacheFormat : std::uint8_t {
  kPlain,    // values of the data's dtype
  kFp8x656,  // 512 e4m3 codes, 4 fp32 scales and 64 bf16 rotary values
  kFp8x584,  // 448 e4m3 codes and 64 bf16 rotary values, with 7 e8m0 scales at the end of the page
  kFp8x640,  // 512 e4m3 codes and 64 bf16 rotary values, with the scales apart
};

// A view of the caller's memory. Slot s is row s % page_size of page s / page_size.
struct LATENTIA_API LatentCache {
  const DLTensor* data = nullptr;             // [pages, page_size, row] or [pages, page_size, 1, row]
  const DLTensor* rope = nullptr;             // [pages, page_size, rope_dim], when the rotary values are kept apart
  std::optional<std::int64_t> rope_dim = {};  // may be left out with `rope`, and for rows of 576, 512, 320 and 288
  CacheFormat format = CacheFormat::kPlain;
  // For kFp8x640, at most one of these; with neither, the scale is 1. The tensor is fp32. It has one element, or the
  // block scales that append writes: [pages, page_size, n] or [slots, n], where n is 1, 2, 4, 8 or 16.
  std::optional<double> scale = {};
  const DLTensor* scale_tensor = nullptr;

  // Both take latent [tokens, latent_dim], rotary [tokens, rope_dim] (null when that is 0) and slots [tokens].
  // A negative slot is padding: append skips it and gather gives zeros.
  // The rows have the cache's dtype. An FP8 format encodes bf16, fp16 or fp32 ones, and decodes to bf16.
  void append(const DLTensor* latent, const DLTensor* rotary, const DLTensor* slots, void* stream = nullptr) const;
  void gather(const DLTensor* slots, const DLTensor* latent, const DLTensor* rotary, void* stream = nullptr) const;
};

}  // namespace latentia
