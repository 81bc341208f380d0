// Moves rows between linear tensors and cache slots. There are no barriers.
//
// A warp takes a token, which is soonest done. In a large copy 8 lanes do, so that each has more loads in flight.
#include <cstdint>
#include <cuda/ptx>
#include <type_traits>

#include "cuda/backend.h"
#include "cuda/cache/decoder.cuh"
#include "cuda/cache/encoder.cuh"
#include "cuda/launch.cuh"
#include "cuda/tile/l2.cuh"

namespace latentia::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kFewLanes = 8;
constexpr int kTokensForFewLanes = 4096;
constexpr int kWordsInFlight = 72;  // of a token: all of DeepSeek's, at 16 bytes each

enum class Direction { kAppend, kGather };

// A token's 16-bit rows as one sequence of words.
template <int kLanes, class Word>
class PlainRows {
 public:
  __device__ __forceinline__ PlainRows(const core::SlotCopy& copy, const SlotToken<kLanes>& token)
      : copy_(copy),
        token_(token),
        latent_words_(copy.cache.latent.width / kRun),
        words_(latent_words_ + copy.cache.rope.width / kRun) {}

  __device__ __forceinline__ void fill(int byte) const {
    Word filler;
    memset(&filler, byte, sizeof filler);
    for (int word = token_.lane(); word < words_; word += kLanes) linear(word) = filler;
  }

  template <Direction kDirection>
  __device__ __forceinline__ void move() const {
    constexpr int kDepth = core::ceil_div(kWordsInFlight, kLanes);
    constexpr bool kAppends = kDirection == Direction::kAppend;
    const core::Range turned{latent_words_, latent_words_ + (kAppends ? copy_.rotation.width() / kRun : 0)};
    const auto is_copied = [&](int word) { return word < words_ && !turned.contains(word); };
    for (int first = token_.lane(); first < words_; first += kDepth * kLanes) {
      Word held[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (const int word = first + i * kLanes; is_copied(word)) held[i] = kAppends ? linear(word) : cached(word);
      }
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (const int word = first + i * kLanes; is_copied(word)) (kAppends ? cached(word) : linear(word)) = held[i];
      }
    }
    for (int column = token_.lane() * kRun; column < turned.size() * kRun; column += kLanes * kRun) {
      copy_.dtype == core::Dtype::kFloat16 ? append_turned<__half>(column) : append_turned<__nv_bfloat16>(column);
    }
  }

 private:
  static constexpr int kRun = sizeof(Word) / 2;

  template <class Element>
  __device__ __forceinline__ void append_turned(int column) const {
    using Elements = Loaded<Element, kRun>;
    reinterpret_cast<Elements*>(token_.in(copy_.cache.rope))[column / kRun] =
        Elements::rounded(load_turned<Element, kRun>(copy_.rotation, token_.position(copy_), token_.rope, column));
  }

  __device__ __forceinline__ Word& at(std::byte* latent, std::byte* rope, int word) const {
    return word < latent_words_ ? reinterpret_cast<Word*>(latent)[word]
                                : reinterpret_cast<Word*>(rope)[word - latent_words_];
  }
  __device__ __forceinline__ Word& linear(int word) const { return at(token_.latent, token_.rope, word); }
  __device__ __forceinline__ Word& cached(int word) const {
    return at(token_.in(copy_.cache.latent), token_.in(copy_.cache.rope), word);
  }

  const core::SlotCopy& copy_;
  const SlotToken<kLanes>& token_;
  int latent_words_;
  int words_;
};

// Encoding takes so many registers that too few loads would be in flight. So L2 is asked for a later token's inputs.
template <class Element, int kLanes>
__device__ __forceinline__ void prefetch_later_token(const core::SlotCopy& copy, unsigned index) {
  constexpr int kTokensPerProcessor = 32;
  constexpr int kStepBytes = 64;
  const std::int64_t later = std::int64_t{index} + kTokensPerProcessor * cuda::ptx::get_sreg_nsmid();
  if (later >= copy.tokens) return;
  const int lane = threadIdx.x % kLanes;
  const auto prefetch_row = [&](const core::Rows& rows, int width) {
#pragma unroll 1
    for (int byte = lane * kStepBytes; byte < width * sizeof(Element); byte += kLanes * kStepBytes) {
      prefetch_line(rows.at(0, later, 0) + byte);
    }
  };
  prefetch_row(copy.latent, copy.cache.latent.width);
  prefetch_row(copy.rope, copy.cache.rope.width);
  if (threadIdx.x % kWarpSize != 0) return;
  for (const core::Indices indices : {copy.slots, copy.positions}) {
    if (indices) prefetch_line(static_cast<const std::byte*>(indices.data) + later * (indices.is_64_bit ? 8 : 4));
  }
}

