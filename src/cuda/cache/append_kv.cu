// Writes new keys and values into a cache. There are no barriers.
//
// A thread takes one run of channels of a token's keys and values. In a large call it does so for several heads, which
// keeps more loads in flight, and finds the token's place and angles once for all of them.
#include <cstdint>

#include "cuda/backend.h"
#include "cuda/cache/rope.cuh"
#include "cuda/cache/runs.cuh"
#include "cuda/launch.cuh"

namespace latentia::gpu {
namespace {

constexpr int kThreads = 128;
constexpr std::int64_t kRunsForSeveralHeads = 1 << 17;  // about a thread for each that a GPU holds

struct AppendParams {
  core::KvAppend append;
  core::Divisor runs;   // of a head
  core::Divisor tasks;  // of a token: a run of a group of heads
  int first_token;      // of this launch
  int all_tasks;
};

template <class Element, int kRun, int kHeads>
class Task {
  using Elements = Loaded<Element, kRun>;
  using Floats = Packet<float, kRun>;

 public:
  __device__ __forceinline__ Task(const AppendParams& params, int task)
      : append_(params.append),
        cache_(params.append.cache),
        first_head_(params.runs.quotient(task) * kHeads),
        column_(params.runs.remainder(task) * kRun) {}

  __device__ __forceinline__ void run(int index) const {
    const core::Rope& rope = append_.rope;
    const bool is_turned = column_ < rope.width();
    // These do not depend on the token's place, so they fly while it is found.
    const core::Query source = append_.source(index);
    Elements keys[kHeads], partners[kHeads], values[kHeads];
    load(keys, append_.keys, source, column_, column_ < cache_.keys.width);
    load(values, append_.values, source, column_, column_ < cache_.values.width);
    load(partners, append_.keys, source, Turn<kRun>::partner_column(rope, column_),
         is_turned && Turn<kRun>::has_partners(rope));

    const core::NewToken token = append_.token(index);
    if (!append_.is_written(token)) return;
    if (column_ < cache_.values.width) store(cache_.values, token, [&](int head) { return values[head]; });
    if (is_turned) {
      const Turn<kRun> turn(rope, append_.rope_position(token), column_);
      store(cache_.keys, token, [&](int head) { return turn(keys[head], partners[head]); });
    } else if (column_ < cache_.keys.width) {
      store(cache_.keys, token, [&](int head) { return keys[head]; });
    }
  }

 private:
  __device__ __forceinline__ void load(Elements (&runs)[kHeads], const core::Rows& rows, core::Query source, int column,
                                       bool exists) const {
    const std::byte* first = rows.at(source.request, source.token, first_head_);
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      runs[head] = {};
      if (exists) runs[head] = Elements::at(first + head * rows.head_stride, column);
    }
  }

  // `run_of` gives a head's Elements, or its Floats if they are turned.
  __device__ __forceinline__ void store(const core::HeadPages& pages, const core::NewToken& token, auto run_of) const {
    std::byte* const first = pages.at(token.place, first_head_);
    const auto row = [&](int head) { return first + head * pages.rows.head_stride; };
    if (cache_.is_fp8) {
      float scales[kHeads];
#pragma unroll
      for (int head = 0; head < kHeads; ++head) scales[head] = pages.scale.at(token.request, first_head_ + head);
#pragma unroll
      for (int head = 0; head < kHeads; ++head) store_codes(row(head) + column_, floats_of(run_of(head)), scales[head]);
      return;
    }
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      reinterpret_cast<Elements*>(row(head))[column_ / kRun] = elements_of(run_of(head));
    }
  }

  __device__ __forceinline__ static Elements elements_of(const Elements& run) { return run; }
  __device__ __forceinline__ static Elements elements_of(const Floats& run) { return Elements::rounded(run); }
  __device__ __forceinline__ static Floats floats_of(const Elements& run) { return run.floats(); }
  __device__ __forceinline__ static Floats floats_of(const Floats& run) { return run; }

  __device__ __forceinline__ static void store_codes(std::byte* to, const Floats& run, float scale) {
    if constexpr (kRun == 1) {
      *to = std::byte{core::quantize(run.values[0], scale)};
    } else {
      const float inverse = __frcp_rn(scale);
      *reinterpret_cast<uint2*>(to) = to_e4m3(run, [&](float value) { return quotient_of(value, scale, inverse); });
    }
  }

  const core::KvAppend& append_;
  const core::KvCache& cache_;
  const int first_head_;
  const int column_;
};

template <class Element, int kRun, int kHeads>
__global__ void __launch_bounds__(kThreads) append_kv_kernel(const __grid_constant__ AppendParams params) {
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= params.all_tasks) return;
  const int index = params.first_token + params.tasks.quotient(thread);
  const int task = params.tasks.remainder(thread);
  Task<Element, kRun, kHeads>(params, task).run(index);
  if (task == 0) params.append.write_new_length(index);
}

int runs_of(const core::KvCache& cache, int run) { return core::larger(cache.keys.width, cache.values.width) / run; }

template <class Element, int kRun, int kHeads>
void launch_instance(const core::KvAppend& append, void* stream) {
  const int runs = runs_of(append.cache, kRun);
  const int tasks = append.cache.heads / kHeads * runs;
  // A launch numbers its tasks in an int.
  for (int first = 0, tokens = 0; first < append.tokens; first += tokens) {
    tokens = core::smaller(append.tokens - first, (INT32_MAX - kThreads) / tasks);
    const AppendParams params{append, core::Divisor(runs), core::Divisor(tasks), first, tokens * tasks};
    const Grid grid{.blocks = dim3(core::ceil_div(params.all_tasks, kThreads)), .threads = kThreads};
    launch(append_kv_kernel<Element, kRun, kHeads>, grid, stream, params);
  }
}

bool suits_wide_runs(const core::KvAppend& append) {
  const int cache_alignment = append.cache.is_fp8 ? core::kCodeRun : sizeof(uint4);
  const auto suits = [&](const core::Rows& rows, const core::HeadPages& pages) {
    return pages.width % core::kCodeRun == 0 && rows.is_aligned(sizeof(uint4)) &&
           pages.rows.is_aligned(cache_alignment);
  };
  return suits(append.keys, append.cache.keys) && suits(append.values, append.cache.values) &&
         rope_suits_runs(append.rope, core::kCodeRun);
}

template <class Element>
void launch_append(const core::KvAppend& append, void* stream) {
  if (!suits_wide_runs(append)) return launch_instance<Element, 1, 1>(append, stream);
  const int heads = append.cache.heads;
  const bool is_large =
      std::int64_t{append.tokens} * heads * runs_of(append.cache, core::kCodeRun) >= kRunsForSeveralHeads;
  if constexpr (sizeof(Element) == 2) {
    if (is_large && heads % 4 == 0) return launch_instance<Element, core::kCodeRun, 4>(append, stream);
    if (is_large && heads % 2 == 0) return launch_instance<Element, core::kCodeRun, 2>(append, stream);
  }
  launch_instance<Element, core::kCodeRun, 1>(append, stream);
}

}  // namespace

void append_kv(const core::KvAppend& append, void* stream) {
  if (append.dtype == core::Dtype::kBfloat16) return launch_append<__nv_bfloat16>(append, stream);
  if (append.dtype == core::Dtype::kFloat16) return launch_append<__half>(append, stream);
  launch_append<float>(append, stream);
}

}  // namespace latentia::gpu
