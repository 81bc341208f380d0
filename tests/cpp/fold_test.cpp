// Folds leaves as the GPU kernels do, but into expressions such as "((0 1) 2)": equal expressions give equal bits.
#include "core/fold.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "draws.h"

namespace latentia::core {
namespace {

constexpr int kMostLeavesLog2 = 7;
constexpr int kMostLeaves = 1 << kMostLeavesLog2;

// An empty operand has no keys, and merging it changes no bit.
std::string merged(const std::string& left, const std::string& right) {
  return left.empty() || right.empty() ? left + right : "(" + left + " " + right + ")";
}

std::string binary_tree(std::vector<std::string> parts) {
  for (std::size_t distance = 1; distance < parts.size(); distance *= 2) {
    for (std::size_t i = 0; i + distance < parts.size(); i += 2 * distance) {
      parts[i] = merged(parts[i], parts[i + distance]);
    }
  }
  return parts.front();
}

std::string tree_of(int leaves) {
  std::vector<std::string> parts(leaves);
  for (int leaf = 0; leaf < leaves; ++leaf) parts[leaf] = std::to_string(leaf);
  return binary_tree(parts);
}

struct Folded {
  std::vector<std::string> stack;
  int most_held = 0;
};

// What one team does, as in Accumulator::retire.
Folded fold(Range owned, int leaves) {
  Folded folded;
  for (int leaf = owned.begin; leaf < owned.end; ++leaf) {
    std::string result = std::to_string(leaf);
    for (int merges = merges_after(leaf, subtree_of(leaf, owned, leaves)); merges > 0; --merges) {
      result = merged(folded.stack.at(folded.stack.size() - 1), result);
      folded.stack.pop_back();
    }
    folded.stack.push_back(std::move(result));
    folded.most_held = std::max(folded.most_held, static_cast<int>(folded.stack.size()));
  }
  return folded;
}

// A team begins at each cut. Their results are placed as in Listing::fill, without the levels below every cut.
void check_cuts(const std::set<int>& cuts, int leaves) {
  SCOPED_TRACE(testing::Message() << leaves << " leaves, cut at " << testing::PrintToString(cuts));
  unsigned cut_bits = kMostLeaves;
  for (const int cut : cuts) cut_bits |= cut;
  const int folded_levels = std::countr_zero(cut_bits);
  std::vector<std::string> parts(((leaves - 1) >> folded_levels) + 1);
  for (int begin = 0; begin < leaves;) {
    const auto next_cut = cuts.upper_bound(begin);
    const Range owned{begin, next_cut == cuts.end() ? leaves : *next_cut};
    for (const std::string& result : fold(owned, leaves).stack) {
      parts.at(begin >> folded_levels) = result;
      begin = first_subtree({begin, owned.end}, leaves).end;
    }
    ASSERT_EQ(begin, owned.end) << "a team must leave one result for each subtree";
  }
  ASSERT_EQ(binary_tree(parts), tree_of(leaves));
}

TEST(Fold, OneTeamFoldsTheBinaryTree) {
  EXPECT_EQ(fold({0, 7}, 7).stack, std::vector<std::string>{"(((0 1) (2 3)) ((4 5) 6))"});
  for (int leaves = 1; leaves <= kMostLeaves; ++leaves) {
    ASSERT_EQ(fold({0, leaves}, leaves).stack, std::vector{tree_of(leaves)});
  }
}

TEST(Fold, TeamLeavesItsLargestWholeSubtrees) {
  EXPECT_EQ(fold({1, 11}, 16).stack, (std::vector<std::string>{"1", "(2 3)", "((4 5) (6 7))", "(8 9)", "10"}));
  EXPECT_EQ(fold({3, 7}, 7).stack, (std::vector<std::string>{"3", "((4 5) 6)"}));
}

TEST(Fold, EveryCutOfASmallTreeGivesTheSameExpression) {
  for (int leaves = 1; leaves <= 12; ++leaves) {
    for (int choice = 0; choice < 1 << leaves && !HasFailure(); choice += 2) {
      std::set<int> cuts;
      for (int leaf = 1; leaf < leaves; ++leaf) {
        if ((choice >> leaf) % 2 == 1) cuts.insert(leaf);
      }
      check_cuts(cuts, leaves);
    }
  }
}

TEST(Fold, RandomCutsOfALargeTreeGiveTheSameExpression) {
  for_each_seed(2000, [](Draws& draws) {
    const int leaves = draws.between(1, kMostLeaves);
    const int grain = draws.one_of({1, 1, 2, 4, 16});
    std::set<int> cuts;
    for (int count = 1 + draws.any_size_to(leaves); count > 0; --count) {
      cuts.insert(draws.between(0, leaves - 1) / grain * grain);
    }
    check_cuts(cuts, leaves);
  });
}

// A team either stays within one unit, or keeps the end of one while it folds others from their first leaf.
TEST(Fold, StackNeverExceedsItsSlots) {
  int most_kept = 0;
  int most_from_start = 0;
  int most_within = 0;
  for (int leaves = 1; leaves <= kMostLeaves; ++leaves) {
    for (int begin = 0; begin < leaves; ++begin) {
      // Every range of a tree that ends before its last leaf is also a range of the next full tree.
      const bool is_full = std::has_single_bit(static_cast<unsigned>(leaves));
      for (int end = is_full ? begin + 1 : leaves; end <= leaves; ++end) {
        const Folded folded = fold({begin, end}, leaves);
        most_within = std::max(most_within, folded.most_held);
        if (begin == 0) most_from_start = std::max(most_from_start, folded.most_held);
        if (end == leaves) most_kept = std::max(most_kept, static_cast<int>(folded.stack.size()));
      }
    }
    const int slots = max_held_results(static_cast<int>(std::bit_width(leaves - 1U)));
    ASSERT_LE(std::max(most_within, most_kept + most_from_start), slots) << leaves << " leaves";
  }
}

}  // namespace
}  // namespace latentia::core
