// Calls of every size up to the stated limits are launched within CUDA's own, or are refused before any launch.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "draws.h"
#include "latentia/latentia.h"
#include "simulated/gpus.h"

namespace latentia::tests {
namespace {

using Size = std::int64_t;

constexpr DLDataType kHalf{kDLFloat, 16, 1};
constexpr DLDataType kFloat{kDLFloat, 32, 1};
constexpr DLDataType kInt{kDLInt, 32, 1};
constexpr DLDataType kByte{kDLUInt, 8, 1};

// One call's random choices, and its tensors, which have addresses but no memory.
class Draw : public core::Draws {
 public:
  Draw(int device, int seed) : Draws(seed), device_(device) { notes_ << kGpus[device].name << ' ' << seed; }

  // As often tiny as huge, and often a power of two or just below.
  Size size(int most_log2) {
    const int round = static_cast<int>(std::min<Size>(Size{1} << between(0, most_log2), INT32_MAX));
    return std::max(one_of({between(round / 2, round), between(round / 2, round), round, round - 1}), 1);
  }

  // Mostly what a model has.
  Size usual_size(int usual_log2, int most_log2) { return size(one_in(4) ? most_log2 : usual_log2); }
  std::optional<Size> splits() { return one_in(5) ? std::optional(size(31)) : std::nullopt; }

  template <class T>
  T among(const std::vector<T>& values) {
    return values[between(1, static_cast<int>(values.size())) - 1];
  }

  std::optional<std::string_view> kernel(std::string_view operation) {
    static const std::vector<KernelInfo> listed = kernels();
    if (one_in(2)) return std::nullopt;
    KernelInfo kernel = among(listed);
    while (kernel.operation != operation || kernel.backend != "cuda") kernel = among(listed);
    notes_ << ' ' << kernel.name;
    return kernel.name;
  }

  const DLTensor* tensor(std::vector<Size> extents, DLDataType dtype = kHalf) {
    constexpr double kMostBytes = 0x1p40;
    double bytes = dtype.bits / 8.0;
    notes_ << " [";
    for (const Size extent : extents) {
      bytes *= static_cast<double>(extent);
      notes_ << ' ' << extent;
    }
    notes_ << " ]";
    could_exist_ &= bytes <= kMostBytes;
    std::vector<Size>& shape = shapes_.emplace_back(std::move(extents));
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    auto* data = reinterpret_cast<void*>(shapes_.size() << 41);
    return &tensors_.emplace_back(
        DLTensor{data, {kDLCUDA, device_}, static_cast<int>(shape.size()), dtype, shape.data(), nullptr, 0});
  }

  bool could_exist() const { return could_exist_; }
  std::string notes() const { return notes_.str(); }

 private:
  int device_;
  std::deque<std::vector<Size>> shapes_;
  std::deque<DLTensor> tensors_;
  std::ostringstream notes_;
  bool could_exist_ = true;
};

// The queries of a call, batched or packed.
struct Queries {
  Draw& draw;
  Size heads = draw.usual_size(7, 18);
  Size batch = draw.usual_size(12, 28);
  Size longest = draw.one_in(2) ? 1 : draw.usual_size(17, 29);
  bool is_packed = draw.one_in(3);
  Size tokens = draw.one_in(2) ? batch - 1 + longest : batch * longest;
  const DLTensor* offsets = is_packed ? draw.tensor({batch + 1}, kInt) : nullptr;
  std::optional<Size> max_q_len = is_packed ? std::optional(longest) : std::nullopt;

