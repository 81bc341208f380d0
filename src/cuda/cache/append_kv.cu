// Writes new keys and values into a cache. A block takes a token, and a thread a run of channels at a time. There are
// no barriers.
#include <cstdint>

#include "core/fp8.h"
#include "cuda/backend.h"
#include "cuda/cache/rope.cuh"
#include "cuda/launch.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {
namespace {

constexpr int kWideRun = 8;
constexpr int kMostThreads = 256;

struct AppendParams {
  core::KvAppend append;
  core::Divisor key_runs;  // in one head
  core::Divisor value_runs;
};

// `run` counts through every head of the token's keys, or of its values.
template <int kRun, bool kIsKey>
__device__ __forceinline__ void write_run(const AppendParams& params, const core::NewToken& token, int run) {
  const core::KvAppend& append = params.append;
  const core::HeadPages& pages = kIsKey ? append.cache.keys : append.cache.values;
  const core::Divisor& runs = kIsKey ? params.key_runs : params.value_runs;
  const int head = runs.quotient(run);
  const int column = runs.remainder(run) * kRun;
  const std::byte* source = (kIsKey ? append.keys : append.values).at(token.source.request, token.source.token, head);
  std::byte* target = pages.at(token.place, head);

  const bool is_turned = kIsKey && column < append.rope.width();
  if (!is_turned && !append.cache.is_fp8) {
    using Bits = Packet<std::uint16_t, kRun>;
    reinterpret_cast<Bits*>(target)[column / kRun] = reinterpret_cast<const Bits*>(source)[column / kRun];
    return;
  }

  const auto floats = is_turned
                          ? load_turned<kRun>(append.rope, append.rope_position(token), source, append.dtype, column)
                          : load_floats<kRun>(source, column, append.dtype);
  if (!append.cache.is_fp8) return store_floats(target, column, append.dtype, floats, 1);
  const float scale = pages.scale.at(token.request, head);
  Packet<std::uint8_t, kRun> codes;
#pragma unroll
  for (int i = 0; i < kRun; ++i) codes.values[i] = core::quantize(floats.values[i], scale);
  *reinterpret_cast<Packet<std::uint8_t, kRun>*>(target + column) = codes;
}

template <int kRun>
__global__ void __launch_bounds__(kMostThreads) append_kv_kernel(const __grid_constant__ AppendParams params) {
  const core::KvAppend& append = params.append;
  const core::NewToken token = append.token(static_cast<int>(blockIdx.x));
  if (threadIdx.x == 0) append.write_new_length(static_cast<int>(blockIdx.x));
  if (!append.is_written(token)) return;
  const int key_runs = append.cache.heads * params.key_runs.value();
  const int runs = key_runs + append.cache.heads * params.value_runs.value();
  for (int run = static_cast<int>(threadIdx.x); run < runs; run += static_cast<int>(blockDim.x)) {
    if (run < key_runs) {
      write_run<kRun, true>(params, token, run);
    } else {
      write_run<kRun, false>(params, token, run - key_runs);
    }
  }
}

template <int kRun>
void launch_append(const core::KvAppend& append, void* stream) {
  const AppendParams params{.append = append,
                            .key_runs = core::Divisor(append.cache.keys.width / kRun),
                            .value_runs = core::Divisor(append.cache.values.width / kRun)};
  const int runs = append.cache.heads * (params.key_runs.value() + params.value_runs.value());
  const int threads = core::smaller(core::ceil_div(runs, kWarpSize) * kWarpSize, kMostThreads);
  launch(append_kv_kernel<kRun>, {.blocks = dim3(append.tokens), .threads = threads}, stream, params);
}

bool suits_wide_runs(const core::KvAppend& append) {
  const int cache_alignment = append.cache.is_fp8 ? kWideRun : sizeof(uint4);
  const auto suits = [&](const core::Rows& rows, const core::HeadPages& pages) {
    return pages.width % kWideRun == 0 && rows.is_aligned(sizeof(uint4)) && pages.rows.is_aligned(cache_alignment);
  };
  return suits(append.keys, append.cache.keys) && suits(append.values, append.cache.values) &&
         rope_suits_runs(append.rope, kWideRun);
}

}  // namespace

void append_kv(const core::KvAppend& append, void* stream) {
  if (suits_wide_runs(append)) return launch_append<kWideRun>(append, stream);
  launch_append<1>(append, stream);
}

}  // namespace latentia::gpu
