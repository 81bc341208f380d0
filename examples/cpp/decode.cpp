// One decode step on the CPU: store five tokens in a paged cache, then attend to them.
#include <latentia/latentia.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <iostream>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

namespace {

// A contiguous host array. An engine would describe its own buffers instead.
template <class T>
struct Array {
  std::vector<std::int64_t> shape;
  std::vector<T> values;
  DLTensor tensor{};

  explicit Array(std::vector<std::int64_t> extents, std::vector<T> first_values = {})
      : shape(std::move(extents)), values(std::move(first_values)) {
    values.resize(std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
    tensor.data = values.data();
    tensor.device = {kDLCPU, 0};
    tensor.ndim = static_cast<int>(shape.size());
    tensor.dtype = {std::is_floating_point_v<T> ? kDLFloat : kDLInt, sizeof(T) * 8, 1};
    tensor.shape = shape.data();
  }
};

constexpr int kHeads = 16;
constexpr int kLatent = 512;
constexpr int kRope = 64;
constexpr int kPages = 4;
constexpr int kPageSize = 4;
constexpr int kTokens = 5;

bool decode_one_step() {
  Array<float> pages({kPages, kPageSize, kLatent + kRope});
  const latentia::LatentCache cache{.data = &pages.tensor};

  // The request lives on pages 2 and 0. Token t holds the value t throughout.
  const Array<std::int32_t> page_table({1, 2}, {2, 0});
  const Array<std::int32_t> slots({kTokens}, {8, 9, 10, 11, 0});
  const Array<std::int32_t> kv_lengths({1}, {kTokens});
  Array<float> latent({kTokens, kLatent});
  const Array<float> rope({kTokens, kRope});
  for (int index = 0; index < kTokens * kLatent; ++index) latent.values[index] = std::floor(1.0F * index / kLatent);
  cache.append(&latent.tensor, &rope.tensor, &slots.tensor);

  // A query of zeros weighs every token alike, so the output is their mean.
  const Array<float> q_latent({1, 1, kHeads, kLatent});
  const Array<float> q_rope({1, 1, kHeads, kRope});
  Array<float> out({1, 1, kHeads, kLatent});
  Array<float> lse({1, 1, kHeads});
  const latentia::MlaInputs inputs{.q_latent = &q_latent.tensor,
                                   .q_rope = &q_rope.tensor,
                                   .cache = cache,
                                   .page_table = &page_table.tensor,
                                   .kv_lengths = &kv_lengths.tensor};
  const latentia::Results results{.out = &out.tensor, .lse = &lse.tensor};
  const latentia::MlaOptions options{.scale = 1 / std::sqrt(192.0)};
  latentia::mla(inputs, results, options);

  const float mean = (kTokens - 1) / 2.0F;
  const float expected_lse = std::log(float{kTokens});
  std::cout << "Latentia " << latentia::version() << ", kernel " << latentia::plan_mla(inputs, results, options).kernel
            << ": out " << out.values[0] << " (expected " << mean << "), lse " << lse.values[0] << " (expected "
            << expected_lse << ")\n";
  return std::abs(out.values[0] - mean) < 1e-4F && std::abs(lse.values[0] - expected_lse) < 1e-4F;
}

}  // namespace

int main() {
  try {
    return decode_one_step() ? 0 : 1;
  } catch (const latentia::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
