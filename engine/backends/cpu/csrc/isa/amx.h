// What the AMX kernels share: the part that each tile plays, and its shape.
#pragma once

#include "avx512vnni.h"

#ifndef HEADRACE_EMULATE_AMX  // the tests bring their own
#include "amx_instructions.h"
#endif

namespace headrace {
namespace {

// Tiles 0 to 3 hold sums, 4 and 5 hold inputs, and 6 and 7 hold weights.
constexpr int kSumTiles = 4, kInputTile = 4, kWeightTile = 6, kTiles = 8;
constexpr int kMatrixRows = 16, kMatrixBytes = 64;  // of the largest tile

struct alignas(kCacheLine) TileConfig {
  uint8_t palette, first_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
};

// Shapes the tiles for so many rows of so many bytes of inputs. What they hold may be lost.
// Every kernel starts with this, because torch reshapes and releases tiles on the same threads.
inline void shape_tiles(int rows, int input_bytes) {
  TileConfig wanted{.palette = 1}, found;
  UNROLL for (int tile = 0; tile < kTiles; tile++) {
    wanted.rows[tile] = tile < kWeightTile ? rows : input_bytes / sizeof(float);
    wanted.bytes[tile] = tile < kInputTile || tile >= kWeightTile ? kMatrixBytes : input_bytes;
  }
  read_tile_config(&found);  // which is far quicker than loading one
  if (lane_bits(load<Ints>(&found) ^ load<Ints>(&wanted))) load_tile_config(&wanted);
}

// Calls body.operator()<kTile>() for the first `count` tiles of sums, or for all of them.
template <int kTile = 0, class Body>
ALWAYS_INLINE void for_sum_tiles(int count, Body body) {
  body.template operator()<kTile>();
  if constexpr (kTile + 1 < kSumTiles)
    if (kTile + 1 < count) for_sum_tiles<kTile + 1>(count, body);
}

ALWAYS_INLINE void put_bfloat16(void* to, Floats x) { store(to, _mm512_cvtneps_pbh(x)); }

}  // namespace
}  // namespace headrace
