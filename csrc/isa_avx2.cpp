// The kernels for AVX2 with FMA and F16C.
#ifdef __x86_64__

#include "intrinsics.h"
#include "prelude.h"

SPLICE_BEGIN_TARGET("avx2,fma,f16c")
namespace splice {
namespace {

#include "kernels/avx2_vectors.h"

SPLICE_INLINE VecU32 add_pair_products(VecU32 acc, VecU32 a, VecU32 b) {
  // With an intrinsic, GCC reorders the sums of an unrolled loop and spills them.
  asm("vpaddd %1, %0, %0" : "+x"(acc) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return acc;
}

#include "kernels/all.h"

}  // namespace
}  // namespace splice
SPLICE_END_TARGET

const splice::Kernels* splice::get_avx2_kernels() { return kKernels; }

#endif
