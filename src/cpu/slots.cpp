// Copies between linear tensors and cache slots.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/formats.h"
#include "cpu/backend.h"
#include "cpu/rotation.h"
#include "cpu/routines.h"
#include "cpu/threads.h"

namespace latentia::cpu {
namespace {

// Of the part as gather gives it.
std::int64_t bytes_of(const core::PagedCache& cache, const core::PagedRows& part) {
  return std::int64_t{part.width} * size_of(cache.dtype);
}

int threads_of(const core::SlotCopy& copy) {
  const core::PagedCache& cache = copy.cache;
  return threads_to_move(copy.tokens * (bytes_of(cache, cache.latent) + bytes_of(cache, cache.rope)));
}

// One thread's appends.
class Appender {
 public:
  // `scratch` takes floats_for(copy).
  Appender(const core::SlotCopy& copy, float* scratch) : copy_(copy), cache_(copy.cache), scratch_(scratch) {}

  static std::size_t floats_for(const core::SlotCopy& copy) { return std::size_t{2} * copy.rotation.width(); }

  void append(int token, core::KeyPlace place) const {
    const std::byte* latent = copy_.latent.at(0, token, 0);
    if (cache_.format == core::Format::kPlain) {
      std::copy_n(latent, bytes_of(cache_, cache_.latent), cache_.latent.at(place.page, place.row));
      return copy_rope(token, cache_.rope.at(place.page, place.row));
    }

    std::array<float, core::kMostCodedLatent + core::kMostCodedRope> values;
    float* rope = values.data() + cache_.latent.width;
    routines_.widen(latent, copy_.dtype, cache_.latent.width, values.data());
    if (core::has_integer_codes(cache_.format)) {
      std::array<std::byte, std::size_t{2} * core::kMostCodedRope> rounded;
      copy_rope(token, rounded.data());
      routines_.widen(rounded.data(), cache_.dtype, cache_.rope.width, rope);
      return routines_.encode_integers(values.data(), cache_, place);
    }

    routines_.encode(values.data(), cache_, place);
    std::byte* cached_rope = cache_.rope.at(place.page, place.row);
    if (core::is_packed_fp8(cache_.format) && copy_.dtype == cache_.dtype) return copy_rope(token, cached_rope);
    routines_.widen(copy_.rope.at(0, token, 0), copy_.dtype, cache_.rope.width, rope);
    rotation_of(token).apply(rope);
    if (core::is_packed_fp8(cache_.format))
      return routines_.narrow(rope, 1, cache_.rope.width, cache_.dtype, cached_rope);
    routines_.quantize(rope, cache_.rope.width, core::read_scale(cache_, place, 0), cached_rope);
  }

 private:
  Rotation rotation_of(int token) const {
    return {routines_, copy_.rotation, copy_.positions ? copy_.positions.saturated(token) : 0, scratch_};
  }

  // In the dtype that it has. What is not turned keeps its bits.
  void copy_rope(int token, std::byte* target) const {
    const std::byte* source = copy_.rope.at(0, token, 0);
    std::copy_n(source, bytes_of(cache_, cache_.rope), target);
    const int width = copy_.rotation.width();
    if (width == 0) return;
    float* turned = scratch_ + width;
    routines_.widen(source, copy_.dtype, width, turned);
    rotation_of(token).apply(turned);
    routines_.narrow(turned, 1, width, copy_.dtype, target);
  }

  const core::SlotCopy& copy_;
  const core::PagedCache& cache_;
  const Routines& routines_ = widest_routines();
  float* scratch_;
};

void gather_token(const core::SlotCopy& copy, const Routines& routines, int token) {
  const core::PagedCache& cache = copy.cache;
  const core::KeyPlace place = copy.place(token);
  const auto gather_part = [&](const core::PagedRows& part, bool has_codes, std::byte* target) {
    if (!place.is_live()) {
      std::fill_n(target, bytes_of(cache, part), std::byte{0});
    } else if (core::is_uniform(cache.format)) {
      routines.decode_uniform(cache, part, place, cache.dtype, target);
    } else if (has_codes) {
      routines.decode(cache, place, cache.dtype, target);
    } else {
      std::copy_n(part.at(place.page, place.row), bytes_of(cache, part), target);
    }
  };
  gather_part(cache.latent, core::is_packed_fp8(cache.format), copy.latent.at(0, token, 0));
  gather_part(cache.rope, false, copy.rope.at(0, token, 0));
}

}  // namespace

void append(const core::SlotCopy& copy) {
  constexpr int kSlotsPerRun = 16;
  const int threads = threads_of(copy);
  const std::size_t floats = Appender::floats_for(copy) + kCacheLine / sizeof(float);
  std::vector<float> scratch(threads * floats);
  parallel_for(threads, threads, [&](std::int64_t share, int /*thread*/) {
    const Appender appender(copy, &scratch[share * floats]);
    for (int token = 0; token < copy.tokens; ++token) {
      // Threads share out slots, not tokens, so that a slot named twice always ends up with its last token.
      const std::int64_t slot = copy.slots[token];
      if (slot >= 0 && slot / kSlotsPerRun % threads == share) appender.append(token, copy.place(token));
    }
  });
}

void gather(const core::SlotCopy& copy) {
  const int threads = threads_of(copy);
  const Routines& routines = widest_routines();
  parallel_for(threads, threads, [&](std::int64_t share, int /*thread*/) {
    const core::Range tokens = even_share(copy.tokens, static_cast<int>(share), threads);
    for (int token = tokens.begin; token < tokens.end; ++token) gather_token(copy, routines, token);
  });
}

}  // namespace latentia::cpu
