// The order in which a unit's parts are merged, which is what makes results batch invariant.
//
// The leaves of a unit are merged as a binary tree: 0 with 1, 2 with 3, then those pairs, and so on. A team folds the
// largest whole subtrees of its own leaves, and the merge kernel finishes the same tree. So the bits depend on the
// leaves alone, and not on where the schedule cut between them.
#pragma once

#include "core/portable.h"

namespace latentia::core {

// The largest subtree that starts at owned.begin and lies within `owned`, in a tree of `leaves` leaves.
LATENTIA_HD constexpr Range first_subtree(Range owned, int leaves) {
  int size = 1;
  while (owned.begin + size < leaves && (owned.begin & size) == 0 &&
         smaller(owned.begin + 2 * size, leaves) <= owned.end) {
    size *= 2;
  }
  return {owned.begin, smaller(owned.begin + size, leaves)};
}

// The subtree that holds `leaf`, of those into which `owned` falls.
LATENTIA_HD constexpr Range subtree_of(int leaf, Range owned, int leaves) {
  Range subtree = first_subtree(owned, leaves);
  while (subtree.end <= leaf) subtree = first_subtree({subtree.end, owned.end}, leaves);
  return subtree;
}

// Folding a subtree from left to right keeps a stack of results, one for each set bit of the count of leaves done.
// This is how many of them the result of `leaf` absorbs, from the top down, before it is pushed itself.
LATENTIA_HD constexpr int merges_after(int leaf, Range subtree) {
  const bool last = leaf + 1 == subtree.end;
  int merges = 0;
  for (int done = leaf - subtree.begin; done != 0 && (last || done % 2 == 1); done /= 2) merges += done % 2;
  return merges;
}

// The most results that a team holds at once: the subtrees that end one unit, and those that begin another.
LATENTIA_HD constexpr int max_held_results(int max_leaves_log2) { return 2 * larger(max_leaves_log2, 1); }

}  // namespace latentia::core
