// Decode attention, for a few query rows. It vectorises along the head dimension, and reads keys
// and values directly from the cache, a tile of kDecodeKeys at a time.
#pragma once

#include "attention_view.h"

constexpr Index kDecodeRows = 2 * kLanes;
constexpr Index kDecodeKeys = 32;
// 3 rows x 4 vectors of accumulators and their operands just fit in 16 registers.
constexpr Index kDecodeTileRows = 3;

// The online softmax's state for each row: the running maximum score `row_max`, and relative to it
// the sum of the probabilities `row_sum` and the weighted sum of the values `acc`.
//
// `padded` is the head size rounded up to whole vectors, here and in the other attention files.
struct SoftmaxState {
  float *row_max, *row_sum, *acc;

  explicit SoftmaxState(float* memory)
      : row_max(memory), row_sum(memory + kDecodeRows), acc(memory + 2 * kDecodeRows) {}
  static Index get_floats(Index padded) { return kDecodeRows * (2 + padded); }
};

// Returns the scratch size of a decode task: a SoftmaxState, the queries and a tile of scores.
inline Index get_decode_floats(Index padded) {
  return SoftmaxState::get_floats(padded) + kDecodeRows * (padded + kDecodeKeys);
}

// Prefetches the next tile's cache entries, whose scattered blocks the hardware prefetcher cannot
// predict. The prefetches are interleaved with the current tile's arithmetic, in memory order, as
// four streams.
template <class T>
class TilePrefetcher {
 public:
  TilePrefetcher(const T* const* entries, Index entry_size)
      : entry_(entries), end_(entries + kSpacing), bytes_(entry_size * sizeof(T)) {}

  // Prefetches as much as the caller has read: `elements` from each of four entries.
  SPLICE_INLINE void issue_prefetches(Index elements) {
    for (Index i = 0; i < elements && entry_ != end_; i += kLineBytes / sizeof(T)) {
      SPLICE_UNROLL
      for (int stream = 0; stream < 4; ++stream) prefetch(entry_[stream * kSpacing], offset_);
      offset_ += kLineBytes;
      if (offset_ >= bytes_) {
        offset_ = 0;
        ++entry_;
      }
    }
  }

 private:
  static constexpr Index kSpacing = kDecodeKeys / 4;
  const T *const *entry_, *const *end_;
  Index bytes_, offset_ = 0;
};

// Writes the dot products of four keys with NumRows queries to `scores`.
template <int NumRows, class T>
SPLICE_INLINE void score_keys(const T* const* keys, const float* queries, Index dim, Index padded,
                              float* scores) {
  Vec acc[NumRows][4] = {};
  const auto add = [&](Index i, Index remaining) __attribute__((always_inline)) {
    SPLICE_UNROLL
    for (int key = 0; key < 4; ++key) {
      const Vec k = load(keys[key] + i, remaining);
      SPLICE_UNROLL
      for (int row = 0; row < NumRows; ++row) {
        acc[row][key] = fma(k, load(queries + row * padded + i), acc[row][key]);
      }
    }
  };
  if (dim < padded) add(padded - kLanes, dim % kLanes);
  for (Index i = 0; i + kLanes <= dim; i += kLanes) add(i, kLanes);
  SPLICE_UNROLL
  for (int row = 0; row < NumRows; ++row) {
    store_as(scores + row * kDecodeKeys,
             reduce_sum(acc[row][0], acc[row][1], acc[row][2], acc[row][3]));
  }
}

