// What a lane of the streaming kernel holds of one block of 8 tokens, and its products with weights.
#pragma once

#include <cstddef>

#include "cuda/matmul/mma/loads.cuh"
#include "cuda/matmul/mma/multiply.cuh"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu::mma {

// The codes are multiplied as they are, and the scale is applied to each block's sum, so no weight is rounded.
template <class Element>
class StreamOperand {
 public:
  // Turing's shape costs nothing here, and lets every GPU run the same code.
  static constexpr Isa kIsa = std::is_same_v<Element, __half> ? Isa::kTuring : Isa::kAmpere;

  class Cursor {
   public:
    Cursor() = default;
    __device__ __forceinline__ Cursor(const Product& product, int pair, int block)
        : chunk_(kept(product.of_pair(product.problem.x, pair) + block * kBytes + lane_index() % 4 * sizeof(uint4))) {}

    __device__ __forceinline__ void load(bool wanted, StreamOperand& x, int blocks_on) const {
      load_if(wanted, x.words, chunk_ + blocks_on * kBytes);
    }
    __device__ __forceinline__ void advance(unsigned blocks) { chunk_ = kept(chunk_ + blocks * kBytes); }

   private:
    static constexpr int kBytes = core::kQ8Block * sizeof(Element);

    const std::byte* chunk_;
  };

  class Weights {
   public:
    __device__ __forceinline__ Weights(uint4 codes, __half2 scales)
        : low_(expand_codes<Element>(codes.x, codes.y, kUnscaled)),
          high_(expand_codes<Element>(codes.z, codes.w, kUnscaled)),
          scales_(__half22float2(scales)) {}

    __device__ __forceinline__ void add_product(Sums& sums, const StreamOperand& x) const {
      Sums dots{};
      mma::add_product<Element, kIsa>(dots, low_, {x.words.x, x.words.y});
      mma::add_product<Element, kIsa>(dots, high_, {x.words.z, x.words.w});
      sums = {fmaf(dots.x, scales_.x, sums.x), fmaf(dots.y, scales_.x, sums.y), fmaf(dots.z, scales_.y, sums.z),
              fmaf(dots.w, scales_.y, sums.w)};
    }

   private:
    static constexpr auto kUnscaled = [](auto codes, int) { return codes; };

    uint4 low_;
    uint4 high_;
    float2 scales_;
  };

  // A lane has loaded 8 adjacent columns, and needs two of every 8. Loading those would take four times the requests.
  __device__ __forceinline__ void trade() {
    trade_words<1>(words.x, words.y);
    trade_words<1>(words.z, words.w);
    trade_words<2>(words.x, words.z);
    trade_words<2>(words.y, words.w);
  }

  uint4 words;

 private:
  template <int kBit>
  __device__ __forceinline__ static void trade_words(unsigned& low, unsigned& high) {
    const bool is_high = threadIdx.x & kBit;
    const uint2 own{low, high};
    const unsigned traded = __shfl_xor_sync(kAllLanes, is_high ? +own.x : +own.y, kBit);
    low = is_high ? +traded : +own.x;
    high = is_high ? +own.y : +traded;
  }
};

template <>
class StreamOperand<Int8> {
 public:
  static constexpr Isa kIsa = Isa::kTuring;

  // As blocks are stored in twos, it advances by even numbers, and looks further on only from an even block.
  class Cursor {
   public:
    Cursor() = default;
    __device__ __forceinline__ Cursor(const Product& product, int pair, int block)
        : codes_(kept(product.of_pair(product.problem.x, pair) + int8_offset(block, lane_index() % 4))),
          scale_(kept(product.of_pair(product.x_scales, pair) + block * sizeof(float))) {}

    __device__ __forceinline__ void load(bool wanted, StreamOperand& x, int blocks_on) const {
      load_if(wanted, x.codes, codes_ + int8_offset(blocks_on, 0));
      load_if(wanted, reinterpret_cast<unsigned&>(x.scales.x), scale_ + blocks_on * sizeof(float));
    }
    __device__ __forceinline__ void advance(unsigned blocks) {
      codes_ = kept(codes_ + blocks * core::kQ8Block);
      scale_ = kept(scale_ + blocks * sizeof(float));
    }

   private:
    const std::byte* codes_;
    const std::byte* scale_;
  };

// Blackwell runs Ampere's PTX, and would spill in imitating Turing's instruction. Hopper spills with Ampere's.
#if __CUDA_ARCH__ == 800
  using Codes = Int8Block<Isa::kAmpere>;
#else
  using Codes = Int8Block<Isa::kTuring>;
#endif

  struct Weights : Codes {
    using Codes::Codes;

    __device__ __forceinline__ void add_product(Sums& sums, const StreamOperand& x) const {
      Codes::add_product(sums, x.codes, x.scales);
    }
  };

  // A lane has loaded the scale of the token whose codes it gives, and needs those of the two whose sums it gets.
  __device__ __forceinline__ void trade() {
    const int lane = lane_index() % 4 * 8;
    scales = {__shfl_sync(kAllLanes, scales.x, lane), __shfl_sync(kAllLanes, scales.x, lane + 4)};
  }

  uint2 codes;
  float2 scales;
};

}  // namespace latentia::gpu::mma
