// attention and append_kv through the public C++ API on the CPU: answers known by hand, and errors.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <vector>

#include "api_helpers.h"
#include "latentia/latentia.h"

namespace latentia::tests {
namespace {

// A query of zeros for each of two heads, over ten tokens of one KV head on shuffled pages. Value j holds j, so the
// output is the mean visible position. Every key is (1, 0, 0, 0).
class AttentionApi : public testing::Test {
 public:
  static constexpr int kHeads = 2;
  static constexpr int kWidth = 4;
  static constexpr int kKeys = 10;
  static constexpr int kPageSize = 4;

  void SetUp() override {
    page_table.values = {3, 1, 4, -1};
    for (int key = 0; key < kKeys; ++key) {
      k.values[key * kWidth] = 1;
      v.values[key] = static_cast<float>(key);
    }
    append_kv(append);
  }

  void expect_rows(float value, float log_mass) {
    std::ranges::fill(out.values, kNaN);
    attention(inputs, results, options);
    for (const float row : out.values) EXPECT_NEAR(row, value, 1e-5);
    for (const float row : lse.values) EXPECT_FLOAT_EQ(row, log_mass);
  }

  void expect_rejected(std::string_view text) const {
    expect_thrown([&] { attention(inputs, results, options); }, Error::Kind::kInvalidArgument, text);
    EXPECT_TRUE(all_nan(out) && all_nan(lse));
  }

  Array<float> q{{1, 1, kHeads, kWidth}, 0};
  Array<float> k{{1, kKeys, 1, kWidth}, 0};
  Array<float> v{{1, kKeys, 1, 1}, 0};
  Array<float> k_pool{{5, kPageSize, 1, kWidth}, kNaN};
  Array<float> v_pool{{5, kPageSize, 1, 1}, kNaN};
  Array<std::int32_t> page_table{{1, 4}, -1};
  Array<std::int64_t> kv_lengths{{1}, kKeys};
  Array<float> out{{1, 1, kHeads, 1}, kNaN};
  Array<float> lse{{1, 1, kHeads}, kNaN};

