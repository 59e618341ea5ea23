// Prefill attention, for many query rows. Each lane holds one query, so both matrix products use
// the panel microkernel and the softmax needs no reduction across lanes.
#pragma once

#include "attention_view.h"
#include "panel.h"

// The rows of a task, which share one conversion of each key and value tile to float32.
constexpr Index kPrefillRows = 128;
constexpr Index kPrefillKeys = 8 * kTileRows;

// kPanel queries, one per column, with the online softmax's state of each: see SoftmaxState.
struct QueryPanel {
  float *row_max, *row_sum, *queries, *acc;

  QueryPanel(float* memory, Index padded)
      : row_max(memory), row_sum(row_max + kPanel), queries(row_sum + kPanel),
        acc(queries + padded * kPanel) {}
  static Index get_floats(Index padded) { return kPanel * (2 + 2 * padded); }
};

// Returns the stride of a converted key and value. It is an odd number of cache lines, so that a
// column of the tile maps to different cache sets.
inline Index get_entry_stride(Index padded) { return round_up(2 * padded, 32) + 16; }

// Returns the scratch size of a prefill task: query panels, a KV tile, scores and a transpose
// buffer.
inline Index get_prefill_floats(Index padded) {
  return kPrefillRows / kPanel * QueryPanel::get_floats(padded) +
         kPrefillKeys * (get_entry_stride(padded) + kPanel) + kPanel * padded;
}

// out (+)= matrix @ panel, for NumRows rows of `matrix` and an inner dimension of `k`.
template <int NumRows>
SPLICE_INLINE void multiply_tile(const float* matrix, Index row_stride, Index column_stride,
                                 const float* panel, Index k, float* out, bool accumulate) {
  PanelTile<NumRows, 2> tile;
  tile.load_acc(out, accumulate);
  _Pragma("GCC unroll 2")
  for (Index i = 0; i < k; ++i) {
    tile.add_outer(matrix + i * column_stride, row_stride, panel + i * kPanel);
  }
  tile.store_acc(out);
}

// out (+)= matrix @ panel, for `rows` rounded up to an even number.
SPLICE_INLINE void multiply_panel(const float* matrix, Index rows, Index row_stride,
                                  Index column_stride, const float* panel, Index k, float* out,
                                  bool accumulate) {
  for (Index row = 0; row < rows; row += kTileRows) {
    const float* source = matrix + row * row_stride;
    float* target = out + row * kPanel;
    if (rows - row > 4) {
      multiply_tile<kTileRows>(source, row_stride, column_stride, panel, k, target, accumulate);
    } else if (rows - row > 2) {
      multiply_tile<4>(source, row_stride, column_stride, panel, k, target, accumulate);
    } else {
      multiply_tile<2>(source, row_stride, column_stride, panel, k, target, accumulate);
    }
  }
}

// Sets to -inf each column's scores of the keys outside [begins[column], ends[column]). The `count`
// keys start at position `first`.
inline void mask_scores(float* scores, Index first, Index count, const std::int32_t* begins,
                        const std::int32_t* ends) {
  for (Index key = 0; key < count; ++key) {
    const std::uint32_t position = first + key;
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      // Unsigned, so that a key before `begin` has an offset above any length.
      const VecU32 begin = load_as<VecU32>(begins + lane), end = load_as<VecU32>(ends + lane);
      float* score = scores + key * kPanel + lane;
      store(score, position - begin < end - begin ? load(score) : splat(-kInfinity));
    }
  }
}

// If the value of a tile's `entry` is not finite, zeroes it and makes the key NaN instead. The mask
// overwrites a NaN score, but a probability of 0 does not cancel a NaN value. Earlier tokens, whose
// blocks the prefix cache shares with other requests, then stay finite, and rows that attend to the
// entry get NaN.
inline void move_non_finite_to_key(float* entry, Index padded) {
  Vec products{};
  for (Index i = 0; i < padded; i += kLanes) products += load(entry + padded + i) * 0.0f;
  if (reduce_sum(products) == 0) return;
  entry[0] = std::numeric_limits<float>::quiet_NaN();
  std::fill_n(entry + padded, padded, 0.0f);
}

