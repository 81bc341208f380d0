// What the merge of splits must know when this thread is launching a call's paths side by side. Its blocks start early,
// and would wait on the multiprocessors that the other path needs.
#pragma once

#include <optional>

#include "cuda/merge/partials.h"

namespace latentia::gpu {

// The paths are on two streams, so it must not start early.
inline thread_local bool is_forked = false;

// While one of these lives, the merge is left in `held` instead of being launched.
class MergeHolder {
 public:
  explicit MergeHolder(std::optional<SplitMerge>& held) { held_ = &held; }
  MergeHolder(const MergeHolder&) = delete;
  MergeHolder& operator=(const MergeHolder&) = delete;
  ~MergeHolder() { held_ = nullptr; }

  static bool takes(const SplitMerge& merge) {
    if (held_ != nullptr) *held_ = merge;
    return held_ != nullptr;
  }

 private:
  static inline thread_local std::optional<SplitMerge>* held_ = nullptr;
};

}  // namespace latentia::gpu
