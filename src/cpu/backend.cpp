// The instruction sets, and the kernels that each of them gives.
#include "cpu/backend.h"

#include <omp.h>
#ifdef __x86_64__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <array>
#include <cerrno>
#include <cstddef>
#include <string>
#include <string_view>
#include <system_error>
#include <type_traits>

#include "cpu/features.h"
#include "cpu/operands.h"
#include "cpu/routines.h"
#include "cpu/run.h"

namespace latentia::cpu {
namespace {

struct InstructionSet {
  std::string_view dense_kernel;
  std::string_view sparse_kernel;
  std::string_view attention_kernel;
  std::string_view summary;
  const Features& features;
  const Routines& (*routines)();
  std::string (*other_refusal)(const Attention&) = [](const Attention&) { return std::string(); };
};

constexpr InstructionSet kPortable{.dense_kernel = "cpu_portable",
                                   .sparse_kernel = "cpu_sparse_portable",
                                   .attention_kernel = "cpu_attention_portable",
                                   .summary = "128-bit vectors, for any processor",
                                   .features = kNoFeatures,
                                   .routines = portable_routines};

#ifdef __x86_64__
constexpr InstructionSet kAvx2{.dense_kernel = "cpu_avx2",
                               .sparse_kernel = "cpu_sparse_avx2",
                               .attention_kernel = "cpu_attention_avx2",
                               .summary = "256-bit fp32 multiply-adds",
                               .features = kAvx2Features,
                               .routines = avx2_routines};

constexpr InstructionSet kAvx512{.dense_kernel = "cpu_avx512",
                                 .sparse_kernel = "cpu_sparse_avx512",
                                 .attention_kernel = "cpu_attention_avx512",
                                 .summary = "512-bit fp32 multiply-adds",
                                 .features = kAvx512Features,
                                 .routines = avx512_routines};

constexpr InstructionSet kAvx512Bf16{.dense_kernel = "cpu_avx512_bf16",
                                     .sparse_kernel = "cpu_sparse_avx512_bf16",
                                     .attention_kernel = "cpu_attention_avx512_bf16",
                                     .summary = "512-bit bf16 dot products",
                                     .features = kAvx512Bf16Features,
                                     .routines = avx512_bf16_routines};

std::string amx_refusal(const Attention& attention) {
  if (!suits_bf16_products(attention)) {
    if (attention.storage.values_apart) return "q must be bf16, and k and v bf16 or float8_e4m3fn";
    return "q_latent and cache must be bf16, with latent and rotary widths that are multiples of " +
           std::to_string(kWidthMultiple) + " (a quantised cache counts as its dtype)";
  }
  // Linux grants the tile registers to a whole process, for good. Older headers lack these two numbers.
  constexpr long kRequestPermission = 0x1023;
  constexpr long kTileData = 18;
  static const int error = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0 ? 0 : errno;
  if (error == 0) return {};
  return "Linux does not grant this process the AMX registers (arch_prctl: " + std::generic_category().message(error) +
         ")";
}

constexpr InstructionSet kAmx{.dense_kernel = "cpu_amx",
                              .sparse_kernel = "cpu_sparse_amx",
                              .attention_kernel = "cpu_attention_amx",
                              .summary = "AMX matrix products, for bf16",
                              .features = kAmxFeatures,
                              .routines = amx_routines,
                              .other_refusal = amx_refusal};
#endif

template <const InstructionSet& kSet, class Problem>
std::string refusal(const Problem& problem, const core::Device& /*device*/) {
  return kSet.features.present() ? kSet.other_refusal(Attention(problem)) : kSet.features.refusal();
}

int most_keys(const auto& problem) { return problem.page_table.capacity; }
int most_keys(const core::SparseMlaProblem& problem) { return problem.most_keys(); }

template <const InstructionSet& kSet, class Problem>
float estimated_us(const Problem& problem, const core::Device& device) {
  const float pairs = static_cast<float>(problem.tokens * problem.heads) * static_cast<float>(most_keys(problem));
  const auto per_pair = static_cast<float>(Attention(problem).storage.widths.multiply_adds());
  const float per_us = kSet.features.multiply_adds_per_cycle() * kCyclesPerUs * static_cast<float>(device.processors);
  return (pairs + 1) * per_pair / per_us;  // never 0, which would be a tie
}

template <const InstructionSet& kSet, class Problem>
constexpr core::Kernel<Problem> kernel_for() {
  return {.name = std::is_same_v<Problem, core::MlaProblem>         ? kSet.dense_kernel
                  : std::is_same_v<Problem, core::SparseMlaProblem> ? kSet.sparse_kernel
                                                                    : kSet.attention_kernel,
          .summary = kSet.summary,
          .refusal = refusal<kSet, Problem>,
          .estimated_us = estimated_us<kSet, Problem>,
          .workspace_bytes = [](const Problem&, const core::Device&) { return std::size_t{0}; },
          .run = [](const Problem& problem, const core::Launch& launch) { run(problem, launch, kSet.routines()); }};
}

template <class Problem>
constexpr std::array kKernels{
#ifdef __x86_64__
    kernel_for<kAmx, Problem>(), kernel_for<kAvx512Bf16, Problem>(), kernel_for<kAvx512, Problem>(),
    kernel_for<kAvx2, Problem>(),
#endif
    kernel_for<kPortable, Problem>()};

}  // namespace

core::Device device() { return {.processors = omp_get_max_threads()}; }

std::span<const core::MlaKernel> mla_kernels() { return kKernels<core::MlaProblem>; }

std::span<const core::SparseMlaKernel> sparse_mla_kernels() { return kKernels<core::SparseMlaProblem>; }

std::span<const core::AttentionKernel> attention_kernels() { return kKernels<core::AttentionProblem>; }

const Routines& widest_routines() {
#ifdef __x86_64__
  if (kAvx512Features.present()) return kAvx512.routines();
  if (kAvx2Features.present()) return kAvx2.routines();
#endif
  return kPortable.routines();
}

const Routines& fastest_vector_routines() {
#ifdef __x86_64__
  const bool is_faster = kAvx512Bf16Features.multiply_adds_per_cycle() > kAvx512Features.multiply_adds_per_cycle();
  if (kAvx512Bf16Features.present() && is_faster) return kAvx512Bf16.routines();
#endif
  return widest_routines();
}

}  // namespace latentia::cpu
