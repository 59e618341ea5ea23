// The kernels for AVX-512F and BW.
#ifdef __x86_64__

#include "intrinsics.h"
#include "prelude.h"

SPLICE_BEGIN_TARGET("avx512bw,avx512f,avx2,fma,f16c")
namespace splice {
namespace {

#include "kernels/avx512_vectors.h"

SPLICE_INLINE VecU32 add_pair_products(VecU32 acc, VecU32 a, VecU32 b) {
  // With an intrinsic, GCC reorders the sums of an unrolled loop and spills them.
  asm("vpaddd %1, %0, %0" : "+v"(acc) : "v"(_mm512_madd_epi16((__m512i)a, (__m512i)b)));
  return acc;
}

#include "kernels/all.h"

}  // namespace
}  // namespace splice
SPLICE_END_TARGET

const splice::Kernels* splice::get_avx512_kernels() { return kKernels; }

#endif
