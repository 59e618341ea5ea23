// The vector primitives for AVX-512F, shared by the isa_*.cpp files that target it.
#pragma once

constexpr int kLanes = 16;
#include "vector_types.h"

SPLICE_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
SPLICE_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
SPLICE_INLINE VecU32 widen(VecU16 x) { return (VecU32)_mm512_cvtepu16_epi32((__m256i)x); }
SPLICE_INLINE Vec from_half(VecU16 x) { return _mm512_cvtph_ps((__m256i)x); }
SPLICE_INLINE VecU16 to_half(Vec x) {
  return (VecU16)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}
SPLICE_INLINE VecI32 widen_bytes(const std::uint8_t* bytes) {
  return (VecI32)_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
}
