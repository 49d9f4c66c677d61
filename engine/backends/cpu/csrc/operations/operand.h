// Activations as a linear's kernel reads them, and how their rows are cut into blocks.
#pragma once

#include <cstring>

#include "../replay.h"

namespace headrace::operations {

constexpr size_t kRowBlockBytes = 256 << 10;  // of activations: half of a small L2 cache
constexpr int kFewestBlockTiles = 8;          // so that fetching a panel hides behind its use

// 0 if the kernel reads float32 rows where they lie.
inline size_t operand_stride(const Weights& weights) {
  const PanelLayout& layout = weights.kernels.layout;
  if (layout.takes_floats && weights.inputs == weights.padded_inputs) return 0;
  return spread_stride(size_t(weights.padded_inputs) / layout.input_multiple *
                       layout.operand_bytes);
}

// The stride of a copy, for rows that must be brought together even if they stay float32.
inline size_t gathered_stride(const Weights& weights) {
  const size_t converted = operand_stride(weights);
  return converted ? converted : spread_stride(weights.inputs * sizeof(float));
}

inline void gather(const Weights& weights, const float* x, char* operand) {
  if (operand_stride(weights)) return weights.prepare(x, operand);
  std::memcpy(operand, x, weights.inputs * sizeof(float));
}

// A block of rows stays in the L2 cache while the panels stream past it.
inline int tiles_in_block(const Weights& weights, size_t stride) {
  const int tile = weights.kernels.layout.tile_rows;
  return std::max<int>(kFewestBlockTiles, kRowBlockBytes / stride / tile);
}

// Of the fewest blocks that hold so many rows, all about as high.
inline int block_height(const Weights& weights, size_t stride, int rows) {
  const int tile = weights.kernels.layout.tile_rows, tiles = ceil_div(rows, tile);
  return tile * ceil_div(tiles, ceil_div(tiles, tiles_in_block(weights, stride)));
}

}  // namespace headrace::operations
