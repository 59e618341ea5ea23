// The x86-64 intrinsics.
#pragma once

#ifndef __clang__
// GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#if __has_include(<avxvnniintrin.h>)  // Since GCC 11 and clang 12.
#define SPLICE_CAN_TARGET_AVX_VNNI
#endif
