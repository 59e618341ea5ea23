// Builds the task list of one attention call.
#include "attention_plan.h"

#include <algorithm>

namespace splice {
namespace {

// Decodes are split only up to this many tasks, which bounds the memory of the partial results.
constexpr Index kMaxSplitTasks = 64;
constexpr Index kMinKeysPerSplit = 256;

}  // namespace

Index get_key_end(const Attention& p, Index request, Index token) {
  const Index index = p.query_starts[request] + token, seq_len = p.seq_lens[request];
  const Index causal_end = seq_len - (p.query_starts[request + 1] - index) + 1;
  return p.key_ends ? std::clamp<Index>(p.key_ends[index], causal_end, seq_len) : causal_end;
}

AttentionPlan plan_attention(const Attention& p, Index decode_rows, Index task_rows) {
  const Index num_kv_heads = p.cache.num_heads, group = p.num_q_heads / num_kv_heads;
  const auto get_query_len = [&](Index request) -> Index {
    return p.seq_lens[request] == 0 ? 0 : p.query_starts[request + 1] - p.query_starts[request];
  };
  Index num_active = 0;
  for (Index request = 0; request < p.num_reqs; ++request) num_active += get_query_len(request) > 0;

  AttentionPlan plan;
  for (Index request = 0; request < p.num_reqs; ++request) {
    const Index query_len = get_query_len(request), num_rows = query_len * group;
    if (num_rows == 0) continue;
    const Index seq_len = p.seq_lens[request], context = seq_len - query_len;
    const Index first_key = get_first_key(context, p.window), num_keys = seq_len - first_key;
    plan.work += 2 * num_kv_heads * num_rows * num_keys * p.cache.head_size;

    for (Index head = 0; head < num_kv_heads; ++head) {
      if (num_rows <= decode_rows) {
        const Index num_splits = std::clamp<Index>(
            num_keys / kMinKeysPerSplit, 1, ceil_div(kMaxSplitTasks, num_active * num_kv_heads));
        plan.has_splits |= num_splits > 1;
        for (Index split = 0; split < num_splits; ++split) {
          plan.decode.push_back(
              {request, head, 0, num_rows, first_key + num_keys * split / num_splits,
               first_key + num_keys * (split + 1) / num_splits, split, num_splits});
        }
        continue;
      }
      // Last rows first: they attend to the most keys, and ending on short tasks balances the load.
      for (Index row = (num_rows - 1) / task_rows * task_rows; row >= 0; row -= task_rows) {
        const Index end = std::min(row + task_rows, num_rows);
        Index key_end = 0;
        for (Index token = row / group; token * group < end; ++token) {
          key_end = std::max(key_end, get_key_end(p, request, token));
        }
        plan.prefill.push_back({request, head, row, end - row,
                                get_first_key(context + row / group, p.window), key_end, 0, 1});
      }
    }
  }
  return plan;
}

}  // namespace splice