// One online softmax step for a panel: replaces the scores of `count` keys with unnormalised
// probabilities, and rescales the panel's state to the new maximum.
inline void update_softmax(float* scores, Index count, const QueryPanel& panel, Index padded) {
  for (Index lane = 0; lane < kPanel; lane += kLanes) {
    const Vec old_max = load(panel.row_max + lane);
    Vec row_max = old_max;
    for (Index key = 0; key < count; ++key) {
      row_max = maximum(load(scores + key * kPanel + lane), row_max);
    }
    const Vec rescale = exp(old_max - row_max);
    Vec row_sum = load(panel.row_sum + lane) * rescale;
    for (Index key = 0; key < count; ++key) {
      const Vec prob = exp(load(scores + key * kPanel + lane) - row_max);
      store(scores + key * kPanel + lane, prob);
      row_sum += prob;
    }
    store(panel.row_max + lane, row_max);
    store(panel.row_sum + lane, row_sum);
    for (Index i = 0; i < padded; ++i) {
      store(panel.acc + i * kPanel + lane, load(panel.acc + i * kPanel + lane) * rescale);
    }
  }
}

// Updates `panel` with a tile of `count` entries from position `first` on, unless all are masked.
inline void attend_panel(const Attention& p, const QueryPanel& panel, const std::int32_t* begins,
                         const std::int32_t* ends, const float* tile, Index first, Index count,
                         float* scores) {
  const Index dim = p.cache.head_size, padded = round_up(dim, kLanes);
  const Index stride = get_entry_stride(padded);
  const auto [min_end, max_end] = std::minmax_element(ends, ends + kPanel);
  count = std::min(count, *max_end - first);
  if (count <= 0 || first + count <= begins[0]) return;

  multiply_panel(tile, count, stride, 1, panel.queries, dim, scores, false);
  if (p.soft_cap != 0) {
    for (Index i = 0; i < count * kPanel; i += kLanes) {
      store(scores + i, cap_scores(load(scores + i), p.soft_cap));
    }
  }
  if (first + count > *min_end || first < begins[kPanel - 1]) {
    mask_scores(scores, first, count, begins, ends);
  }
  update_softmax(scores, count, panel, padded);
  multiply_panel(tile + padded, dim, 1, stride, scores, count, panel.acc, true);
}

// Packs the task's queries into panels, iterates over tiles of its keys, and writes the output
// rows.
template <class T>
void attend_prefill(const Attention& p, const AttentionTask& task, float* scratch) {
  const TaskView<T> view(p, task);
  const Index dim = p.cache.head_size, padded = round_up(dim, kLanes);
  const Index stride = get_entry_stride(padded);
  float *tile = scratch, *scores = tile + kPrefillKeys * stride;
  float* rows = scores + kPrefillKeys * kPanel;
  const auto get_panel = [&](Index row) {
    return QueryPanel(rows + kPanel * padded + row / kPanel * QueryPanel::get_floats(padded),
                      padded);
  };

  std::int32_t begins[kPrefillRows], ends[kPrefillRows];
  for (Index row = 0; row < task.num_rows; row += kPanel) {
    for (Index i = 0; i < kPanel; ++i) {
      // Padding columns repeat the last row.
      const Index source = std::min(row + i, task.num_rows - 1);
      view.load_query(source, rows + i * padded);
      begins[row + i] = static_cast<std::int32_t>(view.get_row_begin(source));
      ends[row + i] = static_cast<std::int32_t>(view.get_row_end(source));
    }
    const QueryPanel panel = get_panel(row);
    transpose(rows, padded, kPanel, padded, panel.queries, kPanel);
    std::fill_n(panel.row_max, kPanel, kInitialMax);
    std::fill_n(panel.row_sum, kPanel, 0.0f);
    std::fill_n(panel.acc, padded * kPanel, 0.0f);
  }

  for (Index first = task.key_begin; first < task.key_end; first += kPrefillKeys) {
    const T* entries[kPrefillKeys];
    const Index count = std::min(kPrefillKeys, task.key_end - first);
    view.get_entries(first, count, entries);
    for (Index key = 0; key < round_up(count, 2); ++key) {
      const T* entry = entries[std::min(key, count - 1)];
      load_row(entry, dim, tile + key * stride);
      load_row(entry + p.cache.get_value_offset(), dim, tile + key * stride + padded);
      if (first + key >= ends[0]) move_non_finite_to_key(tile + key * stride, padded);
    }
    for (Index row = 0; row < task.num_rows; row += kPanel) {
      attend_panel(p, get_panel(row), begins + row, ends + row, tile, first, count, scores);
    }
  }

  for (Index row = 0; row < task.num_rows; row += kPanel) {
    const QueryPanel panel = get_panel(row);
    transpose(panel.acc, kPanel, padded, kPanel, rows, padded);
    for (Index i = 0; i < std::min(kPanel, task.num_rows - row); ++i) {
      view.store_output(row + i, rows + i * padded, panel.row_max[i], panel.row_sum[i]);
    }
  }
}