  const DLTensor* with_axes(std::vector<Size> last, DLDataType dtype) const {
    const std::vector<Size> first = is_packed ? std::vector{tokens} : std::vector{batch, longest};
    last.insert(last.begin(), first.begin(), first.end());
    return draw.tensor(last, dtype);
  }
  const DLTensor* rows(Size width) const { return with_axes({heads, width}, kHalf); }
  Results results(Size width) const { return {rows(width), with_axes({heads}, kFloat)}; }
  const DLTensor* table() const { return draw.tensor({batch, draw.usual_size(14, 30)}, kInt); }
  const DLTensor* lengths() const { return draw.tensor({batch}, kInt); }
};

Size page_size(Draw& draw) { return draw.among<Size>({1, 16, 64, 256, draw.size(29)}); }
Window window(Draw& draw) { return {.left = draw.one_in(3) ? draw.usual_size(10, 31) : -1}; }

LatentCache latent_cache(Draw& draw, bool may_have_codes = true) {
  const std::vector<std::pair<CacheFormat, Size>> coded{
      {CacheFormat::kFp8, 576}, {CacheFormat::kInt8, 580}, {CacheFormat::kInt4, 292}};
  if (!may_have_codes || draw.one_in(2)) return {.data = draw.tensor({draw.size(24), page_size(draw), 576})};
  const auto [format, row] = draw.among(coded);
  return {.data = draw.tensor({draw.size(24), page_size(draw), row}, kByte), .format = format, .is_fp16 = true};
}

using Call = std::function<void()>;

Call draw_mla(Draw& draw) {
  const Queries q{draw};
  const MlaInputs inputs{q.rows(512), q.rows(64), latent_cache(draw), q.table(), q.lengths(), nullptr, q.offsets};
  const MlaOptions options{.scale = 1,
                           .window = window(draw),
                           .max_q_len = q.max_q_len,
                           .batch_invariant = draw.one_in(5),
                           .kernel = draw.kernel("mla"),
                           .splits = draw.splits(),
                           .shared_prefix = draw.one_in(4) ? draw.size(18) : 0};
  return [=, results = q.results(512)] { mla(inputs, results, options); };
}

Call draw_sparse_mla(Draw& draw) {
  const Queries q{draw};
  const LatentCache cache = latent_cache(draw);
  const auto keys = [&] {
    return SparseKeys{cache, q.with_axes({draw.usual_size(12, 29)}, kInt),
                      draw.one_in(2) ? q.with_axes({}, kInt) : nullptr};
  };
  const SparseMlaInputs inputs{q.rows(512), q.rows(64), keys(), draw.one_in(3) ? std::optional(keys()) : std::nullopt};
  const SparseMlaOptions options{
      .scale = 1, .batch_invariant = draw.one_in(5), .kernel = draw.kernel("sparse_mla"), .splits = draw.splits()};
  return [=, results = q.results(512)] { sparse_mla(inputs, results, options); };
}

Call draw_dual_path_mla(Draw& draw) {
  const Queries q{draw};
  const bool is_newest = draw.one_in(2);
  const Size groups = is_newest ? q.batch : 1;
  const Size capacity = draw.usual_size(15, 29);
  const ExpandedCache expanded{.k = draw.tensor({groups, capacity, q.heads, 192}),
                               .v = draw.tensor({groups, capacity, q.heads, 128}),
                               .held = draw.tensor({groups, 2}, kInt),
                               .span = is_newest ? Span::kNewest : Span::kPrefix,
                               .length = capacity};
  const DLTensor* w = draw.tensor({q.heads, 512, 128});
  const DualPathInputs inputs{q.rows(128), q.rows(64),  {w, w},    latent_cache(draw, false),
                              q.table(),   q.lengths(), q.offsets, expanded};
  if (draw.one_in(4)) {
    const Extension extension{inputs.cache, inputs.weights, draw.tensor({groups, draw.size(20)}, kInt),
                              draw.tensor({groups}, kInt), 0, draw.size(20)};
    return [=] { expanded.extend(extension); };
  }
  const DualPathOptions options{
      .scale = 1, .max_q_len = q.max_q_len, .shared_prefix = is_newest || draw.one_in(2) ? 0 : draw.size(20)};
  return [=, results = q.results(128)] { dual_path_mla(inputs, results, options); };
}

Call draw_attention(Draw& draw) {
  const Size kv_heads = draw.usual_size(4, 18);
  const Queries q{draw, kv_heads * draw.usual_size(4, 17)};
  const Size width = draw.one_of({16, 64, 64, 96, 128, 128, 256});
  const bool is_paged = draw.one_in(2);
  const Size pages = is_paged ? draw.size(24) : q.batch;
  const DLTensor* k = draw.tensor({pages, is_paged ? page_size(draw) : draw.usual_size(20, 29), kv_heads, width},
                                  draw.one_in(4) ? kByte : kHalf);
  const AttentionInputs inputs{.q = q.rows(width),
                               .cache = {k, k},
                               .page_table = is_paged ? q.table() : nullptr,
                               .kv_lengths = is_paged || draw.one_in(2) ? q.lengths() : nullptr,
                               .q_offsets = q.offsets};
  const AttentionOptions options{.causal = draw.one_in(2),
                                 .window = window(draw),
                                 .max_q_len = q.max_q_len,
                                 .batch_invariant = draw.one_in(5),
                                 .kernel = draw.kernel("attention"),
                                 .splits = draw.splits()};
  return [=, results = q.results(width)] { attention(inputs, results, options); };
}

Call draw_q8_matmul(Draw& draw) {
  const Size tokens = draw.usual_size(17, 31);
  const Size rows = draw.usual_size(18, 30);
  const Size cols = 32 * draw.size(15);
  const Size slots = draw.usual_size(4, 20);
  const bool has_experts = draw.one_in(3);
  std::vector<Size> stored{Q8Matrix::padded_rows(rows), Q8Matrix::row_bytes(cols)};
  if (has_experts) stored.insert(stored.begin(), draw.size(15));
  const DLDataType dtype = draw.one_in(3) ? kFloat : kHalf;
  const Q8MatmulInputs inputs{.x = draw.tensor({tokens, cols}, dtype),
                              .w = {draw.tensor(stored, kByte), rows, draw.one_in(5) ? 1000.0 : 1.0},
                              .expert_ids = has_experts ? draw.tensor({tokens, slots}, kInt) : nullptr};
  const DLTensor* out = draw.tensor(has_experts ? std::vector{tokens, slots, rows} : std::vector{tokens, rows}, dtype);
  const Q8MatmulOptions options{.activations = draw.one_in(3) ? Activations::kInt8 : Activations::kFloat,
                                .kernel = draw.kernel("q8_matmul"),
                                .splits = draw.splits()};
  return [=] { q8_matmul(inputs, out, options); };
}

Call draw_merge(Draw& draw) {
  const Queries q{draw};
  const Size width = draw.usual_size(9, 30);
  const std::vector parts(draw.size(5), q.results(width));
  return [=, results = q.results(width)] { merge(parts, results); };
}

Call draw_append_and_gather(Draw& draw) {
  const LatentCache cache = latent_cache(draw);
  const Size tokens = draw.size(31);
  return [=, latent = draw.tensor({tokens, 512}), rope = draw.tensor({tokens, 64}), slots = draw.tensor({tokens}, kInt)] {
    cache.append(latent, rope, slots);
    cache.gather(slots, latent, rope);
  };
}

Call draw_append_kv(Draw& draw) {
  const Queries q{draw};
  const Size width = draw.usual_size(8, 20);
  const std::vector<Size> pages{draw.size(16), page_size(draw), q.heads, width};
  const AppendKvInputs inputs{.k = q.rows(width),
                              .v = q.rows(width),
                              .cache = {draw.tensor(pages), draw.tensor(pages)},
                              .slots = q.with_axes({}, kInt)};
  return [=] { append_kv(inputs); };
}

struct Operator {
  const char* name;
  Call (*draw)(Draw&);
};

class Launches : public testing::TestWithParam<Operator> {
 public:
  // Calls `check` with calls that the library launches, on each GPU in turn.
  static void for_each_launched(int count, const std::function<void(const Call&)>& check) {
    for (int seed = 0, launched = 0; launched < count && !HasFailure(); ++seed) {
      ASSERT_LT(seed, 100 * count) << "too few calls are served";
      const int device = seed % static_cast<int>(kGpus.size());
      Draw draw(device, seed);
      const Call call = GetParam().draw(draw);
      if (!draw.could_exist()) continue;
      SCOPED_TRACE(draw.notes());
      simulation = {.current_device = 1};
      try {
        call();
        ++launched;
        EXPECT_EQ(simulation.last_launch_device, device);
        check(call);
      } catch (const Error& error) {
        EXPECT_NE(error.kind(), Error::Kind::kDevice) << error.what();
        EXPECT_EQ(simulation.launches, 0) << error.what();
      }
      EXPECT_EQ(simulation.current_device, 1);
      EXPECT_EQ(simulation.live_allocations, 0);
    }
  }
};

TEST_P(Launches, StayWithinCudasLimitsOrAreRefused) {
  for_each_launched(6000, [](const Call&) {});
}

TEST_P(Launches, ThrowWithoutMemoryAndThenWork) {
  for_each_launched(60, [](const Call& call) {
    const int launches = simulation.launches;
    for (int step = 0; simulation.calls_until_failure < 0; ++step) {
      simulation.calls_until_failure = step;
      simulation.launches = 0;
      try {
        call();
        EXPECT_GE(simulation.calls_until_failure, 0) << "a failure was ignored";
        EXPECT_EQ(simulation.launches, launches);
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), Error::Kind::kDevice) << error.what();
      }
    }
  });
}

INSTANTIATE_TEST_SUITE_P(EveryOperator, Launches,
                         testing::Values(Operator{"mla", draw_mla}, Operator{"sparse_mla", draw_sparse_mla},
                                         Operator{"dual_path_mla", draw_dual_path_mla},
                                         Operator{"attention", draw_attention}, Operator{"q8_matmul", draw_q8_matmul},
                                         Operator{"merge", draw_merge}, Operator{"copies", draw_append_and_gather},
                                         Operator{"append_kv", draw_append_kv}),
                         [](const auto& tested) { return tested.param.name; });

}  // namespace
}  // namespace latentia::tests
