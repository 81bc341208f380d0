// Each host allocation of each operator fails in turn. The call must throw, and the next one give the usual result.
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <new>
#include <numeric>
#include <thread>

#include "api_helpers.h"
#include "latentia/latentia.h"

namespace {

std::atomic<std::int64_t> allocations_until_failure = -1;

}  // namespace

// These replace the whole process's, the library's included. Inlined, they would look mismatched to GCC.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  void* memory = allocations_until_failure-- == 0 ? nullptr : std::malloc(std::max<std::size_t>(bytes, 1));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept { return std::malloc(bytes); }
void* operator new[](std::size_t bytes) { return operator new(bytes); }
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { operator delete(memory); }
void operator delete[](void* memory) noexcept { operator delete(memory); }
void operator delete[](void* memory, std::size_t /*bytes*/) noexcept { operator delete(memory); }

namespace latentia::tests {
namespace {

// Large enough for several threads, between which an exception would end the process.
class OutOfMemory : public testing::Test {
 public:
  static constexpr std::int64_t kTokens = 24;
  static constexpr std::int64_t kHeads = 4;
  static constexpr std::int64_t kWidth = 64;
  static constexpr std::int64_t kKeys = 512;

  void SetUp() override {
    std::iota(keys.values.begin(), keys.values.end(), 0.0F);
    std::iota(slots.values.begin(), slots.values.end(), 0);
  }

  // A new thread has kept no memory from earlier calls.
  void check(const std::function<void()>& call, Array<float>& result) {
    call();
    const std::vector<float> expected = result.values;
    int failures = 0;
    for (bool has_failed = true; has_failed;) {
      std::jthread([&] {
        allocations_until_failure = failures;
        try {
          call();
          has_failed = false;
        } catch (const std::bad_alloc&) {
          ++failures;
          std::ranges::fill(result.values, kNaN);
          call();
        }
        allocations_until_failure = -1;
      }).join();
      ASSERT_EQ(result.values, expected) << "after failure " << failures;
    }
    EXPECT_GT(failures, 0);
  }

  Array<float> q{{1, kTokens, kHeads, kWidth}, 1e-5F};
  Array<float> keys{{1, kKeys, 1, kWidth}, 0};
  Array<std::int32_t> table{{1, 1}, 0};
  Array<std::int32_t> lengths{{1}, kKeys};
  Array<std::int32_t> slots{{kKeys}, 0};
  Array<float> out{q.shape, kNaN};
  Array<float> lse{{1, kTokens, kHeads}, kNaN};
  Results results{out.view(), lse.view()};
  LatentCache cache{.data = keys.view(), .rope_dim = 0};
};

TEST_F(OutOfMemory, Mla) {
  check(
      [&] {
        mla({q.view(), nullptr, cache, table.view(), lengths.view()}, results, {.scale = 1, .splits = 3});
      },
      out);
}

TEST_F(OutOfMemory, SparseMla) {
  Array<std::int32_t> indices{{1, kTokens, kKeys}, 7};
  check([&] { sparse_mla({q.view(), nullptr, {cache, indices.view()}}, results, {.scale = 1}); }, out);
}

TEST_F(OutOfMemory, DualPathMlaAndItsExpansion) {
  Array<float> w{{kHeads, kWidth, kWidth}, 0.01F};
  Array<float> k{{1, 100, kHeads, kWidth}, kNaN};
  Array<float> v = k;
  Array<std::int32_t> held{{1, 2}, 0};
  const ExpandedCache expanded{k.view(), v.view(), held.view(), nullptr, Span::kNewest, 100};
  const DualPathInputs inputs{q.view(), nullptr, {w.view(), w.view()}, cache, table.view(), lengths.view(),
                              nullptr,  expanded};
  check(
      [&] {
        expanded.extend({cache, inputs.weights, table.view(), lengths.view(), 0, 100, /*restart=*/true});
        dual_path_mla(inputs, results, {.scale = 1});
      },
      out);
}

TEST_F(OutOfMemory, Attention) {
  check([&] { attention({q.view(), {keys.view(), keys.view()}}, results, {.causal = true, .softcap = 30}); }, out);
}

TEST_F(OutOfMemory, Merge) {
  Array<float> part_lse{lse.shape, 0};
  const std::array parts{Results{q.view(), part_lse.view()}, Results{q.view(), part_lse.view()}};
  check([&] { merge(parts, results); }, out);
}

TEST_F(OutOfMemory, AppendAndGather) {
  Array<std::uint8_t> codes{{1, kKeys, kWidth}, 0};
  Array<float> rows{{kKeys, kWidth}, 3};
  Array<float> gathered = rows;
  const LatentCache coded{.data = codes.view(), .rope_dim = 0, .format = CacheFormat::kFp8};
  check(
      [&] {
        coded.append(rows.view(), nullptr, slots.view());
        cache.gather(slots.view(), gathered.view(), nullptr);
      },
      gathered);
}

TEST_F(OutOfMemory, AppendKv) {
  Array<float> k = keys;
  Array<float> v = keys;
  check([&] { append_kv({keys.view(), keys.view(), {k.view(), v.view()}, nullptr, lengths.view()}); }, v);
}

TEST_F(OutOfMemory, Q8MatrixAndItsProduct) {
  Array<float> values{{kKeys, kWidth}, 2};
  Array<std::uint8_t> data{{kKeys, Q8Matrix::row_bytes(kWidth)}, 0};
  Array<float> y{{1, kTokens, kHeads, kKeys}, kNaN};
  Q8Matrix w{.data = data.view(), .rows = kKeys};
  check(
      [&] {
        w.quantize(values.view());
        q8_matmul({q.view(), w}, y.view());
      },
      y);
}

}  // namespace
}  // namespace latentia::tests
