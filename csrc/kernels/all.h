// The kernel table, for any vector width. Each isa_*.cpp includes this inside its own anonymous
// namespace, after defining kLanes, splat, fma, widen, widen_bytes, from_half, to_half and
// add_pair_products.
#pragma once

#include "attention.h"
#include "dequantize.h"
#include "elementwise.h"
#include "gated_delta.h"
#include "latent_attention.h"
#include "linear.h"
#include "lora.h"
#include "moe.h"
#include "quantized_linear.h"
#include "rope.h"
#include "sandwich_linear.h"
#include "sigmoid_mul.h"

template <class T>
constexpr Kernels kKernelsOf{lora_product<T>, add_norm<T>, activate_rows<T>, sigmoid_mul<T>,
                             linear<T>, int4_linear<T>, int8_linear<T>,
                             dequantize_weight<T, Int4Format<T>>, dequantize_weight<T, Int8Format>,
                             sandwich_linear<T>, moe<T>,
                             kv_write<T>, rope_kv_write<T>, attention<T>, gated_delta<T>,
                             latent_rope_kv_write<T>, latent_attention<T>};

constexpr Kernels kKernels[] = {kKernelsOf<float>, kKernelsOf<BFloat16>, kKernelsOf<Float16>};
