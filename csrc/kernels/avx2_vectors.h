// The vector primitives for AVX2, shared by the isa_*.cpp files that target it.
#pragma once

constexpr int kLanes = 8;
#include "vector_types.h"

SPLICE_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
SPLICE_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
SPLICE_INLINE VecU32 widen(VecU16 x) { return (VecU32)_mm256_cvtepu16_epi32((__m128i)x); }
SPLICE_INLINE Vec from_half(VecU16 x) { return _mm256_cvtph_ps((__m128i)x); }
SPLICE_INLINE VecU16 to_half(Vec x) {
  return (VecU16)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}
SPLICE_INLINE VecI32 widen_bytes(const std::uint8_t* bytes) {
  return (VecI32)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes)));
}
