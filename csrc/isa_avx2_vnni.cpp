// The quantised GEMMs for AVX-VNNI, which multiplies and adds integers in one instruction. The
// other kernels are those of isa_avx2.cpp.
#ifdef __x86_64__

#include "intrinsics.h"
#include "prelude.h"

#ifdef SPLICE_CAN_TARGET_AVX_VNNI
SPLICE_BEGIN_TARGET("avxvnni,avx2,fma,f16c")
namespace splice {
namespace {

#include "kernels/avx2_vectors.h"

SPLICE_INLINE VecU32 add_pair_products(VecU32 acc, VecU32 a, VecU32 b) {
  return (VecU32)_mm256_dpwssd_avx_epi32((__m256i)acc, (__m256i)a, (__m256i)b);
}

#define SPLICE_HAS_BYTE_DOT
SPLICE_INLINE VecU32 add_byte_products(VecU32 acc, VecU32 a, VecU32 b) {
  return (VecU32)_mm256_dpbusd_avx_epi32((__m256i)acc, (__m256i)a, (__m256i)b);
}

#include "kernels/vnni.h"

}  // namespace
}  // namespace splice
SPLICE_END_TARGET

const splice::Kernels* splice::get_avx2_vnni_kernels() {
  static const auto kernels = replace_quantized_kernels(get_avx2_kernels());
  return kernels.data();
}
#else
const splice::Kernels* splice::get_avx2_vnni_kernels() { return nullptr; }
#endif

#endif
