// The addressing of one attention task's queries, keys, values and outputs.
#pragma once

#include "vector_math.h"

// The running maximum starts finite, so that a row with every key masked so far computes exp(-inf)
// rather than exp(-inf + inf).
constexpr float kInitialMax = std::numeric_limits<float>::lowest();

// Applies the soft cap: cap * tanh(scores / cap).
SPLICE_INLINE Vec cap_scores(Vec scores, float cap) { return tanh(scores * (1.0f / cap)) * cap; }

// Maps a task's row and key indices to addresses.
template <class T>
class TaskView {
 public:
  TaskView(const Attention& problem, const AttentionTask& task)
      : p_(problem),
        task_(task),
        group_(problem.num_q_heads / problem.cache.num_heads),
        first_token_(problem.query_starts[task.request]),
        context_(problem.seq_lens[task.request] -
                 (problem.query_starts[task.request + 1] - first_token_)) {}

  // The row attends to the keys at positions [get_row_begin(row), get_row_end(row)).
  Index get_row_begin(Index row) const {
    return get_first_key(context_ + get_token(row), p_.window);
  }
  Index get_row_end(Index row) const { return get_key_end(p_, task_.request, get_token(row)); }

  // Writes the row's query to `target` as float32, scaled and zero-padded to whole vectors.
  void load_query(Index row, float* target) const {
    const Index dim = p_.cache.head_size;
    const T* query = get_row<T>(p_.query, first_token_ + get_token(row)) + get_head(row) * dim;
    for (Index i = 0; i < dim; i += kLanes) store(target + i, load(query + i, dim - i) * p_.scale);
  }

  // Writes the row's output from its final softmax state. A sink adds only to the denominator.
  void store_output(Index row, const float* acc, float row_max, float row_sum) const {
    const Index dim = p_.cache.head_size, head = get_head(row);
    if (p_.sinks) row_sum += exp(load(static_cast<const T*>(p_.sinks) + head, 1) - row_max)[0];
    T* out = static_cast<T*>(p_.out) + (first_token_ + get_token(row)) * p_.out_stride;
    store_row(acc, 1.0f / row_sum, dim, out + head * dim);
  }

  // Writes the addresses of `count` cache entries, from position `first` on, to `entries`.
  void get_entries(Index first, Index count, const T** entries) const {
    const KvCache& cache = p_.cache;
    const T* base = static_cast<const T*>(cache.data) + task_.kv_head * cache.head_stride;
    const std::int32_t* block =
        p_.block_table + task_.request * p_.table_stride + first / cache.block_size;
    for (Index i = 0, offset = first % cache.block_size; i < count; ++block, offset = 0) {
      const T* block_data = base + *block * cache.block_stride;
      for (; offset < cache.block_size && i < count; ++offset, ++i) {
        entries[i] = block_data + offset * cache.token_stride;
      }
    }
  }

 private:
  Index get_token(Index i) const { return (task_.first_row + i) / group_; }
  Index get_head(Index i) const { return task_.kv_head * group_ + (task_.first_row + i) % group_; }

  const Attention& p_;
  const AttentionTask& task_;
  Index group_, first_token_, context_;
};
