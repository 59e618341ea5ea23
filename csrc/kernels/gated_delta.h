// A Gated DeltaNet layer between its projections, for any mix of prefills and decodes.
#pragma once

#include "norm.h"

// The tokens that one pass over a head's state serves.
constexpr Index kDeltaTokens = 32;
// The rows of the state that advance together, so that they share their reductions.
constexpr int kDeltaRows = 4;

// Calls body(pointer) with the address of element `offset` of a block, typed by the state's dtype.
template <class Body>
SPLICE_INLINE void visit_state(const StateView& state, Index block, Index offset, Body body) {
  offset += block * state.block_stride;
  if (state.dtype == DType::kFloat32) return body(static_cast<float*>(state.data) + offset);
  if (state.dtype == DType::kBFloat16) return body(static_cast<BFloat16*>(state.data) + offset);
  body(static_cast<Float16*>(state.data) + offset);
}

// Adjacent channels of the convolution, and their first column in `qkvz`.
struct DeltaSegment {
  Index channel, column, width;
};

// The location of one value head's operands.
struct DeltaHead {
  DeltaSegment segments[3];  // The query, the key and the value.
  Index z_column, b_column, a_column;
};

inline DeltaHead locate_head(const GatedDelta& p, Index head) {
  const Index k = p.key_size, v = p.value_size, group_size = p.num_heads / p.num_key_heads;
  const Index group = head / group_size, member = head % group_size, keys = p.num_key_heads * k;
  const Index query = group * k, key = keys + query, value = 2 * keys + head * v;
  if (!p.interleaved) {
    return {{{query, query, k}, {key, key, k}, {value, value, v}},
            value + p.num_heads * v, head, p.num_heads + head};
  }
  const Index first = group * 2 * (k + group_size * v), column = first + 2 * k + member * v;
  const Index b = 2 * group * group_size + member;
  return {{{query, first, k}, {key, first + k, k}, {value, column, v}},
          column + group_size * v, b, b + group_size};
}

// One row of the batch.
struct DeltaRequest {
  Index begin, end, block;
  bool has_context;

  DeltaRequest(const GatedDelta& p, Index row)
      : begin(p.query_starts[row]),
        end(p.query_starts[row + 1]),
        block(p.state_indices[row]),
        has_context(p.seq_lens[row] > end - begin) {}

  bool is_padding() const { return block == 0 || begin == end; }
};

// Loads `count` elements of a request's state as `load_row` does, or zeros if it has no context.
SPLICE_INLINE void load_state(const StateView& state, const DeltaRequest& request, Index offset,
                              Index count, float* target) {
  if (!request.has_context) return (void)std::fill_n(target, round_up(count, kLanes), 0.0f);
  visit_state(state, request.block, offset, [&](auto* data) { load_row(data, count, target); });
}

SPLICE_INLINE void store_state(const StateView& state, const DeltaRequest& request, Index offset,
                               Index count, const float* source) {
  visit_state(state, request.block, offset, [&](auto* data) { store_row(source, 1, count, data); });
}

// Loads the convolution's input at `token`. Before the request's first token, that is its state.
template <class T>
void load_conv_input(const GatedDelta& p, const DeltaRequest& request, const DeltaSegment& segment,
                     Index token, float* target) {
  if (token >= request.begin) {
    return load_row(get_row<T>(p.qkvz, token) + segment.column, segment.width, target);
  }
  const Index offset = (token - request.begin + p.num_taps - 1) * p.get_num_channels();
  load_state(p.conv_state, request, offset + segment.channel, segment.width, target);
}

