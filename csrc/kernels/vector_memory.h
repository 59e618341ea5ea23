// Loads and stores of float32 vectors from and to each dtype, prefetching, and transposes.
#pragma once

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

constexpr Index kLineBytes = 64;

// An unaligned access that may alias. Unlike memcpy, it lets arrays of vectors stay in registers.
template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <class V>
SPLICE_INLINE V load_as(const void* source) {
  return static_cast<const Unaligned<V>*>(source)->value;
}

template <class V>
SPLICE_INLINE void store_as(void* target, V value) {
  static_cast<Unaligned<V>*>(target)->value = value;
}

// load and store convert kLanes elements to and from float32. Stores round to nearest even.
SPLICE_INLINE Vec load(const float* source) { return load_as<Vec>(source); }
SPLICE_INLINE Vec load(const BFloat16* data) { return (Vec)(widen(load_as<VecU16>(data)) << 16); }
SPLICE_INLINE Vec load(const Float16* source) { return from_half(load_as<VecU16>(source)); }

SPLICE_INLINE void store(float* target, Vec x) { store_as(target, x); }
SPLICE_INLINE void store(Float16* target, Vec x) { store_as(target, to_half(x)); }
SPLICE_INLINE void store(BFloat16* target, Vec x) {
  const VecU32 bits = (VecU32)x;
  const VecU32 nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_as(target, __builtin_convertvector(x != x ? VecU32{} + 0x7fc0 : nearest_even, VecU16));
}

// Copies the elements of a partial vector. It is not inlined, to keep the callers' loops small.
template <class T>
__attribute__((noinline)) void copy_tail(T* target, const T* source, Index count) {
  std::memcpy(target, source, count * sizeof(T));
}

// This load and the next store access at most `remaining` elements. The other lanes load as zero.
template <class T>
SPLICE_INLINE Vec load(const T* source, Index remaining) {
  if (__builtin_expect(remaining >= kLanes, 1)) return load(source);
  T padded[kLanes] = {};
  copy_tail(padded, source, remaining);
  return load(padded);
}

template <class T>
SPLICE_INLINE void store(T* target, Vec x, Index remaining) {
  if (__builtin_expect(remaining >= kLanes, 1)) return store(target, x);
  T padded[kLanes];
  store(padded, x);
  copy_tail(target, padded, remaining);
}

// Converts `count` elements to float32 at `target`, zero-padded to whole vectors.
template <class T>
SPLICE_INLINE void load_row(const T* source, Index count, float* target) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) store(target + i, load(source + i));
  if (i < count) store(target + i, load(source + i, count - i));
}

// Writes `count` elements of `source`, multiplied by `scale`, to `target`.
template <class T>
SPLICE_INLINE void store_row(const float* source, float scale, Index count, T* target) {
  for (Index i = 0; i < count; i += kLanes) store(target + i, load(source + i) * scale, count - i);
}

template <class T>
SPLICE_INLINE const T* get_row(const RowView& rows, Index row) {
  return static_cast<const T*>(rows.data) + row * rows.stride;
}

// Prefetches base + bytes. That may be outside any allocation, hence the integer arithmetic.
SPLICE_INLINE void prefetch(const void* base, Index bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes));
}

// Returns four of the eight lanes of `a` followed by `b`.
template <int... Lane>
SPLICE_INLINE Vec4 shuffle(Vec4 a, Vec4 b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lane...);
#else
  typedef std::int32_t Lanes __attribute__((vector_size(16)));
  return __builtin_shuffle(a, b, Lanes{Lane...});
#endif
}

// Transposes the 4x4 matrix whose rows are `a` to `d` in place.
SPLICE_INLINE void transpose_4x4(Vec4& a, Vec4& b, Vec4& c, Vec4& d) {
  const Vec4 ab_low = shuffle<0, 4, 1, 5>(a, b), ab_high = shuffle<2, 6, 3, 7>(a, b);
  const Vec4 cd_low = shuffle<0, 4, 1, 5>(c, d), cd_high = shuffle<2, 6, 3, 7>(c, d);
  a = shuffle<0, 1, 4, 5>(ab_low, cd_low);
  b = shuffle<2, 3, 6, 7>(ab_low, cd_low);
  c = shuffle<0, 1, 4, 5>(ab_high, cd_high);
  d = shuffle<2, 3, 6, 7>(ab_high, cd_high);
}

// Transposes `source` to `target` in 4x4 blocks, so both need `rows` and `columns` rounded up to 4.
inline void transpose(const float* source, Index source_stride, Index rows, Index columns,
                      float* target, Index target_stride) {
  for (Index row = 0; row < rows; row += 4) {
    for (Index column = 0; column < columns; column += 4) {
      const float* from = source + row * source_stride + column;
      float* to = target + column * target_stride + row;
      Vec4 block[4];
      SPLICE_UNROLL
      for (int i = 0; i < 4; ++i) block[i] = load_as<Vec4>(from + i * source_stride);
      transpose_4x4(block[0], block[1], block[2], block[3]);
      SPLICE_UNROLL
      for (int i = 0; i < 4; ++i) store_as(to + i * target_stride, block[i]);
    }
  }
}