template <int kLanes>
__device__ __forceinline__ unsigned token_index() {
  return blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
}

template <class Element, int kLanes, bool kIsWide>
__global__ void __launch_bounds__(kThreads) encode_kernel(const __grid_constant__ core::SlotCopy copy) {
  SlotToken<kLanes> token(copy, token_index<kLanes>());
  if constexpr (kLanes == kFewLanes) prefetch_later_token<Element, kLanes>(copy, token.index);
  TokenEncoder<Element, kLanes, kIsWide>(copy, token).encode();
}

// Every other copy.
template <Direction kDirection, bool kIsCoded, int kLanes, bool kIsWide>
__global__ void __launch_bounds__(kThreads) slot_copy_kernel(const __grid_constant__ core::SlotCopy copy) {
  if (token_index<kLanes>() >= copy.tokens) return;
  SlotToken<kLanes> token(copy, token_index<kLanes>());
  token.locate(copy);
  const PlainRows<kLanes, std::conditional_t<kIsWide, uint4, std::uint16_t>> rows(copy, token);
  if (!token.is_in(copy.cache)) {
    // Zeros for padding, and NaN for a token outside the cache.
    if constexpr (kDirection == Direction::kGather) rows.fill(token.place.is_live() ? 0xff : 0);
  } else if constexpr (kIsCoded) {
    TokenDecoder<kLanes, kIsWide>(copy.cache, token).decode();
  } else {
    rows.template move<kDirection>();
  }
}

// Whether every row is aligned for the widest access that its format makes.
bool is_wide(const core::SlotCopy& copy) {
  const core::Format format = copy.cache.format;
  const int cache_alignment =
      format == core::Format::kPlain ? sizeof(uint4) : core::kCodeRun * core::code_bits(format) / 8;
  const auto suits_runs = [&](const core::Rows& linear, const core::PagedRows& paged) {
    return paged.width == 0 ||
           (paged.width % core::kCodeRun == 0 && linear.is_aligned(sizeof(uint4)) && paged.is_aligned(cache_alignment));
  };
  return suits_runs(copy.latent, copy.cache.latent) && suits_runs(copy.rope, copy.cache.rope) &&
         rope_suits_runs(copy.rotation, core::kCodeRun);
}

using CopyKernel = void (*)(core::SlotCopy);

void launch_best(const core::SlotCopy& copy, void* stream, CopyKernel narrow, CopyKernel wide, CopyKernel large) {
  const CopyKernel kernel = !is_wide(copy) ? narrow : copy.tokens < kTokensForFewLanes ? wide : large;
  const int block_tokens = kThreads / (kernel == large ? kFewLanes : kWarpSize);
  launch(kernel, {.blocks = dim3(core::ceil_div(copy.tokens, block_tokens)), .threads = kThreads}, stream, copy);
}

template <class Element>
void launch_encode(const core::SlotCopy& copy, void* stream) {
  launch_best(copy, stream, encode_kernel<Element, kWarpSize, false>, encode_kernel<Element, kWarpSize, true>,
              encode_kernel<Element, kFewLanes, true>);
}

template <Direction kDirection, bool kIsCoded>
void launch_copy(const core::SlotCopy& copy, void* stream) {
  launch_best(copy, stream, slot_copy_kernel<kDirection, kIsCoded, kWarpSize, false>,
              slot_copy_kernel<kDirection, kIsCoded, kWarpSize, true>,
              slot_copy_kernel<kDirection, kIsCoded, kFewLanes, true>);
}

}  // namespace

void append(const core::SlotCopy& copy, void* stream) {
  if (copy.cache.format == core::Format::kPlain) return launch_copy<Direction::kAppend, false>(copy, stream);
  if (copy.dtype == core::Dtype::kBfloat16) return launch_encode<__nv_bfloat16>(copy, stream);
  if (copy.dtype == core::Dtype::kFloat16) return launch_encode<__half>(copy, stream);
  launch_encode<float>(copy, stream);
}

void gather(const core::SlotCopy& copy, void* stream) {
  if (copy.cache.format == core::Format::kPlain) return launch_copy<Direction::kGather, false>(copy, stream);
  launch_copy<Direction::kGather, true>(copy, stream);
}

}  // namespace latentia::gpu
