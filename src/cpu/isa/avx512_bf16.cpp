// AVX-512 with the bf16 dot product for scores. Values use fp32, which spares rounding the weights.
#ifdef __x86_64__
#define LATENTIA_ISA avx512_bf16
#define LATENTIA_FEATURES "avx512f,avx512bw,avx512bf16,fma"
#include "cpu/isa/avx512.h"

#include "cpu/routines.h"
#include "cpu/simd/products.h"

LATENTIA_BEGIN_TARGET
namespace latentia::cpu::avx512_bf16 {
namespace {

// Each lane holds two bf16 values.
struct PairedOperands {
  static constexpr int kStep = 2 * kLanes;
  static constexpr int kQueryBytes = 2;
  static constexpr int kKeyBytes = 2;

  static Floats load_key(const std::byte* source) { return load(source); }

  static Floats add_product(Floats query, Floats key, Floats sum) {
    return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(query), bits_as<__m512bh>(key));
  }
};

void score_bf16(const RowBlock& block, const KeyTile& tile, core::Dtype /*keys*/, Lines ahead) {
  score_with<PairedOperands>(block, tile, ahead);
}

}  // namespace
}  // namespace latentia::cpu::avx512_bf16
LATENTIA_END_TARGET

const latentia::cpu::Routines& latentia::cpu::avx512_bf16_routines() {
  static const Routines routines = [] {
    Routines extended = avx512_routines();
    extended.score_bf16 = avx512_bf16::score_bf16;
    return extended;
  }();
  return routines;
}
#endif
