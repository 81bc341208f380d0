// Where a unit's keys lie. `look_up` only starts a read of an index, so that `find` can follow a tile later.
#pragma once

#include "core/fp8.h"
#include "cuda/mla/mma/params.h"
#include "cuda/tile/pending_index.cuh"

namespace latentia::gpu::latent_mma {

struct FoundKey {
  const core::PagedCache& cache;
  core::KeyPlace place;
  float share;  // of the gain

  __device__ __forceinline__ bool exists() const { return place.is_live() && cache.has_page(place.page); }

  // Unsigned factors take fewer instructions.
  __device__ __forceinline__ const std::byte* in(const core::PagedRows& part) const {
    return part.at(static_cast<unsigned>(place.page), static_cast<unsigned>(place.row));
  }
};

// Codes that have one scale for their whole cache are multiplied as they are, and that gain is applied afterwards.
__device__ __forceinline__ float gain_of(const core::PagedCache& cache) {
  return cache.format == core::Format::kFp8 ? core::read_scale(cache, {}, 0) : 1;
}

// Past the keys of every unit.
inline constexpr int kNoKey = INT32_MAX;

template <class Call>
class KeyFinder;

template <>
class KeyFinder<DenseCall> {
 public:
  struct Lookup {
    PendingIndex page;
    int row;
  };

  __device__ __forceinline__ static float gain(const DenseCall& call) { return gain_of(call.problem.cache); }

  __device__ __forceinline__ KeyFinder(const DenseCall& call, const core::Unit& unit)
      : call_(call), unit_(unit), first_entry_(unit.request_index * call.problem.page_table.entries_per_request) {}

  __device__ __forceinline__ Lookup look_up(int key) const {
    const core::PageTable& table = call_.problem.page_table;
    const bool is_live = unit_.keys.sinks.contains(key) | unit_.keys.window.contains(key);
    return {{table.pages, first_entry_ + call_.page_size.quotient(key), is_live},
            is_live ? call_.page_size.remainder(key) : -1};
  }

  __device__ __forceinline__ FoundKey find(Lookup lookup) const {
    return {call_.problem.cache, {lookup.page.get(call_.problem.page_table.pages), lookup.row}, 1};
  }

 private:
  const DenseCall& call_;
  const core::Unit& unit_;
  const std::int64_t first_entry_;
};

template <>
class KeyFinder<SparseMlaParams> {
 public:
  struct Lookup {
    PendingIndex index;
    int list;
  };

  // The larger of the two caches', so that no weight grows past 1.
  __device__ __forceinline__ static float gain(const SparseMlaParams& call) {
    const auto& [main, extra] = call.problem.lists;
    return fmaxf(gain_of(main.cache), extra.top_k > 0 ? gain_of(extra.cache) : -core::kInf);
  }

  __device__ __forceinline__ KeyFinder(const SparseMlaParams& call, const core::Unit& unit)
      : problem_(call.problem),
        unit_(unit),
        main_count_(problem_.lists[0].count(query())),
        owner_(problem_.owner(query())) {
    const float both = gain(call);
    const auto share_of = [&](float own) { return own == both ? 1 : own * core::reciprocal(both); };
    main_share_ = share_of(gain_of(problem_.lists[0].cache));
    extra_share_ = share_of(gain_of(problem_.lists[1].cache));
  }

  __device__ __forceinline__ Lookup look_up(int key) const {
    const core::Range extra{problem_.extra_start(main_count_), unit_.keys.window.end};
    const int list = extra.contains(key) ? 1 : 0;
    const core::QueryIndices& indices = problem_.lists[list].indices;
    return {{indices.values, indices.first(query()) + (key - list * extra.begin), list == 1 || key < main_count_},
            list};
  }

  __device__ __forceinline__ FoundKey find(Lookup lookup) const {
    const core::KeyList& list = problem_.lists[lookup.list];
    return {list.cache, list.place(lookup.index.get(list.indices.values), owner_),
            lookup.list == 0 ? main_share_ : extra_share_};
  }

 private:
  __device__ __forceinline__ core::Query query() const { return {unit_.request_index, unit_.request.first_token}; }

  const core::SparseMlaProblem& problem_;
  const core::Unit& unit_;
  const int main_count_;
  const int owner_;
  float main_share_;
  float extra_share_;
};

}  // namespace latentia::gpu::latent_mma
