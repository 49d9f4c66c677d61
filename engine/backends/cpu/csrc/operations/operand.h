// Activations as a linear's kernel reads them, and how their rows are cut into blocks.
#pragma once

#include <cstring>

#include "../replay.h"

namespace headrace::operations {

// A block has at least the one or the other, so that fetching a panel hides behind its use.
constexpr int kFewestBlockTiles = 8, kFewestBlockRows = 64;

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

// How many rows an operand must have room for.
inline size_t padded_rows(const Weights& weights, size_t rows) {
  return round_up(rows, weights.kernels.layout.packed_rows);
}

// Where a row starts in the operand.
inline size_t row_offset(const Weights& weights, size_t stride, int row) {
  const PanelLayout& layout = weights.kernels.layout;
  const int place = row % layout.packed_rows;
  return (row - place) * stride + place * layout.operand_bytes;
}

inline void gather(const Weights& weights, const float* x, char* operand) {
  if (operand_stride(weights)) return weights.prepare(x, operand);
  std::memcpy(operand, x, weights.inputs * sizeof(float));
}

// A block of rows stays in the L2 cache while the panels stream past it.
inline int tiles_in_block(const Weights& weights, size_t stride) {
  const PanelLayout& layout = weights.kernels.layout;
  const int fewest = std::min(kFewestBlockTiles, ceil_div(kFewestBlockRows, layout.tile_rows));
  return std::max<int>(fewest, layout.block_bytes / stride / layout.tile_rows);
}

// Of the fewest blocks that hold so many rows, all about as high.
inline int block_height(const Weights& weights, size_t stride, int rows) {
  const int tile = weights.kernels.layout.tile_rows, tiles = ceil_div(rows, tile);
  return tile * ceil_div(tiles, ceil_div(tiles, tiles_in_block(weights, stride)));
}

// Long rows make low blocks, and each block reads all the weights. So where one block cannot hold
// the rows, their inputs are cut into slices, if the kernel allows.
inline int slice_count(const Weights& weights, int rows) {
  const PanelLayout& layout = weights.kernels.layout;
  const int height = layout.tile_rows * tiles_in_block(weights, gathered_stride(weights));
  if (!layout.slice_inputs || rows <= height) return 1;
  return ceil_div(weights.padded_inputs, layout.slice_inputs);
}

inline int slice_start(const Weights& weights, int slice, int slices) {
  const int multiple = weights.kernels.layout.input_multiple;
  return int(int64_t(weights.padded_inputs / multiple) * slice / slices) * multiple;
}

}  // namespace headrace::operations
