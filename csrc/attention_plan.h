// Partitions a batch's attention into independent tasks. The partition does not depend on the
// number of threads, so neither do the results.
#pragma once

#include <vector>

#include "problems.h"

namespace splice {

// Rows [first_row, first_row + num_rows) of one request and KV head, over keys [key_begin,
// key_end).
//
// A row is one token's query for one head. Within a request and a KV head, rows are ordered by
// token, and then by head in the group.
struct AttentionTask {
  Index request, kv_head;
  Index first_row, num_rows;
  Index key_begin, key_end;
  // Split-KV: a long sequence with few rows is divided along its keys into `num_splits` consecutive
  // tasks, whose partial results are merged afterwards.
  Index split, num_splits;
};

// The tasks of one call, by kernel.
struct AttentionPlan {
  std::vector<AttentionTask> decode;  // Of requests with too few rows to fill a vector.
  std::vector<AttentionTask> prefill;
  bool has_splits = false;
  Index work = 0;  // The approximate number of multiply-adds.
};

// Returns the exclusive end of the keys that the request's query token `token` attends to.
Index get_key_end(const Attention& problem, Index request, Index token);

// Returns decode tasks for each request with at most `decode_rows` rows per KV head, and prefill
// tasks of at most `task_rows` rows for the others.
AttentionPlan plan_attention(const Attention& problem, Index decode_rows, Index task_rows);

}  // namespace splice
