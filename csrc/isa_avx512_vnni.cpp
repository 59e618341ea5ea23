// The quantised GEMMs for AVX-512 VNNI, which multiplies and adds integers in one instruction. The
// other kernels are those of isa_avx512.cpp.
#ifdef __x86_64__

#include "intrinsics.h"
#include "prelude.h"

SPLICE_BEGIN_TARGET("avx512vnni,avx512bw,avx512f,avx2,fma,f16c")
namespace splice {
namespace {

#include "kernels/avx512_vectors.h"

SPLICE_INLINE VecU32 add_pair_products(VecU32 acc, VecU32 a, VecU32 b) {
  return (VecU32)_mm512_dpwssd_epi32((__m512i)acc, (__m512i)a, (__m512i)b);
}

#define SPLICE_HAS_BYTE_DOT
SPLICE_INLINE VecU32 add_byte_products(VecU32 acc, VecU32 a, VecU32 b) {
  return (VecU32)_mm512_dpbusd_epi32((__m512i)acc, (__m512i)a, (__m512i)b);
}

#include "kernels/vnni.h"

}  // namespace
}  // namespace splice
SPLICE_END_TARGET

const splice::Kernels* splice::get_avx512_vnni_kernels() {
  static const auto kernels = replace_quantized_kernels(get_avx512_kernels());
  return kernels.data();
}

#endif
