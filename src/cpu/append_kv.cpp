// Writes new keys and values into a cache.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "cpu/backend.h"
#include "cpu/rotation.h"
#include "cpu/routines.h"
#include "cpu/threads.h"

namespace latentia::cpu {
namespace {

// Every head of one token's keys, or of its values. `floats` takes a row.
void write_rows(const core::KvAppend& append, const core::NewToken& token, const core::Rows& rows,
                const core::HeadPages& pages, const Rotation& rotation, float* floats) {
  const Routines& routines = widest_routines();
  const int width = pages.width;
  const int widened = append.cache.is_fp8 ? width : rotation.width();
  const std::int64_t element_bytes = size_of(append.dtype);
  for (int head = 0; head < append.cache.heads; ++head) {
    const std::byte* source = rows.at(token.source.request, token.source.token, head);
    std::byte* target = pages.at(token.place, head);
    routines.widen(source, append.dtype, widened, floats);
    rotation.apply(floats);
    if (append.cache.is_fp8) {
      routines.quantize(floats, width, pages.scale.at(token.request, head), target);
    } else {
      routines.narrow(floats, 1, widened, append.dtype, target);
      std::copy(source + widened * element_bytes, source + width * element_bytes, target + widened * element_bytes);
    }
  }
}

}  // namespace

void append_kv(const core::KvAppend& append) {
  constexpr std::int64_t kTokensPerTask = 32;
  constexpr int kFloatsPerLine = 16;  // keeps the threads' scratch on separate cache lines
  const core::KvCache& cache = append.cache;
  const Routines& routines = widest_routines();
  const std::int64_t token_values = std::int64_t{cache.heads} * (cache.keys.width + cache.values.width);
  const int threads = threads_to_move(append.tokens * token_values * size_of(append.dtype));
  const std::int64_t floats_per_thread =
      append.rope.width() + std::max(cache.keys.width, cache.values.width) + kFloatsPerLine;
  const auto scratch = std::make_unique_for_overwrite<float[]>(threads * floats_per_thread);

  parallel_for(core::ceil_div<std::int64_t>(append.tokens, kTokensPerTask), threads,
               [&](std::int64_t task, int thread) {
                 float* angles = scratch.get() + thread * floats_per_thread;
                 float* floats = angles + append.rope.width();
                 const std::int64_t end = std::min<std::int64_t>((task + 1) * kTokensPerTask, append.tokens);
                 for (int index = static_cast<int>(task * kTokensPerTask); index < end; ++index) {
                   const core::NewToken token = append.token(index);
                   append.write_new_length(index);
                   if (!append.is_written(token)) continue;
                   const Rotation rotation(routines, append.rope, append.rope_position(token), angles);
                   write_rows(append, token, append.keys, cache.keys, rotation, floats);
                   write_rows(append, token, append.values, cache.values, Rotation(routines, {}, 0, angles), floats);
                 }
               });
}

}  // namespace latentia::cpu
