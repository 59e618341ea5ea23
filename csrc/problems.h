// The arguments of each kernel. Sizes and strides count elements, and an absent operand is null.
#pragma once

#include <cstdint>

namespace splice {

using Index = std::int64_t;

// native.py mirrors the numbering of these enums.
enum class DType : Index { kFloat32, kBFloat16, kFloat16 };
enum class NormKind : Index { kRms, kOffsetRms, kLayer };
// Only a Moe takes kClampedSwiglu, whose gate and up rows alternate.
enum class Activation : Index { kNone, kSilu, kGelu, kGeluTanh, kClampedSwiglu };
enum class Status {
  kOk, kBadSlot, kBadPosition, kBadBlock, kBadLengths, kNoMemory, kBadArgument, kBadExpert,
  kBadAdapter, kBadColumn
};

// A matrix with contiguous rows that are `stride` elements apart.
struct RowView {
  const void* data;
  Index stride;
};

// A paged KV cache. The entry of one token and head is its key followed by its value.
struct KvCache {
  void* data;
  Index num_blocks, num_heads, block_size, head_size;
  Index block_stride, head_stride, token_stride;
  bool values_are_keys = false;  // For attention: an entry is one vector, which serves as both.

  Index get_value_offset() const { return values_are_keys ? 0 : head_size; }
};

// The parameters of an RMSNorm or a LayerNorm. If `weight` is null, no norm is applied.
struct Norm {
  NormKind kind;
  const void *weight, *bias;
  float eps;
};

// residual_out = (inner_norm(x) * scale + parallel + residual) * sum_scale[0], and
// out = norm(residual_out). Without a residual, out = norm(x). Without a norm, out is unused.
struct AddNorm {
  Index num_tokens, width;
  RowView x, residual, parallel;
  Norm inner_norm, norm;
  float scale;
  const void* sum_scale;
  void *out, *residual_out;
};

// out = activation(x). If `gated`, a row of x is [gate, up], and out = activation(gate) * up.
struct Activate {
  Index num_tokens, width;  // The shape of `out`.
  Activation activation;
  bool gated;
  RowView x;
  void* out;
};

// out = x * sigmoid(gate), for [num_tokens, num_heads, head_size]. Only `gate` has a head stride.
struct SigmoidMul {
  Index num_tokens, num_heads, head_size;
  RowView x, gate;
  Index gate_head_stride;
  void* out;
};

// out = x @ weight[slot].T + addend, for x of [m, k] and out of [m, n], with a slot for each row of
// x. The addend is optional, and the product is zero for a negative slot.
struct LoraProduct {
  Index m, k, n;
  RowView x;
  const std::int32_t* slots;
  Index num_slots;
  RowView weight;  // That of slot 0.
  Index slot_stride;
  RowView addend;
  void* out;
  Index out_stride;
};

// out = activation(norm(x) @ weight.T + bias) * scale + residual, for x of [m, k] and out of [m,
// n]. All but the product is optional, and `scale` applies only with a residual.
struct Linear {
  Index m, k, n;
  Activation activation;
  bool gated;  // The weight and bias then have 2 * n rows.
  RowView x;
  Norm norm;
  const void *weight, *bias;
  float scale;
  RowView residual;
  void* out;
};

// A quantised weight is [n / kTileOutputs, words, kTileOutputs] 32-bit words. Each word has
// consecutive inputs of one output, the first in its lowest bits.
constexpr Index kTileOutputs = 16;

// A Linear with unsigned 4-bit weights, each of which stands for (value - zero point) * scale.
// `scales` and `zero_points` are [n / kTileOutputs, weight_k / group_size, kTileOutputs].
struct Int4Linear : Linear {
  Index weight_k, group_size;  // Multiples of 8.
  const void* scales;
  const std::uint8_t* zero_points;   // If null, each is 8.
  const std::int32_t* input_order;  // The column of x for each of the weight's inputs.
};

// A Linear with signed 8-bit weights, whose input is quantised to 8 bits after the norm.
struct Int8Linear : Linear {
  const float* scales;       // One for each output.
  const float* input_scale;  // If null, each token gets a scale that covers its range.
  const std::int32_t* input_zero_point;
  bool is_symmetric;
};

// `sum`, then `product` of its residual_out, and then an optional elementwise `multiplier`.
struct SandwichLinear {
  AddNorm sum;
  Linear product;
  RowView multiplier;
};

// For each of m tokens, the weighted sum of `top_k` gated MLPs with hidden size k and intermediate
// size n.
struct Moe {
  Index m, k, n, num_experts, top_k;
  Activation activation;
  RowView x;
  const float* topk_weights;
  const std::int32_t* topk_ids;  // -1 is another rank's expert, which adds nothing.
  const void *gate_up, *down;  // [num_experts, 2 * n, k] and [num_experts, k, n]
  const void *gate_up_bias, *down_bias;  // [num_experts, 2 * n] and [num_experts, k]
  void* out;
};

// Writes the keys and values of the first `num_slots` tokens to the cache. Skips negative slots.
struct KvWrite {
  RowView key, value;
  KvCache cache;
  const std::int64_t* slot_mapping;
  Index num_slots;
  Index value_head_stride;
};

// An optional norm and RoPE on queries and keys, then a KV write. `cos` and `sin` are
// tables of [table_rows, table_width], indexed by `positions`, or by token if that is null.
struct RopeKvWrite {
  Index num_tokens, num_q_heads;
  RowView query;
  KvWrite write;  // Without a cache, num_slots is 0 but the head count and size are set.
  RowView cos, sin;
  Index table_rows, table_width;
  const std::int64_t* positions;
  Norm query_norm, key_norm;
  Index rotary_dim;
  bool interleaved;
  bool normalizes_value;  // With an RMSNorm that has no weight, and the eps of `key_norm`.
  Index query_head_stride, key_head_stride;
  bool has_float32_tables;
  bool norm_spans_heads;  // The norms are then over all heads, which are adjacent.
  void *query_out, *key_out;
};

// Causal attention over a paged cache. A `window` or a `soft_cap` of 0 disables that feature.
struct Attention {
  Index num_tokens, num_q_heads, num_reqs;
  RowView query;
  KvCache cache;
  const std::int32_t* block_table;
  Index table_stride, table_width;
  const std::int32_t *query_starts, *seq_lens;
  float scale;
  Index window;
  float soft_cap;
  void* out;
  Index out_stride;
  const void* sinks;             // One more score for each query head, whose value is zero.
  const std::int32_t* key_ends;  // Each token also attends to the later keys below this position.
};

// A recurrent state's cache. Each block is contiguous.
struct StateView {
  void* data;
  DType dtype;
  Index block_stride;
};

// A Gated DeltaNet layer between its projections. vllm_plugin/ops/gated_delta.py has the layouts.
struct GatedDelta {
  Index num_tokens, num_key_heads, num_heads, key_size, value_size, num_taps;
  RowView qkvz, ba;
  bool interleaved;
  const void *conv_weight, *dt_bias;
  const float* a_log;
  Norm norm;
  Index num_blocks;
  StateView conv_state, recurrent_state;
  Index num_reqs;
  const std::int32_t *state_indices, *query_starts, *seq_lens;
  void* out;

