// The library's C entry points. Every argument is a pointer, an int64 or a float, in the order that
// native.py declares, and every kernel returns a Status. problems.h describes the arguments.
#include <algorithm>
#include <atomic>
#include <new>

#include "problems.h"
#include "validate.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace splice {
namespace {

enum Isa : Index { kPortable, kAvx2, kAvx2Vnni, kAvx512, kAvx512Vnni, kAvx512Bf16 };

// Returns the kernel table of `isa`, or null if this CPU does not support that instruction set.
const Kernels* find_kernels(Index isa) {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Older compilers have no __builtin_cpu_supports for F16C and AVX-VNNI.
  constexpr unsigned kAvxVnniBit = 1 << 4;
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx2_vnni =
      avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnniBit);
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  // BF16 dot products have been measured to beat float32 FMAs only on AMD's cores.
  const bool bf16_dot = vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
  if (isa == kAvx2 && avx2) return get_avx2_kernels();
  if (isa == kAvx2Vnni && avx2_vnni) return get_avx2_vnni_kernels();
  if (isa == kAvx512 && avx512) return get_avx512_kernels();
  if (isa == kAvx512Vnni && vnni) return get_avx512_vnni_kernels();
  if (isa == kAvx512Bf16 && bf16_dot) return get_avx512_bf16_kernels();
#endif
  return isa == kPortable ? get_portable_kernels() : nullptr;
}

// Returns the fastest instruction set that this CPU supports.
Index find_best_isa() {
  Index isa = kAvx512Bf16;
  while (!find_kernels(isa)) --isa;
  return isa;
}

std::atomic<Index> active_isa{find_best_isa()};
std::atomic<const Kernels*> active_kernels{find_kernels(active_isa)};

// Validates `problem`, then runs `kernel` of the active instruction set for `dtype`.
template <class Problem>
Status run_kernel(void (*Kernels::*kernel)(const Problem&, int), Index dtype, Index num_threads,
                  const Problem& problem) {
  if (dtype < 0 || dtype > static_cast<Index>(DType::kFloat16) || num_threads < 1) {
    return Status::kBadArgument;
  }
  if (const Status status = validate(problem); status != Status::kOk) return status;
  try {
    (active_kernels.load()[dtype].*kernel)(problem, static_cast<int>(num_threads));
  } catch (const std::bad_alloc&) {
    return Status::kNoMemory;
  }
  return Status::kOk;
}

