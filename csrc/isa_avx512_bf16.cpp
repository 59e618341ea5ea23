// The bfloat16 GEMMs for AVX-512 BF16, whose dot-product instruction multiplies two bfloat16 pairs
// in each lane. The other kernels are those of AVX-512 VNNI.
#ifdef __x86_64__

#include "intrinsics.h"
#include "prelude.h"

SPLICE_BEGIN_TARGET("avx512bf16,avx512bw,avx512f,avx2,fma,f16c")
namespace splice {
namespace {

#include "kernels/avx512_vectors.h"

#define SPLICE_HAS_BF16_DOT
SPLICE_INLINE Vec multiply_add(Vec a, Vec b, Vec acc) {
  return _mm512_dpbf16_ps(acc, (__m512bh)a, (__m512bh)b);
}

#include "kernels/moe.h"

constexpr auto kLinear = linear<BFloat16>;
constexpr auto kMoe = moe<BFloat16>;

}  // namespace
}  // namespace splice
SPLICE_END_TARGET

const splice::Kernels* splice::get_avx512_bf16_kernels() {
  const Kernels* base = get_avx512_vnni_kernels();
  const auto use_bf16_dot = [](Kernels kernels) {
    kernels.linear = kLinear;
    kernels.moe = kMoe;
    return kernels;
  };
  static const Kernels kernels[] = {base[0], use_bf16_dot(base[1]), base[2]};
  return kernels;
}

#endif
