// The order in which a unit's parts are merged, which is what makes results batch invariant.
//
// The leaves of a unit are merged as a binary tree: 0 with 1, 2 with 3, then those pairs, and so on. A team folds the
// largest whole subtrees of its own leaves, and the merge kernel finishes the same tree. So the bits depend on the
// leaves alone, and not on where the schedule cut between them.
#pragma once

#include <bit>

#include "core/portable.h"

namespace latentia::core {

LATENTIA_HD int count_ones(unsigned bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return std::popcount(bits);
#endif
}

LATENTIA_HD int highest_one(unsigned bits) {
#ifdef __CUDA_ARCH__
  return 1 << (31 - __clz(bits));
#else
  return static_cast<int>(std::bit_floor(bits));
#endif
}

// The largest subtree that starts at owned.begin and lies within `owned`, in a tree of `leaves` leaves.
LATENTIA_HD Range first_subtree(Range owned, int leaves) {
  const int aligned = owned.begin == 0 ? leaves : owned.begin & -owned.begin;
  // The subtrees at the tree's right edge need not be full.
  const int fits = owned.end == leaves ? owned.size() : highest_one(owned.size());
  return {owned.begin, owned.begin + smaller(aligned, fits)};
}

// The subtree that holds `leaf`, of those into which `owned` falls.
LATENTIA_HD Range subtree_of(int leaf, Range owned, int leaves) {
  Range subtree = first_subtree(owned, leaves);
  while (subtree.end <= leaf) subtree = first_subtree({subtree.end, owned.end}, leaves);
  return subtree;
}

// Folding a subtree from left to right keeps a stack of results, one for each set bit of the count of leaves done.
// This is how many of them the result of `leaf` absorbs, from the top down, before it is pushed itself.
LATENTIA_HD int merges_after(int leaf, Range subtree) {
  const int done = leaf - subtree.begin;
  return count_ones(leaf + 1 == subtree.end ? done : done & ~(done + 1));
}

// The most results that a team holds at once: the subtrees that end one unit, and those that begin another.
LATENTIA_HD constexpr int max_held_results(int max_leaves_log2) { return 2 * larger(max_leaves_log2, 1); }

}  // namespace latentia::core
