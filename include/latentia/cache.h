// The paged cache of latent attention.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>

#include "latentia/export.h"

namespace latentia {

// A view of the caller's memory. Slot s is row s % page_size of page s / page_size.
struct LATENTIA_API LatentCache {
  const DLTensor* data = nullptr;             // [pages, page_size, row]: latent values, then rotary ones
  const DLTensor* rope = nullptr;             // [pages, page_size, rope_dim], when the rotary values are kept apart
  std::optional<std::int64_t> rope_dim = {};  // may be left out with `rope`, and for rows of 576, 512, 320 and 288

  // Both take latent [tokens, latent_dim], rotary [tokens, rope_dim] (null when that is 0) and slots [tokens].
  // A negative slot is padding: append skips it and gather gives zeros.
  void append(const DLTensor* latent, const DLTensor* rotary, const DLTensor* slots, void* stream = nullptr) const;
  void gather(const DLTensor* slots, const DLTensor* latent, const DLTensor* rotary, void* stream = nullptr) const;
};

}  // namespace latentia
