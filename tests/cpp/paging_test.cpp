// Addresses and indices that do not fit 32 bits.
#include "core/paging.h"

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/arrays.h"

namespace latentia::core {
namespace {

constexpr std::int64_t kRowBytes = 1152;
constexpr std::int64_t kTwoTo32 = std::int64_t{1} << 32;

// Addresses alone matter here, so the offset is taken between integers and needs no pool of that size.
std::uintptr_t offset(const std::byte* address, const std::byte* base) {
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(base);
}

TEST(Paging, OffsetsPassFourGibibytes) {
  std::byte base{};
  const PagedRows rows{.data = &base, .page_stride = 64 * kRowBytes, .row_stride = kRowBytes, .width = 512};
  for (const int page : {0, 29127, 29128, 58254, 58255, 116509, INT32_MAX}) {
    EXPECT_EQ(offset(rows.at(page, 63), &base), (std::int64_t{page} * 64 + 63) * kRowBytes);
  }
  const Rows queries{.data = &base, .request_stride = kTwoTo32, .token_stride = 128 * kRowBytes, .head_stride = 2};
  EXPECT_EQ(offset(queries.at(3, 65536, 5), &base), 3 * kTwoTo32 + kRowBytes * 128 * 65536 + 10);
}

TEST(Paging, CacheKnowsItsPagesAndSlots) {
  const PagedCache cache{.latent = {}, .rope = {}, .pages = 1 << 26, .page_size = 256};
  EXPECT_EQ(cache.slots(), 4 * kTwoTo32);
  EXPECT_TRUE(cache.has_page(0));
  EXPECT_TRUE(cache.has_page(cache.pages - 1));
  EXPECT_FALSE(cache.has_page(-1));
  EXPECT_FALSE(cache.has_page(cache.pages));
}

TEST(Paging, TableRowsMayBePadded) {
  const std::array<std::int32_t, 6> narrow{7, 8, -1, 9, 4, -1};
  const std::array<std::int64_t, 6> wide{7, 8, -1, 9, 4, -1};
  for (const Indices pages : {Indices{narrow.data(), false}, Indices{wide.data(), true}}) {
    const PageTable table{.pages = pages, .entries_per_request = 3, .capacity = 2};
    EXPECT_EQ(table.page(0, 1), 8);
    EXPECT_EQ(table.page(1, 0), 9);
    EXPECT_EQ(table.page(1, 1), 4);
  }
}

TEST(Paging, WidePageNumbersDoNotWrapIntoTheCache) {
  const std::array<std::int64_t, 4> pages{kTwoTo32 + 1, -kTwoTo32 + 1, INT64_MAX, INT64_MIN};
  const PageTable table{.pages = {pages.data(), true}, .entries_per_request = 4, .capacity = 4};
  const PagedCache cache{.latent = {}, .rope = {}, .pages = INT32_MAX};
  for (int entry = 0; entry < 4; ++entry) {
    EXPECT_FALSE(cache.has_page(table.page(0, entry)));
    EXPECT_EQ(table.pages[entry], pages[entry]);
  }
}

}  // namespace
}  // namespace latentia::core