// Adds probs @ values to NumVecs vectors of NumRows rows of `acc`. The values are at `offset` in
// each of the `count` entries.
template <int NumRows, int NumVecs, class T>
SPLICE_INLINE void accumulate_tile(const T* const* entries, Index count, Index offset,
                                   Index remaining, const float* probs, float* acc, Index padded,
                                   TilePrefetcher<T>& next) {
  Vec tile[NumRows][NumVecs];
  SPLICE_UNROLL
  for (int row = 0; row < NumRows; ++row) {
    SPLICE_UNROLL
    for (int v = 0; v < NumVecs; ++v) tile[row][v] = load(acc + row * padded + v * kLanes);
  }
  for (Index key = 0; key < count; ++key) {
    if (key % 4 == 0) next.issue_prefetches(NumVecs * kLanes);
    SPLICE_UNROLL
    for (int v = 0; v < NumVecs; ++v) {
      const Vec value = load(entries[key] + offset + v * kLanes, remaining);
      SPLICE_UNROLL
      for (int row = 0; row < NumRows; ++row) {
        tile[row][v] = fma(splat(probs[row * kDecodeKeys + key]), value, tile[row][v]);
      }
    }
  }
  SPLICE_UNROLL
  for (int row = 0; row < NumRows; ++row) {
    SPLICE_UNROLL
    for (int v = 0; v < NumVecs; ++v) store(acc + row * padded + v * kLanes, tile[row][v]);
  }
}

// Computes Q @ K.T for NumRows queries and a tile's `count` keys.
template <int NumRows, class T>
void score_rows(const T* const* entries, Index count, const float* queries, Index dim,
                float* scores, TilePrefetcher<T>& __restrict next) {
  for (Index key = 0; key < count; key += 4) {
    next.issue_prefetches(dim);
    score_keys<NumRows>(entries + key, queries, dim, round_up(dim, kLanes), scores + key);
  }
}

// Adds P @ V to `acc` for NumRows rows and a tile's `count` values, at `offset` in their entries.
template <int NumRows, class T>
void accumulate_rows(const T* const* entries, Index count, const float* probs, Index dim,
                     Index offset, float* acc, TilePrefetcher<T>& __restrict next) {
  const Index padded = round_up(dim, kLanes);
  Index i = 0;
  for (; i + 4 * kLanes <= dim; i += 4 * kLanes) {
    accumulate_tile<NumRows, 4>(entries, count, offset + i, kLanes, probs, acc + i, padded, next);
  }
  for (; i < dim; i += kLanes) {
    accumulate_tile<NumRows, 1>(entries, count, offset + i, dim - i, probs, acc + i, padded, next);
  }
}

// One online softmax step for `row`: masks the scores outside [begin, end), replaces the scores
// with unnormalised probabilities, and rescales `state` if the maximum grew.
inline void update_softmax(float* scores, Index begin, Index end, float cap, SoftmaxState state,
                           Index row, Index padded) {
  begin = std::clamp<Index>(begin, 0, kDecodeKeys);
  end = std::clamp<Index>(end, begin, kDecodeKeys);
  if (cap != 0) {
    for (Index i = 0; i < end; i += kLanes) store(scores + i, cap_scores(load(scores + i), cap));
  }
  std::fill(scores, scores + begin, -kInfinity);
  std::fill(scores + end, scores + kDecodeKeys, -kInfinity);

  Vec maxima = splat(state.row_max[row]);
  for (Index i = 0; i < kDecodeKeys; i += kLanes) maxima = maximum(load(scores + i), maxima);
  const float new_max = reduce_max(maxima);
  if (new_max > state.row_max[row]) {
    const Vec rescale = exp(splat(state.row_max[row] - new_max));
    float* acc = state.acc + row * padded;
    for (Index i = 0; i < padded; i += kLanes) store(acc + i, load(acc + i) * rescale);
    state.row_sum[row] *= rescale[0];
    state.row_max[row] = new_max;
  }
  Vec sum{};
  for (Index i = 0; i < kDecodeKeys; i += kLanes) {
    const Vec probs = exp(load(scores + i) - new_max);
    store(scores + i, probs);
    sum += probs;
  }
  state.row_sum[row] += reduce_sum(sum);
}

