// Hands stages from the loaders to the multipliers and back. kernel.cuh has the protocol.
#pragma once

#include <cuda/ptx>

#include "cuda/mla/mma/params.h"
#include "cuda/tile/key_tile.cuh"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu::latent_mma {

inline constexpr int kThreads = kWarps * kWarpSize;  // that multiply
inline constexpr int kLoaderThreads = kLoaderWarps * kWarpSize;
inline constexpr int kBlockThreads = kThreads + kLoaderThreads;

// CUTLASS has named barriers only for Hopper. __syncthreads is barrier 0.
__device__ __forceinline__ void sync_multipliers() { asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory"); }

// Each has a barrier of its own, as racecheck confuses two meetings in a row at one.
enum class Meeting { kListLeft = 2, kListed, kLoaded, kDrained };

// Unlike __syncthreads, it lets the two roles meet from different places in the code.
template <Meeting kMeeting>
__device__ __forceinline__ void sync_roles() {
  asm volatile("barrier.sync %0, %1;" ::"n"(static_cast<int>(kMeeting)), "n"(kBlockThreads) : "memory");
}

// Where a role is in the ring.
class Turn {
 public:
  // Tells apart the tiles of two rounds.
  __device__ __forceinline__ unsigned slot() const { return slot_; }
  __device__ __forceinline__ unsigned stage() const { return slot_ / 2; }
  __device__ __forceinline__ unsigned phase() const { return slot_ % 2; }

  __device__ __forceinline__ void advance(int stages) { slot_ = stage() + 1 < stages ? slot_ + 2 : phase() ^ 1; }

 private:
  unsigned slot_ = 0;
};

// The object is shared memory.
template <Isa kIsa>
class Ring {
 public:
  // Called by the whole block, before a __syncthreads.
  __device__ __forceinline__ void set_up() {
    if (threadIdx.x >= kMaxStages) return;
    cuda::ptx::mbarrier_init(&loaded_[threadIdx.x], 2 * kLoaderThreads);
    cuda::ptx::mbarrier_init(&drained_[threadIdx.x], int{kThreads});
  }

  // A barrier that has never completed counts as having completed phase 1.
  __device__ __forceinline__ void await_drained(Turn turn) { await(drained_[turn.stage()], turn.phase() ^ 1); }
  __device__ __forceinline__ void await_loaded(Turn turn) { await(loaded_[turn.stage()], turn.phase()); }
  __device__ __forceinline__ void announce_drained(Turn turn) { cuda::ptx::mbarrier_arrive(&drained_[turn.stage()]); }

  __device__ __forceinline__ static void await_scores() { sync_multipliers(); }
  __device__ __forceinline__ static void await_weights() { sync_multipliers(); }

  // A loader arrives twice: for its copies, and for its stores. synccheck miscounts an arrival that adds itself.
  __device__ __forceinline__ void announce_loaded(Turn turn) {
    cuda::ptx::cp_async_mbarrier_arrive_noinc(&loaded_[turn.stage()]);
    cuda::ptx::mbarrier_arrive(&loaded_[turn.stage()]);
  }

  // A loader's last call. The arrivals of its copies belong to it.
  __device__ __forceinline__ static void finish_loading() { await_copies(); }

 private:
  __device__ __forceinline__ static void await(std::uint64_t& barrier, unsigned phase) {
    // The vote shows ptxas that the loop is uniform.
    while (!__all_sync(kAllLanes, cuda::ptx::mbarrier_test_wait_parity(&barrier, phase))) __nanosleep(20);
  }

  std::uint64_t loaded_[kMaxStages];
  std::uint64_t drained_[kMaxStages];
};

// Turing has neither mbarriers nor copies that outlast their instructions. The roles take turns at a single stage.
template <>
class Ring<Isa::kTuring> {
 public:
  __device__ __forceinline__ static void set_up() {}
  __device__ __forceinline__ static void await_drained(Turn /*turn*/) {}
  __device__ __forceinline__ static void await_loaded(Turn /*turn*/) { sync_roles<Meeting::kLoaded>(); }
  __device__ __forceinline__ static void announce_drained(Turn /*turn*/) { sync_roles<Meeting::kDrained>(); }

  __device__ __forceinline__ static void await_scores() {}  // the whole block has just met
  // The loaders come too. With a barrier of the multipliers alone, racecheck loses the order that the others give.
  __device__ __forceinline__ static void await_weights() { asm volatile("barrier.sync 0;" ::: "memory"); }

  __device__ __forceinline__ static void announce_loaded(Turn turn) {
    await_loaded(turn);
    announce_drained(turn);
    await_weights();
  }

  __device__ __forceinline__ static void finish_loading() {}
};

}  // namespace latentia::gpu::latent_mma
