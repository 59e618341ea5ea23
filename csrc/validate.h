// Bounds checks on the indices that kernels read from memory. They run before anything is written.
#pragma once

#include "problems.h"

namespace splice {

// Accepts a problem that has no index operands.
template <class Problem>
Status validate(const Problem&) {
  return Status::kOk;
}

// Checks that each of input_order is a column of x.
inline Status validate(const Int4Linear& p) {
  bool is_outside = false;
  for (Index i = 0; p.input_order && i < p.weight_k; ++i) {
    is_outside |= p.input_order[i] < 0 || p.input_order[i] >= p.k;
  }
  return is_outside ? Status::kBadColumn : Status::kOk;
}

// Checks that each of topk_ids is an expert.
inline Status validate(const Moe& p) {
  for (Index i = 0; i < p.m * p.top_k; ++i) {
    if (p.topk_ids[i] < -1 || p.topk_ids[i] >= p.num_experts) return Status::kBadExpert;
  }
  return Status::kOk;
}

// Checks that no slot is past the last adapter.
inline Status validate(const LoraProduct& p) {
  for (Index token = 0; token < p.m; ++token) {
    if (p.slots[token] >= p.num_slots) return Status::kBadAdapter;
  }
  return Status::kOk;
}

// Checks that no slot is past the end of the cache.
inline Status validate(const KvWrite& p) {
  for (Index token = 0; token < p.num_slots; ++token) {
    if (p.slot_mapping[token] >= p.cache.num_blocks * p.cache.block_size) return Status::kBadSlot;
  }
  return Status::kOk;
}

// Checks that each position is a row of the cos and sin tables, then checks the slots.
inline Status validate(const RopeKvWrite& p) {
  for (Index token = 0; token < p.num_tokens; ++token) {
    const Index row = p.positions ? p.positions[token] : token;
    if (row < 0 || row >= p.table_rows) return Status::kBadPosition;
  }
  return validate(p.write);
}

// Checks each request's query range, its length, and the block ids that will be read.
inline Status validate(const Attention& p) {
  const Index block_size = p.cache.block_size;
  for (Index request = 0; request < p.num_reqs; ++request) {
    const Index begin = p.query_starts[request], end = p.query_starts[request + 1];
    if (begin < 0 || end < begin || end > p.num_tokens) return Status::kBadLengths;
    const Index seq_len = p.seq_lens[request];
    if (begin == end || seq_len == 0) continue;
    if (seq_len < end - begin || seq_len > p.table_width * block_size) return Status::kBadLengths;

    // Entries before the window are never read, and their blocks may have been freed.
    const Index first = get_first_key(seq_len - (end - begin), p.window) / block_size;
    const std::int32_t* blocks = p.block_table + request * p.table_stride;
    for (Index entry = first; entry * block_size < seq_len; ++entry) {
      if (blocks[entry] < 0 || blocks[entry] >= p.cache.num_blocks) return Status::kBadBlock;
    }
  }
  return Status::kOk;
}

// Checks each request's query range and state block.
inline Status validate(const GatedDelta& p) {
  for (Index request = 0; request < p.num_reqs; ++request) {
    const Index begin = p.query_starts[request], end = p.query_starts[request + 1];
    if (begin < 0 || end < begin || end > p.num_tokens) return Status::kBadLengths;
    const Index block = p.state_indices[request];
    if (block < 0 || block >= p.num_blocks) return Status::kBadBlock;
  }
  return Status::kOk;
}

// Checks that each position is a row of the table, and that no slot is past the end of the caches.
inline Status validate(const LatentRopeKvWrite& p) {
  for (Index token = 0; token < p.num_tokens; ++token) {
    if (p.positions[token] < 0 || p.positions[token] >= p.table_rows) return Status::kBadPosition;
  }
  const bool is_same_paging =
      p.latents.num_blocks == p.keys.num_blocks && p.latents.block_size == p.keys.block_size;
  if (!is_same_paging) return Status::kBadSlot;
  return validate(KvWrite{{}, {}, p.keys, p.slot_mapping, p.num_slots});
}

// Checks the batch as for any attention.
inline Status validate(const LatentAttention& p) { return validate(p.attention); }

}  // namespace splice