  AppendKvInputs append{.k = k.view(),
                        .v = v.view(),
                        .cache = {k_pool.view(), v_pool.view()},
                        .kv_lengths = kv_lengths.view(),
                        .page_table = page_table.view()};
  AttentionInputs inputs{
      .q = q.view(), .cache = append.cache, .page_table = append.page_table, .kv_lengths = append.kv_lengths};
  Results results{out.view(), lse.view()};
  AttentionOptions options;
};

TEST_F(AttentionApi, EveryCpuKernelForFp32AveragesTheValues) {
  int kernels_run = 0;
  for (const KernelInfo& kernel : kernels()) {
    if (kernel.operation != "attention" || kernel.backend != "cpu") continue;
    if (!kernel.available || kernel.name == "cpu_attention_amx") continue;
    options.kernel = kernel.name;
    EXPECT_EQ(plan_attention(inputs, results, options).kernel, kernel.name);
    expect_rows(4.5F, std::log(10.0F));
    ++kernels_run;
  }
  EXPECT_GT(kernels_run, 0);
}

TEST_F(AttentionApi, ContiguousAndPackedKeys) {
  inputs = {.q = q.view(), .cache = {k.view(), v.view()}};
  expect_rows(4.5F, std::log(10.0F));

  Array<std::int32_t> kv_offsets{{2}, 2};
  kv_offsets.values[1] = 7;
  k.shape.erase(k.shape.begin());
  v.shape.erase(v.shape.begin());
  inputs = {.q = q.view(), .cache = {k.view(), v.view()}, .kv_offsets = kv_offsets.view()};
  expect_rows(4, std::log(5.0F));
}

TEST_F(AttentionApi, BothKindsOfSink) {
  options = {.causal = true, .window = {.left = 3, .right = 0}, .sink_tokens = 2};
  expect_rows(31.0F / 6, std::log(6.0F));
  Array<float> sinks{{kHeads}, std::log(6.0F)};
  options.sinks.logits = sinks.view();
  expect_rows(31.0F / 12, std::log(12.0F));
}

TEST_F(AttentionApi, LogitIsScaledThenCappedThenBiased) {
  std::ranges::fill(q.values, 6);
  expect_rows(4.5F, 3 + std::log(10.0F));
  options.softcap = 2;
  Array<float> bias{{kKeys}, -kInf};
  bias.values[7] = 5;
  options.bias = bias.view();
  expect_rows(7, 2 * std::tanh(1.5F) + 5);
}

TEST_F(AttentionApi, AlibiHalvesTheWeightOfEachEarlierKey) {
  Array<float> slopes{{kHeads}, std::log(2.0F)};
  options = {.window = {.left = 1, .right = 0}, .alibi_slopes = slopes.view()};
  expect_rows(26.0F / 3, std::log(1.5F));
}

TEST_F(AttentionApi, DropoutNeedsASeedAndLeavesTheLse) {
  options.dropout.probability = 1 - 1e-9;
  expect_rejected("dropout_seed");
  options.dropout.seed = 1;
  expect_rows(0, std::log(10.0F));
}

TEST_F(AttentionApi, PlanOutlivesTheLengths) {
  const Plan plan = plan_attention(inputs, {});
  options.plan = &plan;
  kv_lengths.values[0] = 5;
  expect_rows(2, std::log(5.0F));
  kv_lengths.values[0] = 0;
  expect_rows(0, -kInf);
}

TEST_F(AttentionApi, E4m3CacheTakesAScaleOfEitherKind) {
  Array<std::uint8_t> k_codes{k_pool.shape, 0x7f};
  Array<std::uint8_t> v_codes{v_pool.shape, 0x7f};
  Array<float> quarter{{1}, 0.25F};
  append.cache = {k_codes.view(), v_codes.view(), {}, {.value = 0.25}};
  append_kv(append);
  EXPECT_EQ(v_codes.values[3 * kPageSize + 1], 0x48);  // 4
  inputs.cache = append.cache;
  inputs.cache.v_scale.tensor = quarter.view();
  expect_rejected("v_scale");
  inputs.cache.v_scale.value.reset();
  expect_rows(4.5F, std::log(10.0F));
}

TEST_F(AttentionApi, MissingTensorsAreNamed) {
  const AttentionInputs whole = inputs;
  const auto expect_missed = [&](const DLTensor*& tensor, std::string_view text) {
    tensor = nullptr;
    expect_rejected(text);
    inputs = whole;
  };
  expect_missed(inputs.q, "q is missing");
  expect_missed(inputs.cache.k, "k is missing");
  expect_missed(inputs.cache.v, "v is missing");
  expect_missed(inputs.kv_lengths, "kv_lengths is missing");
  expect_missed(results.out, "out is missing");
}

TEST_F(AttentionApi, BadIndexValuesAreNamed) {
  kv_lengths.values[0] = 17;
  expect_rejected("kv_lengths[0] is 17");
  kv_lengths.values[0] = 13;
  expect_rejected("page_table[0, 3] is -1");
  expect_thrown([&] { append_kv(append); }, Error::Kind::kInvalidArgument, "page_table[0, 3] is -1");
}

TEST_F(AttentionApi, AppendTurnsKeysAtTheirPositionsAndSkipsPadding) {
  Array<std::int32_t> slots{{1, kKeys}, -1};
  slots.values[4] = 0;
  Array<std::int32_t> positions{{1, kKeys}, 1};
  Array<float> cos{{2, 2}, 0};
  Array<float> sin{{2, 2}, 0};
  cos.values = {1, 1, 0.6F, 1};
  sin.values = {0, 0, 0.8F, 0};
  append = {.k = k.view(), .v = v.view(), .cache = append.cache, .slots = slots.view()};
  Rope rope{.cos = cos.view(), .sin = sin.view()};
  expect_thrown([&] { append_kv(append, {.rope = rope}); }, Error::Kind::kInvalidArgument, "positions is missing");

  const auto first_key = [&] { return std::vector(k_pool.values.begin(), k_pool.values.begin() + kWidth); };
  rope.positions = positions.view();
  append_kv(append, {.rope = rope});
  EXPECT_EQ(first_key(), (std::vector<float>{0.6F, 0, 0.8F, 0}));
  rope.interleaved = true;
  append_kv(append, {.rope = rope});
  EXPECT_EQ(first_key(), (std::vector<float>{0.6F, 0.8F, 0, 0}));
  EXPECT_EQ(v_pool.values[0], 4);
  EXPECT_EQ(std::ranges::count_if(v_pool.values, [](float value) { return !std::isnan(value); }), kKeys + 1);
}

}  // namespace
}  // namespace latentia::tests
