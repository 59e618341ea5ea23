// Vectors of kLanes elements. A C-style cast between two of equal size keeps the bits.
#pragma once

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t VecI32 __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t VecU32 __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t VecU16 __attribute__((vector_size(2 * kLanes)));
// Two 16-bit integers in each lane.
typedef std::int16_t VecI16Pairs __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t VecU16Pairs __attribute__((vector_size(4 * kLanes)));
typedef float Vec4 __attribute__((vector_size(16)));
