// Attention's two multiplies on AMX tiles. A page's keys and values load as tiles just as they lie,
// 16 dimensions or positions deep, so an instruction's depth never depends on the batch.
#pragma once

#include "amx.h"

namespace headrace {
namespace {

struct TileDot {
  using Weight = Bfloat16;
  using Input = Bfloat16;
  static constexpr int kDepth = 2, kMatrixRows = headrace::kMatrixRows;
  static void put(Input* to, Floats x) { put_bfloat16(to, x); }

  // scores[row][position] = queries[row] . keys[position], for whole pages.
  static void score(const Input* queries, int rows, ptrdiff_t dim, const Weight* const* keys,
                    int pages, Rows scores, PagePrefetcher& prefetcher) {
    PagePrefetcher ahead = prefetcher;  // a copy can stay in registers
    for (int row = 0; row < rows; row += kMatrixRows) {
      shape_tiles(min(rows - row, kMatrixRows), kPage * sizeof(Input));
      for (int page = 0; page < pages; page += kSumTiles) {
        for_sum_tiles(pages - page, []<int T>() INLINE_LAMBDA { zero_tile<T>(); });
        for (ptrdiff_t d = 0; d < dim; d += kPage) {
          load_tile<kInputTile>(queries + row * dim + d, dim * sizeof(Input));
          for_sum_tiles(pages - page, [&]<int T>() INLINE_LAMBDA {
            add_products<T>(keys[page + T] + d * kPage, kPage, ahead);
          });
        }
        for_sum_tiles(pages - page, [&]<int T>() INLINE_LAMBDA {
          store_tile<T>(row_of(scores, row) + (page + T) * kPage, scores.stride * sizeof(float));
        });
      }
    }
    prefetcher = ahead;
  }

  // outputs[row] = outputs[row] * decay(row) + weights[row][position] * values[position].
  // The values come in pages, and both they and the outputs are `width` wide.
  template <class Decay>
  static void mix(const Input* weights, ptrdiff_t weight_stride, int rows, Decay decay,
                  const Weight* const* values, int pages, int width, Rows outputs,
                  PagePrefetcher& prefetcher) {
    for (int row = 0; row < rows; row++) {
      const float factor = decay(row);
      for (float *at = row_of(outputs, row), *end = at + width; at < end; at += kLanes)
        store(at, load(at) * factor);
    }
    PagePrefetcher ahead = prefetcher;
    for (int row = 0; row < rows; row += kMatrixRows) {
      shape_tiles(min(rows - row, kMatrixRows), kPage * sizeof(Input));
      for (int d = 0; d < width; d += kSumTiles * kLanes) {
        const int tiles = (width - d) / kLanes;
        float* corner = row_of(outputs, row) + d;
        for_sum_tiles(tiles, [&]<int T>() INLINE_LAMBDA {
          load_tile<T>(corner + T * kLanes, outputs.stride * sizeof(float));
        });
        for (int page = 0; page < pages; page++) {
          load_tile<kInputTile>(weights + row * weight_stride + page * kPage,
                                weight_stride * sizeof(Input));
          for_sum_tiles(tiles, [&]<int T>() INLINE_LAMBDA {
            add_products<T>(values[page] + (d + T * kLanes) * kDepth, width, ahead);
          });
        }
        for_sum_tiles(tiles, [&]<int T>() INLINE_LAMBDA {
          store_tile<T>(corner + T * kLanes, outputs.stride * sizeof(float));
        });
      }
    }
    prefetcher = ahead;
  }

 private:
  // Multiplies the tile of inputs by 16 columns of a panel that has so many.
  template <int kSums>
  static ALWAYS_INLINE void add_products(const Weight* panel, ptrdiff_t columns,
                                         PagePrefetcher& ahead) {
    constexpr int kWeights = kWeightTile + kSums % 2, kVectorsRead = kPage / kDepth;
    UNROLL for (int half = 0; half < 2; half++) ahead.step<kVectorsRead / 2>();
    load_tile<kWeights>(panel, columns * kDepth * sizeof(Weight));
    multiply_bfloat16_tiles<kSums, kInputTile, kWeights>();
  }
};

}  // namespace
}  // namespace headrace