// Writes SiLU of the convolution of tokens [first, first + count) to padded rows of `out`.
template <class T>
void convolve_segment(const GatedDelta& p, const DeltaRequest& request, const DeltaSegment& segment,
                      Index first, Index count, float* scratch, float* out) {
  const Index taps = p.num_taps, padded = round_up(segment.width, kLanes);
  float *weights = scratch, *inputs = scratch + taps * padded;
  const T* source = static_cast<const T*>(p.conv_weight) + segment.channel * taps;
  load_row(source, segment.width * taps, inputs);
  for (Index tap = 0; tap < taps; ++tap) {
    for (Index i = 0; i < padded; ++i) {
      weights[tap * padded + i] = i < segment.width ? inputs[i * taps + tap] : 0.0f;
    }
  }
  for (Index row = 0; row < count + taps - 1; ++row) {
    load_conv_input<T>(p, request, segment, first + row - taps + 1, inputs + row * padded);
  }
  for (Index row = 0; row < count; ++row) {
    for (Index i = 0; i < padded; i += kLanes) {
      Vec sum{};
      for (Index tap = 0; tap < taps; ++tap) {
        sum = fma(load(inputs + (row + tap) * padded + i), load(weights + tap * padded + i), sum);
      }
      store(out + row * padded + i, activate(sum, Activation::kSilu));
    }
  }
}

// Scales a padded row to the Euclidean length `length`.
inline void set_length(float* row, Index padded, float length) {
  Vec squares{};
  for (Index i = 0; i < padded; i += kLanes) squares = fma(load(row + i), load(row + i), squares);
  store_row(row, length / std::sqrt(reduce_sum(squares) + 1e-6f), padded, row);
}

// Applies one token's delta rule to kDeltaRows padded rows of the state, and returns their outputs.
SPLICE_INLINE Vec4 advance_rows(float* rows, Index padded, const float* query, const float* key,
                                Vec4 value, float decay, float beta) {
  Vec recalled[kDeltaRows] = {}, outputs[kDeltaRows] = {};
  for (Index i = 0; i < padded; i += kLanes) {
    SPLICE_UNROLL
    for (int j = 0; j < kDeltaRows; ++j) {
      recalled[j] = fma(load(rows + j * padded + i), load(key + i), recalled[j]);
    }
  }
  const Vec4 sums = reduce_sum(recalled[0], recalled[1], recalled[2], recalled[3]);
  const Vec4 delta = (value - sums * decay) * beta;
  for (Index i = 0; i < padded; i += kLanes) {
    const Vec queries = load(query + i), keys = load(key + i);
    SPLICE_UNROLL
    for (int j = 0; j < kDeltaRows; ++j) {
      const Vec updated = fma(splat(delta[j]), keys, load(rows + j * padded + i) * decay);
      store(rows + j * padded + i, updated);
      outputs[j] = fma(updated, queries, outputs[j]);
    }
  }
  return reduce_sum(outputs[0], outputs[1], outputs[2], outputs[3]);
}

// Returns the floats of scratch memory that `advance_head` needs.
inline Index get_head_scratch_floats(const GatedDelta& p) {
  const Index width = round_up(std::max(p.key_size, p.value_size), kLanes);
  return width * (width + 4 * kDeltaTokens + 2 * p.num_taps);
}