  Index get_num_channels() const { return 2 * num_key_heads * key_size + num_heads * value_size; }
};

// An MLA layer's RMS norm of `latent`, and its interleaved RoPE of `key` and of the end of each
// query head. The results for the first `num_slots` tokens go to `latents` and `keys`, whose head
// sizes are set even without a cache. A row of `cos_sin` has the cosines, then the sines.
struct LatentRopeKvWrite {
  Index num_tokens, num_heads, head_size;
  RowView query, latent, key;
  Norm norm;
  RowView cos_sin;
  Index table_rows;
  const std::int64_t* positions;
  KvCache latents, keys;
  const std::int64_t* slot_mapping;
  Index num_slots;
  void *query_out, *latent_out, *key_out;
};

// Causal MLA. An entry of the cache of `attention` is a latent followed by a rotary key. A query
// head has `key_size` elements before its rotary ones, and an output head has `value_size`.
struct LatentAttention {
  Attention attention;
  Index key_size, value_size, latent_dim;
  const void* up_weight;  // [num_q_heads, key_size + value_size, latent_dim]
};

// One instruction set's kernels for one dtype. They assume that validate.h accepted the problem.
struct Kernels {
  void (*lora_product)(const LoraProduct&, int num_threads);
  void (*add_norm)(const AddNorm&, int num_threads);
  void (*activate)(const Activate&, int num_threads);
  void (*sigmoid_mul)(const SigmoidMul&, int num_threads);
  void (*linear)(const Linear&, int num_threads);
  void (*int4_linear)(const Int4Linear&, int num_threads);
  void (*int8_linear)(const Int8Linear&, int num_threads);
  void (*int4_dequantize)(const Int4Linear&, int num_threads);
  void (*int8_dequantize)(const Int8Linear&, int num_threads);
  void (*sandwich_linear)(const SandwichLinear&, int num_threads);
  void (*moe)(const Moe&, int num_threads);
  void (*kv_write)(const KvWrite&, int num_threads);
  void (*rope_kv_write)(const RopeKvWrite&, int num_threads);
  void (*attention)(const Attention&, int num_threads);
  void (*gated_delta)(const GatedDelta&, int num_threads);
  void (*latent_rope_kv_write)(const LatentRopeKvWrite&, int num_threads);
  void (*latent_attention)(const LatentAttention&, int num_threads);
};

// Each returns an array indexed by DType. All but the first exist only on x86-64.
const Kernels* get_portable_kernels();
const Kernels* get_avx2_kernels();
const Kernels* get_avx2_vnni_kernels();
const Kernels* get_avx512_kernels();
const Kernels* get_avx512_vnni_kernels();
const Kernels* get_avx512_bf16_kernels();

constexpr Index ceil_div(Index value, Index step) { return (value + step - 1) / step; }
constexpr Index round_up(Index value, Index step) { return ceil_div(value, step) * step; }

// Returns the position of the first key that the token at `position` attends to.
constexpr Index get_first_key(Index position, Index window) {
  return window > 0 && position >= window ? position - window + 1 : 0;
}

}  // namespace splice