// Returns a Linear with only the fields that dequantisation reads.
Linear describe_weight(Index k, Index n, const void* weight, void* out) {
  return {0, k, n, Activation::kNone, false, {}, {}, weight, nullptr, 1.0f, {}, out};
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int splice_supports_isa(Index isa) { return find_kernels(isa) != nullptr; }

int splice_get_active_isa() { return static_cast<int>(active_isa); }

// Switches all kernels of this process to `isa`.
Status splice_use_isa(Index isa) {
  const Kernels* kernels = find_kernels(isa);
  if (!kernels) return Status::kBadArgument;
  active_isa = isa;
  active_kernels = kernels;
  return Status::kOk;
}

Status splice_add_norm(Index dtype, Index num_threads, Index num_tokens, Index width, const void* x,
                       Index x_stride, const void* residual, Index residual_stride, NormKind kind,
                       const void* weight, const void* bias, float eps, const void* inner_weight,
                       float scale, const void* sum_scale, const void* parallel,
                       Index parallel_stride, void* out, void* residual_out) {
  return run_kernel(&Kernels::add_norm, dtype, num_threads,
                    {num_tokens, width, {x, x_stride}, {residual, residual_stride},
                     {parallel, parallel_stride}, {kind, inner_weight, nullptr, eps},
                     {kind, weight, bias, eps}, scale, sum_scale, out, residual_out});
}

Status splice_activate(Index dtype, Index num_threads, Index num_tokens, Index width,
                       Activation activation, Index gated, const void* x, Index x_stride,
                       void* out) {
  return run_kernel(&Kernels::activate, dtype, num_threads,
                    {num_tokens, width, activation, gated != 0, {x, x_stride}, out});
}

Status splice_sigmoid_mul(Index dtype, Index num_threads, Index num_tokens, Index num_heads,
                          Index head_size, const void* x, Index x_stride, const void* gate,
                          Index gate_stride, Index gate_head_stride, void* out) {
  return run_kernel(&Kernels::sigmoid_mul, dtype, num_threads,
                    {num_tokens, num_heads, head_size, {x, x_stride}, {gate, gate_stride},
                     gate_head_stride, out});
}

Status splice_lora_product(Index dtype, Index num_threads, Index m, Index k, Index n, const void* x,
                           Index x_stride, const std::int32_t* slots, Index num_slots,
                           const void* weight, Index weight_stride, Index slot_stride,
                           const void* addend, Index addend_stride, void* out, Index out_stride) {
  return run_kernel(&Kernels::lora_product, dtype, num_threads,
                    {m, k, n, {x, x_stride}, slots, num_slots, {weight, weight_stride},
                     slot_stride, {addend, addend_stride}, out, out_stride});
}

Status splice_linear(Index dtype, Index num_threads, Index m, Index k, Index n,
                     Activation activation, Index gated, const void* x, Index x_stride,
                     NormKind kind, const void* norm_weight, const void* norm_bias, float eps,
                     const void* weight, const void* bias, float scale, const void* residual,
                     Index residual_stride, void* out) {
  return run_kernel(&Kernels::linear, dtype, num_threads,
                    {m, k, n, activation, gated != 0, {x, x_stride},
                     {kind, norm_weight, norm_bias, eps}, weight, bias, scale,
                     {residual, residual_stride}, out});
}

Status splice_int4_linear(Index dtype, Index num_threads, Index m, Index k, Index n,
                          Activation activation, Index gated, const void* x, Index x_stride,
                          NormKind kind, const void* norm_weight, const void* norm_bias, float eps,
                          const void* weight, const void* bias, float scale, const void* residual,
                          Index residual_stride, void* out, Index weight_k, Index group_size,
                          const void* scales, const std::uint8_t* zero_points,
                          const std::int32_t* input_order) {
  const Linear linear{m, k, n, activation, gated != 0, {x, x_stride},
                      {kind, norm_weight, norm_bias, eps}, weight, bias, scale,
                      {residual, residual_stride}, out};
  return run_kernel(&Kernels::int4_linear, dtype, num_threads,
                    {linear, weight_k, group_size, scales, zero_points, input_order});
}

Status splice_int8_linear(Index dtype, Index num_threads, Index m, Index k, Index n,
                          Activation activation, Index gated, const void* x, Index x_stride,
                          NormKind kind, const void* norm_weight, const void* norm_bias, float eps,
                          const void* weight, const void* bias, float scale, const void* residual,
                          Index residual_stride, void* out, const float* scales,
                          const float* input_scale, const std::int32_t* input_zero_point,
                          Index is_symmetric) {
  const Linear linear{m, k, n, activation, gated != 0, {x, x_stride},
                      {kind, norm_weight, norm_bias, eps}, weight, bias, scale,
                      {residual, residual_stride}, out};
  return run_kernel(&Kernels::int8_linear, dtype, num_threads,
                    {linear, scales, input_scale, input_zero_point, is_symmetric != 0});
}

Status splice_int4_dequantize(Index dtype, Index num_threads, Index k, Index n, const void* weight,
                              void* out, Index group_size, const void* scales,
                              const std::uint8_t* zero_points) {
  return run_kernel(&Kernels::int4_dequantize, dtype, num_threads,
                    {describe_weight(k, n, weight, out), k, group_size, scales, zero_points});
}

Status splice_int8_dequantize(Index dtype, Index num_threads, Index k, Index n, const void* weight,
                              void* out, const float* scales) {
  return run_kernel(&Kernels::int8_dequantize, dtype, num_threads,
                    {describe_weight(k, n, weight, out), scales});
}

Status splice_sandwich_linear(Index dtype, Index num_threads, Index m, Index k, Index n,
                              const void* x, Index x_stride, const void* residual,
                              Index residual_stride, NormKind kind, const void* inner_weight,
                              const void* sum_scale, const void* norm_weight, float eps,
                              const void* weight, Activation activation, Index gated,
                              const void* multiplier, Index multiplier_stride, void* out,
                              void* residual_out) {
  const AddNorm sum{m, k, {x, x_stride}, {residual, residual_stride}, {},
                    {kind, inner_weight, nullptr, eps}, {}, 1.0f, sum_scale, nullptr, residual_out};
  const Linear product{m, k, n, activation, gated != 0, {residual_out, k},
                       {kind, norm_weight, nullptr, eps}, weight, nullptr, 1.0f, {}, out};
  return run_kernel(&Kernels::sandwich_linear, dtype, num_threads,
                    {sum, product, {multiplier, multiplier_stride}});
}

Status splice_experts(Index dtype, Index num_threads, Index m, Index k, Index n, Index num_experts,
                      Index top_k, Activation activation, const void* x, Index x_stride,
                      const float* topk_weights, const std::int32_t* topk_ids, const void* gate_up,
                      const void* down, const void* gate_up_bias, const void* down_bias,
                      void* out) {
  return run_kernel(&Kernels::moe, dtype, num_threads,
                    {m, k, n, num_experts, top_k, activation, {x, x_stride}, topk_weights, topk_ids,
                     gate_up, down, gate_up_bias, down_bias, out});
}

Status splice_kv_write(Index dtype, Index num_threads, Index num_tokens, Index num_kv_heads,
                       Index head_size, const void* key, Index key_stride, const void* value,
                       Index value_stride, void* cache, Index num_blocks, Index block_size,
                       Index block_stride, Index head_stride, Index token_stride,
                       const std::int64_t* slot_mapping, Index num_slots) {
  const KvCache kv{cache, num_blocks, num_kv_heads, block_size, head_size, block_stride,
                   head_stride, token_stride};
  const KvWrite write{{key, key_stride}, {value, value_stride}, kv, slot_mapping,
                      std::min(num_slots, num_tokens), head_size};
  return run_kernel(&Kernels::kv_write, dtype, num_threads, write);
}

Status splice_rope_kv_write(Index dtype, Index num_threads, Index num_tokens, Index num_kv_heads,
                            Index head_size, const void* key, Index key_stride, const void* value,
                            Index value_stride, void* cache, Index num_blocks, Index block_size,
                            Index block_stride, Index head_stride, Index token_stride,
                            const std::int64_t* slot_mapping, Index num_slots, Index num_q_heads,
                            const void* query, Index query_stride, const void* cos,
                            Index cos_stride, const void* sin, Index sin_stride, Index table_rows,
                            Index table_width, const std::int64_t* positions,
                            const void* query_weight, const void* key_weight, float eps,
                            NormKind kind, Index rotary_dim, Index interleaved,
                            Index normalizes_value, Index query_head_stride, Index key_head_stride,
                            Index value_head_stride, Index has_float32_tables,
                            Index norm_spans_heads, void* query_out, void* key_out) {
  const KvCache kv{cache, num_blocks, num_kv_heads, block_size, head_size, block_stride,
                   head_stride, token_stride};
  const KvWrite write{{key, key_stride}, {value, value_stride}, kv, slot_mapping,
                      std::min(num_slots, num_tokens), value_head_stride};
  return run_kernel(&Kernels::rope_kv_write, dtype, num_threads,
                    {num_tokens, num_q_heads, {query, query_stride}, write, {cos, cos_stride},
                     {sin, sin_stride}, table_rows, table_width, positions,
                     {kind, query_weight, nullptr, eps}, {kind, key_weight, nullptr, eps},
                     rotary_dim, interleaved != 0, normalizes_value != 0, query_head_stride,
                     key_head_stride, has_float32_tables != 0, norm_spans_heads != 0, query_out,
                     key_out});
}

Status splice_paged_attention(Index dtype, Index num_threads, Index num_tokens, Index num_q_heads,
                              Index num_kv_heads, Index head_size, const void* query,
                              Index query_stride, void* cache, Index num_blocks, Index block_size,
                              Index block_stride, Index head_stride, Index token_stride,
                              Index num_reqs, const std::int32_t* block_table, Index table_stride,
                              Index table_width, const std::int32_t* query_starts,
                              const std::int32_t* seq_lens, float scale, Index window,
                              float soft_cap, void* out, Index out_stride, const void* sinks,
                              const std::int32_t* key_ends) {
  const KvCache kv{cache, num_blocks, num_kv_heads, block_size, head_size, block_stride,
                   head_stride, token_stride};
  return run_kernel(&Kernels::attention, dtype, num_threads,
                    {num_tokens, num_q_heads, num_reqs, {query, query_stride}, kv, block_table,
                     table_stride, table_width, query_starts, seq_lens, scale, window, soft_cap,
                     out, out_stride, sinks, key_ends});
}

Status splice_gated_delta(Index dtype, Index num_threads, Index num_tokens, Index num_key_heads,
                          Index num_heads, Index key_size, Index value_size, Index num_taps,
                          const void* qkvz, Index qkvz_stride, const void* ba, Index ba_stride,
                          Index interleaved, const void* conv_weight, const void* dt_bias,
                          const float* a_log, const void* norm_weight, float eps, Index num_blocks,
                          void* conv_state, DType conv_dtype, Index conv_stride, void* state,
                          DType state_dtype, Index state_stride, Index num_reqs,
                          const std::int32_t* state_indices, const std::int32_t* query_starts,
                          const std::int32_t* seq_lens, void* out) {
  return run_kernel(&Kernels::gated_delta, dtype, num_threads,
                    {num_tokens, num_key_heads, num_heads, key_size, value_size, num_taps,
                     {qkvz, qkvz_stride}, {ba, ba_stride}, interleaved != 0, conv_weight, dt_bias,
                     a_log, {NormKind::kRms, norm_weight, nullptr, eps}, num_blocks,
                     {conv_state, conv_dtype, conv_stride}, {state, state_dtype, state_stride},
                     num_reqs, state_indices, query_starts, seq_lens, out});
}

Status splice_latent_rope_kv_write(
    Index dtype, Index num_threads, Index num_tokens, Index num_heads, Index head_size,
    Index latent_dim, Index rotary_dim, const void* query, Index query_stride, const void* latent,
    Index latent_stride, const void* key, Index key_stride, const void* norm_weight, float eps,
    const void* cos_sin, Index table_rows, const std::int64_t* positions, void* latents,
    Index latents_blocks, Index latents_block_size, Index latents_block_stride,
    Index latents_token_stride, void* keys, Index keys_blocks, Index keys_block_size,
    Index keys_block_stride, Index keys_token_stride, const std::int64_t* slot_mapping,
    Index num_slots, void* query_out, void* latent_out, void* key_out) {
  const KvCache latent_cache{latents, latents_blocks, 1, latents_block_size, latent_dim,
                             latents_block_stride, 0, latents_token_stride};
  const KvCache key_cache{keys, keys_blocks, 1, keys_block_size, rotary_dim, keys_block_stride, 0,
                          keys_token_stride};
  return run_kernel(&Kernels::latent_rope_kv_write, dtype, num_threads,
                    {num_tokens, num_heads, head_size, {query, query_stride},
                     {latent, latent_stride}, {key, key_stride},
                     {NormKind::kRms, norm_weight, nullptr, eps}, {cos_sin, rotary_dim}, table_rows,
                     positions, latent_cache, key_cache, slot_mapping, num_slots, query_out,
                     latent_out, key_out});
}

Status splice_latent_attention(Index dtype, Index num_threads, Index num_tokens, Index num_heads,
                               Index key_size, Index value_size, Index latent_dim, Index entry_size,
                               const void* query, Index query_stride, void* cache, Index num_blocks,
                               Index block_size, Index block_stride, Index token_stride,
                               const void* up_weight, Index num_reqs,
                               const std::int32_t* block_table, Index table_stride,
                               Index table_width, const std::int32_t* query_starts,
                               const std::int32_t* seq_lens, float scale, void* out,
                               Index out_stride) {
  const KvCache kv{cache, num_blocks, 1, block_size, entry_size, block_stride, 0, token_stride};
  Attention attention{num_tokens, num_heads, num_reqs, {query, query_stride}, kv, block_table,
                      table_stride, table_width, query_starts, seq_lens, scale};
  attention.out = out;
  attention.out_stride = out_stride;
  return run_kernel(&Kernels::latent_attention, dtype, num_threads,
                    {attention, key_size, value_size, latent_dim, up_weight});
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace splice
