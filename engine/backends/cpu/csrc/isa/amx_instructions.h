// AMX's instructions, on eight tiles of up to 16 rows of 64 bytes.
//
// They are spelt out because GCC 12's intrinsics do not say that they read memory, so the compiler
// may move a store past them. They also need no compiler flag this way.
#pragma once

#include <stddef.h>

namespace headrace {
namespace {

// A configuration is 64 bytes.
inline void read_tile_config(void* to) { asm volatile("sttilecfg (%0)" ::"r"(to) : "memory"); }
inline void load_tile_config(const void* from) {
  asm volatile("ldtilecfg (%0)" ::"r"(from) : "memory");
}

template <int kTile>
inline void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

// Strides are in bytes.
template <int kTile>
inline void load_tile(const void* from, ptrdiff_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

// Loads rows that need not stay in the first-level cache.
template <int kTile>
inline void stream_tile(const void* from, ptrdiff_t stride) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
inline void store_tile(void* to, ptrdiff_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

// sums[row][column] += inputs[row][k] * weights[k / 2][column][k % 2]
template <int kSums, int kInputs, int kWeights>
inline void multiply_bfloat16_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
}

// The same with four to a column. The inputs are signed and the weights unsigned.
template <int kSums, int kInputs, int kWeights>
inline void multiply_int8_tiles() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
}

}  // namespace
}  // namespace headrace
