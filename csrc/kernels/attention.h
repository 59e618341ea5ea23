// Grouped-query attention over a paged cache.
#pragma once

#include "attention_decode.h"
#include "attention_prefill.h"

// Zeroes the output of the tokens that belong to no request, or to one with a seq_len of 0.
template <class T>
void zero_padding(const Attention& p) {
  Index token = 0;
  const auto zero_until = [&](Index end) {
    for (; token < end; ++token) {
      std::fill_n(static_cast<T*>(p.out) + token * p.out_stride, p.num_q_heads * p.cache.head_size,
                  T{});
    }
  };
  for (Index request = 0; request < p.num_reqs; ++request) {
    if (p.seq_lens[request] == 0) continue;
    zero_until(p.query_starts[request]);
    token = p.query_starts[request + 1];
  }
  zero_until(p.num_tokens);
}

// Runs the prefill and decode tasks in parallel, then merges the decodes that were split.
template <class T>
void attention(const Attention& p, int num_threads) {
  zero_padding<T>(p);
  const AttentionPlan plan = plan_attention(p, kDecodeRows, kPrefillRows);
  const Index num_prefills = plan.prefill.size(), num_decodes = plan.decode.size();
  const Index padded = round_up(p.cache.head_size, kLanes);
  const Index state_floats = SoftmaxState::get_floats(padded);
  float* states = plan.has_splits ? get_shared_scratch(num_decodes * state_floats) : nullptr;

  const Index scratch_floats = std::max(get_prefill_floats(padded), get_decode_floats(padded));
  num_threads = limit_threads(2 * plan.work, num_threads);
  const Index num_tasks = num_prefills + num_decodes;
  for_each_task(num_threads, num_tasks, scratch_floats, [&](Index i, float* scratch) {
    if (i < num_prefills) return attend_prefill<T>(p, plan.prefill[i], scratch);
    const AttentionTask& task = plan.decode[i - num_prefills];
    float* state = task.num_splits > 1 ? states + (i - num_prefills) * state_floats : scratch;
    attend_decode<T>(p, task, SoftmaxState(state), scratch + state_floats);
    if (task.num_splits == 1) merge_splits<T>(p, task, state);
  });

  for (Index i = 0; i < num_decodes; ++i) {
    const AttentionTask& task = plan.decode[i];
    if (task.num_splits > 1 && task.split == 0) merge_splits<T>(p, task, states + i * state_floats);
  }
}