// Updates one head's recurrent state over a request's tokens, and writes its gated, normed outputs.
template <class T>
void advance_head(const GatedDelta& p, const DeltaRequest& request, Index head, float* scratch) {
  const Index k = p.key_size, v = p.value_size;
  const Index k_padded = round_up(k, kLanes), v_padded = round_up(v, kLanes);
  // The state stays in float32 until the last token. The outputs overwrite the values.
  float *state = scratch, *queries = state + v_padded * k_padded;
  float *keys = queries + kDeltaTokens * k_padded, *values = keys + kDeltaTokens * k_padded;
  float* const convolved[] = {queries, keys, values};
  const DeltaHead location = locate_head(p, head);
  const auto load_scalar = [](const T* source) { return load(source, 1)[0]; };
  const float rate = std::exp(p.a_log[head]);
  const float dt_bias = load_scalar(static_cast<const T*>(p.dt_bias) + head);

  for (Index first = request.begin; first < request.end; first += kDeltaTokens) {
    const Index count = std::min(kDeltaTokens, request.end - first);
    for (int i = 0; i < 3; ++i) {
      float* rest = values + kDeltaTokens * v_padded;
      convolve_segment<T>(p, request, location.segments[i], first, count, rest, convolved[i]);
    }
    float decays[kDeltaTokens], betas[kDeltaTokens];
    for (Index t = 0; t < count; ++t) {
      set_length(queries + t * k_padded, k_padded, 1.0f / std::sqrt(static_cast<float>(k)));
      set_length(keys + t * k_padded, k_padded, 1.0f);
      const T* ba = get_row<T>(p.ba, first + t);
      const float a = load_scalar(ba + location.a_column) + dt_bias;
      decays[t] = exp(splat(-rate * (a > 20.0f ? a : std::log1p(std::exp(a)))))[0];
      betas[t] = 1.0f / (1.0f + std::exp(-load_scalar(ba + location.b_column)));
    }
    for (Index row = 0; row < v; row += kDeltaRows) {
      float* rows = state + row * k_padded;
      const Index num_rows = std::min<Index>(kDeltaRows, v - row), offset = (head * v + row) * k;
      if (first == request.begin) {
        std::fill(rows + num_rows * k_padded, rows + kDeltaRows * k_padded, 0.0f);
        for (Index j = 0; j < num_rows; ++j) {
          load_state(p.recurrent_state, request, offset + j * k, k, rows + j * k_padded);
        }
      }
      for (Index t = 0; t < count; ++t) {
        float* value = values + t * v_padded + row;
        store_as(value, advance_rows(rows, k_padded, queries + t * k_padded, keys + t * k_padded,
                                     load_as<Vec4>(value), decays[t], betas[t]));
      }
      for (Index j = 0; j < num_rows && first + count == request.end; ++j) {
        store_state(p.recurrent_state, request, offset + j * k, k, rows + j * k_padded);
      }
    }
    for (Index t = 0; t < count; ++t) {
      float* row = values + t * v_padded;
      normalize<T>(p.norm, v, row);
      const T* z = get_row<T>(p.qkvz, first + t) + location.z_column;
      T* out = static_cast<T*>(p.out) + ((first + t) * p.num_heads + head) * v;
      for (Index i = 0; i < v; i += kLanes) {
        store(out + i, load(row + i) * activate(load(z + i, v - i), Activation::kSilu), v - i);
      }
    }
  }
}

// Stores a request's last inputs of one value head, and for a group's first head of its key head.
template <class T>
void store_conv_state(const GatedDelta& p, const DeltaRequest& request, Index head, float* row) {
  const DeltaHead location = locate_head(p, head);
  for (int i = head % (p.num_heads / p.num_key_heads) ? 2 : 0; i < 3; ++i) {
    const DeltaSegment& segment = location.segments[i];
    // In ascending order, each entry is read before it is overwritten.
    for (Index entry = 0; entry < p.num_taps - 1; ++entry) {
      load_conv_input<T>(p, request, segment, request.end - (p.num_taps - 1) + entry, row);
      const Index offset = entry * p.get_num_channels() + segment.channel;
      store_state(p.conv_state, request, offset, segment.width, row);
    }
  }
}

// Computes a GatedDelta, in parallel over requests and value heads.
template <class T>
void gated_delta(const GatedDelta& p, int num_threads) {
  const Index width = p.num_heads * p.value_size;
  std::memset(p.out, 0, p.num_tokens * width * sizeof(T));
  const auto for_each_head = [&](Index work, auto function) {
    const auto run_task = [&](Index task, float* scratch) {
      const DeltaRequest request(p, task / p.num_heads);
      if (!request.is_padding()) function(p, request, task % p.num_heads, scratch);
    };
    const Index num_tasks = p.num_reqs * p.num_heads;
    for_each_task(limit_threads(work, num_threads), num_tasks, get_head_scratch_floats(p), run_task);
  };
  for_each_head(4 * p.num_tokens * width * p.key_size, advance_head<T>);
  // A separate pass, because all value heads of a group read their key head's state.
  for_each_head(p.num_reqs * p.num_taps * p.get_num_channels(), store_conv_state<T>);
}
