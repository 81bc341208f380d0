// The public C++ API on the CPU: answers known by hand, and errors. The Python suite covers the kernels in depth.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <utility>

#include "api_helpers.h"
#include "latentia/latentia.h"

namespace latentia::tests {
namespace {

// One query of zeros over ten keys on shuffled pages. Key j holds j, so the output is the mean visible position.
class Api : public testing::Test {
 public:
  static constexpr int kLatent = 6;
  static constexpr int kRope = 2;
  static constexpr int kKeys = 10;
  static constexpr int kPageSize = 4;

  void SetUp() override {
    page_table.values = {3, 1, 4, -1};
    for (int key = 0; key < kKeys; ++key) {
      slots.values[key] = page_table.values[key / kPageSize] * kPageSize + key % kPageSize;
      for (int channel = 0; channel < kLatent; ++channel)
        latent.values[key * kLatent + channel] = static_cast<float>(key);
    }
    inputs.cache.append(latent.view(), rope.view(), slots.view());
  }

  void expect_row(float value, float log_mass) const {
    for (const float channel : out.values) EXPECT_FLOAT_EQ(channel, value);
    EXPECT_FLOAT_EQ(lse.values[0], log_mass);
  }

  void expect_error(Error::Kind kind, std::string_view argument) const {
    expect_thrown([&] { mla(inputs, results, options); }, kind, argument);
    EXPECT_TRUE(all_nan(out) && all_nan(lse));
  }

  void expect_rejected(std::string_view argument) const { expect_error(Error::Kind::kInvalidArgument, argument); }

  Array<float> latent{{kKeys, kLatent}, 0};
  Array<float> rope{{kKeys, kRope}, 1};
  Array<std::int64_t> slots{{kKeys}, 0};
  Array<float> pool{{5, kPageSize, kLatent + kRope}, kNaN};
  Array<float> q_latent{{1, 1, 1, kLatent}, 0};
  Array<float> q_rope{{1, 1, 1, kRope}, 0};
  Array<std::int32_t> page_table{{1, 4}, -1};
  Array<std::int32_t> kv_lengths{{1}, kKeys};
  Array<float> out{{1, 1, 1, kLatent}, kNaN};
  Array<float> lse{{1, 1, 1}, kNaN};

  MlaInputs inputs{.q_latent = q_latent.view(),
                   .q_rope = q_rope.view(),
                   .cache = {.data = pool.view(), .rope_dim = kRope},
                   .page_table = page_table.view(),
                   .kv_lengths = kv_lengths.view()};
  Results results{out.view(), lse.view()};
  MlaOptions options{.scale = 0.125};
};

TEST_F(Api, EveryCpuKernelForFp32AveragesTheKeys) {
  int kernels_run = 0;
  for (const KernelInfo& kernel : kernels()) {
    if (kernel.operation != "mla" || kernel.backend != "cpu" || !kernel.available || kernel.name == "cpu_amx") continue;
    options.kernel = kernel.name;
    std::ranges::fill(out.values, kNaN);
    EXPECT_EQ(plan_mla(inputs, results, options).kernel, kernel.name);
    mla(inputs, results, options);
    expect_row(4.5F, std::log(10.0F));
    ++kernels_run;
  }
  EXPECT_GT(kernels_run, 0);
}

TEST_F(Api, WindowAndSinkTokens) {
  options.window = {.left = 3, .right = 0};
  mla(inputs, results, options);
  expect_row(7.5F, std::log(4.0F));
  options.sink_tokens = 2;
  mla(inputs, results, options);
  expect_row(31.0F / 6, std::log(6.0F));
}

TEST_F(Api, SinkLogitIsNotScaled) {
  Array<float> sink{{1}, std::log(10.0F)};
  options.sinks.logits = sink.view();
  mla(inputs, results, options);
  expect_row(2.25F, std::log(20.0F));
  options.sinks.in_lse = false;
  mla(inputs, results, options);
  expect_row(2.25F, std::log(10.0F));
}

TEST_F(Api, PlanOutlivesTheLengths) {
  const Plan plan = plan_mla(inputs, {}, options);
  options.plan = &plan;
  kv_lengths.values[0] = 5;
  mla(inputs, results, options);
  expect_row(2, std::log(5.0F));
  kv_lengths.values[0] = 0;
  mla(inputs, results, options);
  expect_row(0, -kInf);
}

TEST_F(Api, ByteOffsetIsHonoured) {
  Array<std::int32_t> lengths{{1}, 0};
  lengths.values = {kKeys, 3};
  inputs.kv_lengths = lengths.view();
  lengths.tensor.byte_offset = sizeof(std::int32_t);
  mla(inputs, results, options);
  expect_row(1, std::log(3.0F));
}

TEST_F(Api, MergeWeighsPartsByTheirLse) {
  mla(inputs, results, options);
  Array<float> other_out{out.shape, 0.5F};
  Array<float> other_lse{lse.shape, std::log(30.0F)};
  merge(std::array{results, Results{other_out.view(), other_lse.view()}}, results);
  expect_row(1.5F, std::log(40.0F));
}

TEST_F(Api, GatherReturnsWhatWasAppended) {
  Array<float> gathered_latent{latent.shape, kNaN};
  Array<float> gathered_rope{rope.shape, kNaN};
  inputs.cache.gather(slots.view(), gathered_latent.view(), gathered_rope.view());
  EXPECT_EQ(gathered_latent.values, latent.values);
  EXPECT_EQ(gathered_rope.values, rope.values);
}

TEST_F(Api, ScaleIsRequired) {
  options = {};
  expect_rejected("scale");
}

TEST_F(Api, MissingTensorIsNamed) {
  const std::array<std::pair<const DLTensor**, std::string_view>, 7> required{{{&inputs.q_latent, "q_latent"},
                                                                               {&inputs.q_rope, "q_rope"},
                                                                               {&inputs.cache.data, "cache"},
                                                                               {&inputs.page_table, "page_table"},
                                                                               {&inputs.kv_lengths, "kv_lengths"},
                                                                               {&results.out, "out"},
                                                                               {&results.lse, "lse"}}};
  for (const auto& [argument, name] : required) {
    const DLTensor* given = std::exchange(*argument, nullptr);
    expect_rejected(name);
    *argument = given;
  }
}

TEST_F(Api, TensorWithoutMemoryIsNamed) {
  q_rope.tensor.data = nullptr;
  expect_rejected("q_rope");
}

TEST_F(Api, OutputThatOverlapsItselfIsNamed) {
  std::array<std::int64_t, 4> strides{0, 0, 0, 0};
  out.tensor.strides = strides.data();
  expect_rejected("out");
}

TEST_F(Api, LivePageOutsideTheCacheIsNamed) {
  page_table.values[2] = 5;
  expect_rejected("page_table");
}

TEST_F(Api, ForeignDeviceIsUnsupported) {
  q_latent.tensor.device.device_type = kDLVulkan;
  expect_error(Error::Kind::kUnsupported, "q_latent");
}

}  // namespace
}  // namespace latentia::tests