// Computes the SoftmaxState of the task's rows over the task's keys.
template <class T>
void attend_decode(const Attention& p, const AttentionTask& task, SoftmaxState state,
                   float* scratch) {
  static constexpr decltype(&score_rows<1, T>) kScore[] = {score_rows<1, T>, score_rows<2, T>,
                                                           score_rows<3, T>};
  static constexpr decltype(&accumulate_rows<1, T>) kAccumulate[] = {
      accumulate_rows<1, T>, accumulate_rows<2, T>, accumulate_rows<3, T>};
  const TaskView<T> view(p, task);
  const Index dim = p.cache.head_size, padded = round_up(dim, kLanes), num_rows = task.num_rows;
  const Index value_offset = p.cache.get_value_offset();
  float *queries = scratch, *scores = queries + num_rows * padded;
  Index row_begins[kDecodeRows], row_ends[kDecodeRows];
  for (Index row = 0; row < num_rows; ++row) {
    view.load_query(row, queries + row * padded);
    row_begins[row] = view.get_row_begin(row);
    row_ends[row] = view.get_row_end(row);
  }
  std::fill_n(state.row_max, num_rows, kInitialMax);
  std::fill_n(state.row_sum, num_rows, 0.0f);
  std::fill_n(state.acc, num_rows * padded, 0.0f);

  for (Index first = task.key_begin; first < task.key_end; first += kDecodeKeys) {
    // This tile and the next. Indices past the last key repeat the first entry.
    const T* entries[2 * kDecodeKeys];
    const Index num_entries = std::min(2 * kDecodeKeys, task.key_end - first);
    const Index count = std::min(kDecodeKeys, num_entries);
    view.get_entries(first, num_entries, entries);
    std::fill(entries + num_entries, entries + 2 * kDecodeKeys, entries[0]);
    TilePrefetcher<T> next(entries + kDecodeKeys, value_offset + dim);

    for (Index row = 0, height; row < num_rows; row += height) {
      // A row must not multiply the values of later tokens: 0 * NaN is NaN. Rows that do not attend
      // to the whole tile therefore run one at a time, each with its own key count.
      const Index num_visible = std::clamp<Index>(row_ends[row] - first, 0, count);
      height = num_visible < count ? 1
               : ceil_div(num_rows - row, ceil_div(num_rows - row, kDecodeTileRows));
      kScore[height - 1](entries, count, queries + row * padded, dim, scores, next);
      for (Index i = 0; i < height; ++i) {
        const Index end = std::min(row_ends[row + i] - first, count);
        update_softmax(scores + i * kDecodeKeys, row_begins[row + i] - first, end, p.soft_cap,
                       state, row + i, padded);
      }
      kAccumulate[height - 1](entries, num_visible, scores, dim, value_offset,
                              state.acc + row * padded, next);
    }
  }
}

// Merges the consecutive `states` of a task's splits, normalises, and writes the output rows.
template <class T>
void merge_splits(const Attention& p, const AttentionTask& task, float* states) {
  const TaskView<T> view(p, task);
  const Index padded = round_up(p.cache.head_size, kLanes);
  const SoftmaxState merged(states);
  for (Index row = 0; row < task.num_rows; ++row) {
    float* acc = merged.acc + row * padded;
    for (Index index = 1; index < task.num_splits; ++index) {
      const SoftmaxState split(states + index * SoftmaxState::get_floats(padded));
      const float new_max = std::max(merged.row_max[row], split.row_max[row]);
      const Vec rescale = exp(splat(merged.row_max[row] - new_max));
      const Vec scale = exp(splat(split.row_max[row] - new_max));
      for (Index i = 0; i < padded; i += kLanes) {
        store(acc + i, fma(load(acc + i), rescale, load(split.acc + row * padded + i) * scale));
      }
      merged.row_sum[row] = merged.row_sum[row] * rescale[0] + split.row_sum[row] * scale[0];
      merged.row_max[row] = new_max;
    }
    view.store_output(row, acc, merged.row_max[row], merged.row_sum[row]);
  }
}
