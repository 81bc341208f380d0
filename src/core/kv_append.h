// Writing new keys and values into a cache, as the runtime hands it to a back end.
#pragma once

#include <cstdint>

#include "core/arrays.h"
#include "core/divisor.h"
#include "core/kv_cache.h"
#include "core/paging.h"
#include "core/portable.h"
#include "core/rope.h"
#include "core/tokens.h"

namespace latentia::core {

struct NewToken {
  Query source;
  int request = 0;   // its row of the page table and of the scales
  int position = 0;  // within the request; 0 for a token that goes to a slot
  KeyPlace place;    // not live for padding. A page that comes from the table may lie outside the cache
};

// Tokens are numbered from 0 across the batch. cache.heads times the two widths is at most kMaxTokens.
struct KvAppend {
  Rows keys;
  Rows values;
  Dtype dtype = Dtype::kBfloat16;  // of both; the cache's, unless that holds e4m3 codes
  KvCache cache;

  // The tokens go to slots, or else they are the last of their request's length.
  QueryIndices slots;
  Indices kv_lengths;
  Indices q_offsets;     // optional, with kv_lengths: without it every request has q_len tokens
  PageTable page_table;  // its pages are optional, as in AttentionProblem
  Divisor page_size;     // the cache's, with a page table
  // Optional, without q_offsets. kv_lengths then leaves the new tokens out, and this receives the lengths with them.
  std::int32_t* new_lengths = nullptr;

  Rope rope;
  QueryIndices positions;  // of the rotation; optional with kv_lengths

  Divisor q_len;  // the token dimension of the tensors, or 1 if that is 0
  int batch = 0;
  int tokens = 0;

  LATENTIA_HD Query source(int index) const { return {q_len.quotient(index), q_len.remainder(index)}; }

  // It is safe to use whatever the index tensors hold: a bad slot, length or offset makes padding.
  LATENTIA_HD NewToken token(int index) const { return slots.values ? in_slot(source(index)) : at_end(source(index)); }

  LATENTIA_HD bool is_written(const NewToken& token) const {
    return token.place.is_live() && cache.has_page(token.place.page);
  }

  // Call it for every token, written or not.
  LATENTIA_HD void write_new_length(int index) const {
    const Query first = source(index);
    if (new_lengths != nullptr && first.token == 0) new_lengths[first.request] = length_of(first.request);
  }

  // It may lie outside the tables.
  LATENTIA_HD int rope_position(const NewToken& token) const {
    return positions.values ? positions.values.saturated(positions.first(token.source)) : token.position;
  }

 private:
  // With the new tokens. One that was out of range stays so.
  LATENTIA_HD int length_of(int request) const {
    const int given = kv_lengths.saturated(request);
    return new_lengths == nullptr || given < 0 ? given : smaller(given, INT32_MAX - q_len.value()) + q_len.value();
  }

  LATENTIA_HD NewToken in_slot(Query source) const {
    const std::int64_t slot = slots.values[slots.first(source)];
    if (slot < 0 || slot >= std::int64_t{cache.pages} * cache.page_size) return {source};
    return {source,
            source.request,
            0,
            {static_cast<int>(slot / cache.page_size), static_cast<int>(slot % cache.page_size)}};
  }

  LATENTIA_HD NewToken at_end(Query source) const {
    const int request = q_offsets ? request_with(source.token, q_offsets, batch) : source.request;
    const Range all{0, q_len.value()};
    const Range own = q_offsets ? Range{q_offsets.saturated(request), q_offsets.saturated(request + 1)} : all;
    const int length = length_of(request);
    if (!all.covers(own) || source.token < own.begin || source.token >= own.end) return {source};
    // A length that is short of the request's tokens, such as the 0 of a padding request, leaves out the first ones.
    const int from_end = own.end - source.token;
    if (length < from_end || length > page_table.capacity) return {source};
    const int position = length - from_end;
    return {source, request, position,
            page_table.pages ? page_table.place(request, position, page_size) : KeyPlace{request, position}};
  }
};

}  // namespace latentia::core
