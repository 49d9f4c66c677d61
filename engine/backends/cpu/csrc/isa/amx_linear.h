// Linears on AMX tiles.
#pragma once

#include "amx.h"

namespace headrace {
namespace {

// In bfloat16, a pass multiplies up to 32 rows by a panel of 32 columns, 32 inputs at each step.
// The instruction rounds as no vector instruction does, so even one row goes this way.
constexpr int kPassVectors = 2, kPassColumns = kPassVectors * kLanes, kPassRows = 2 * kMatrixRows;
constexpr int kStepInputs = kMatrixBytes / sizeof(Bfloat16);
constexpr int kInputTileBytes = kMatrixRows * kMatrixBytes;
constexpr int kPassStepBytes = kStepInputs * kPassColumns * sizeof(Bfloat16);
constexpr int kChunkSteps = 16;   // whose weights stay in the L1 cache while the rows stream past
constexpr int kChunkRows = 256;   // that stream past them
constexpr int kFetchStreams = 8;  // into which the next panel is cut to prefetch it
using PassSums = Floats[kPassVectors];  // one row's

constexpr PanelLayout kTilePanels{.columns = kPassColumns,
                                  .depth = 2,
                                  .streams = 1,
                                  .tile_rows = kPassRows,
                                  .input_multiple = kStepInputs,
                                  .operand_bytes = kMatrixBytes,
                                  .takes_floats = false,
                                  .integers = false,
                                  .zero_point = 0,
                                  .packed_rows = kMatrixRows,
                                  .block_bytes = 1100 << 10,  // of an L2 cache of 2 MiB
                                  .slice_inputs = 2048};

void pack_row(const float* x, int inputs, char* operand) {
  for (int k = 0; k < inputs; k += kStepInputs, operand += kInputTileBytes)
    UNROLL for (int i = 0; i < kStepInputs; i += kLanes)
        put_bfloat16(operand + i * sizeof(Bfloat16), load_up_to(x + k + i, inputs - k - i));
}

// Brings a run of weights into the L2 cache, a few lines at each step.
struct RunPrefetcher {
  const char* start;
  size_t stream_bytes;
  int lines_per_step;
  size_t line = 0;

  ALWAYS_INLINE void step() {
    for (int i = 0; i < lines_per_step; i++, line++)
      prefetch<1>(start + line % kFetchStreams * stream_bytes + line / kFetchStreams * kCacheLine);
  }
};

// Adds so many steps to the sums of one or two tiles of rows, or starts them if they are `fresh`.
template <int kRowTiles>
void run_pass(const char* x, ptrdiff_t row_stride, const char* weights, int steps, bool fresh,
              PassSums* sums, RunPrefetcher& prefetcher) {
  constexpr int kCount = kRowTiles * kPassVectors;
  constexpr ptrdiff_t kPairStride = kPassVectors * kMatrixBytes;
  const auto corner = [=](int tile) INLINE_LAMBDA {
    return &sums[tile / kPassVectors * kMatrixRows][tile % kPassVectors];
  };
  for_sum_tiles(kCount, [=]<int T>() INLINE_LAMBDA {
    fresh ? zero_tile<T>() : load_tile<T>(corner(T), sizeof *sums);
  });
  RunPrefetcher ahead = prefetcher;  // a copy can stay in registers
  for (; steps > 0; steps--, x += kInputTileBytes, weights += kPassStepBytes) {
    ahead.step();
    load_tile<kWeightTile>(weights, kPairStride);
    stream_tile<kInputTile>(x, kMatrixBytes);
    multiply_bfloat16_tiles<0, kInputTile, kWeightTile>();
    load_tile<kWeightTile + 1>(weights + kMatrixBytes, kPairStride);
    multiply_bfloat16_tiles<1, kInputTile, kWeightTile + 1>();
    if constexpr (kRowTiles == 2) {
      stream_tile<kInputTile + 1>(x + kMatrixRows * row_stride, kMatrixBytes);
      multiply_bfloat16_tiles<2, kInputTile + 1, kWeightTile>();
      multiply_bfloat16_tiles<3, kInputTile + 1, kWeightTile + 1>();
    }
  }
  prefetcher = ahead;
  for_sum_tiles(kCount, [=]<int T>() INLINE_LAMBDA { store_tile<T>(corner(T), sizeof *sums); });
}

// Sums the job's slice of the inputs. After a whole tile of rows, a part of one is multiplied whole
// too: the operand and the sums have room for the spare rows, and no other row depends on them.
void sum_panel(const LinearJob& job, int panel, int first_row, int rows, PassSums* sums) {
  const int first = job.slice.first / kStepInputs;
  const int end = (job.slice.sums ? job.slice.end : job.inputs) / kStepInputs;
  const int passes = ceil_div(rows, kPassRows), steps = end - first;
  const int chunk = passes == 1 ? steps : ceil_div(steps, ceil_div(steps, kChunkSteps));
  const char* weights = job.panels + panel * job.panel_bytes;
  RunPrefetcher ahead{weights + job.panel_bytes + size_t(first) * kPassStepBytes,
                      size_t(steps) * kPassStepBytes / kFetchStreams,
                      ceil_div(kPassStepBytes / kCacheLine, passes)};
  shape_tiles(min(rows, kMatrixRows), kMatrixBytes);
  for (ptrdiff_t step = first; step < end; step += chunk) {
    for (int row = 0; row < rows; row += kPassRows) {
      const char* x = job.operand + (first_row + row) * job.operand_stride + step * kInputTileBytes;
      const auto run = rows - row > kMatrixRows ? run_pass<2> : run_pass<1>;
      run(x, job.operand_stride, weights + step * kPassStepBytes, min<int>(chunk, end - step),
          step == 0, sums + row, ahead);
    }
  }
}

void multiply_bfloat16_panel(const LinearJob& job, int panel, int column, Epilogue epilogue,
                             int first_row, int rows) {
  const Slice& slice = job.slice;
  const bool finishes = !slice.sums || slice.end == job.inputs;
  for (int row = first_row; row < first_row + rows; row += kChunkRows) {
    const int count = min(kChunkRows, first_row + rows - row);
    float* y = job.y.data + row * job.y.stride + column;
    if (finishes)
      for (int r = 0; r < count; r++) prefetch<sizeof(PassSums)>(y + r * job.y.stride);
    alignas(kCacheLine) PassSums own[kChunkRows];
    auto* sums =
        slice.sums ? reinterpret_cast<PassSums*>(slice.sums) + panel * slice.rows + row : own;
    sum_panel(job, panel, row, count, sums);
    if (!finishes) continue;
    for (int r = 0; r < count; r += kPassRows)
      kFinish<kPassVectors>[epilogue](job, sums + r, min(kPassRows, count - r), panel,
                                      y + r * job.y.stride, job.outputs - column);
  }
}

// In int8, the weights and the operand lie as for AVX-512 VNNI: a group's weights are one step from
// each stream. A group's sums are exact, so the two kernels give the same bits.
using Int8Group = Group<Int8Dot>;
using GroupSums = Ints[kMatrixRows][kPanelVectors];
static_assert(kRound<Int8Dot> == kInt8Group && kPanelVectors <= kSumTiles);

ALWAYS_INLINE void scale_and_add(const GroupSums& exact, const char* x, ptrdiff_t stride,
                                 Floats (*sums)[kPanelVectors]) {
  UNROLL for (int r = 0; r < kMatrixRows; r++) {
    const auto& group = *reinterpret_cast<const Int8Group*>(x + r * stride);
    const Ints offset = Ints{} + group.offset;
    const Floats scale = splat(group.scale);
    UNROLL for (int v = 0; v < kPanelVectors; v++) sums[r][v] =
        mul_add(__builtin_convertvector(exact[r][v] + offset, Floats), scale, sums[r][v]);
  }
}

// Each group has a scale of its own, so its sums leave the tiles. So that no unit waits, one
// group is multiplied while the one before it is stored and the one before that is scaled.
void sum_int8_tile(const LinearJob& job, const char* weights, int row, Prefetcher& prefetcher,
                   Floats (*sums)[kPanelVectors]) {
  const ptrdiff_t stride = job.operand_stride, stream = job.stream_bytes;
  const ptrdiff_t groups = job.inputs / kInt8Group;
  const char* x = job.operand + row * stride;
  alignas(kCacheLine) GroupSums exact[2];
  for (ptrdiff_t group = 0; group < groups + 2; group++) {
    if (group >= 1 && group <= groups) {
      for_sum_tiles(kPanelVectors, [&]<int T>() INLINE_LAMBDA {
        store_tile<T>(exact[(group - 1) % 2][0] + T, sizeof exact[0][0]);
      });
    }
    if (group < groups) {
      UNROLL for (int s = 0; s < kStreams; s++)
          prefetch<kStepBytes<Int8Dot>>(prefetcher.next + s * stream);
      prefetcher.next += prefetcher.pace;
      load_tile<kInputTile>(x + group * sizeof(Int8Group), stride);
      for_sum_tiles(kPanelVectors, [&]<int T>() INLINE_LAMBDA {
        constexpr int kWeights = kWeightTile + T % 2;
        zero_tile<T>();
        load_tile<kWeights>(weights + group * kStepBytes<Int8Dot> + T * kMatrixBytes, stream);
        multiply_int8_tiles<T, kInputTile, kWeights>();
      });
    }
    if (group >= 2)
      scale_and_add(exact[group % 2], x + (group - 2) * sizeof(Int8Group), stride, sums);
  }
}

// The rows must be whole tiles.
void multiply_int8_panel(const LinearJob& job, int panel, int column, Epilogue epilogue,
                         int first_row, int rows) {
  const char* weights = job.panels + panel * job.panel_bytes;
  Prefetcher prefetcher = panel_prefetcher<Int8Dot>(job, weights, rows / kMatrixRows);
  shape_tiles(kMatrixRows, kInt8Group);
  for (int row = first_row; row < first_row + rows; row += kMatrixRows) {
    float* y = job.y.data + row * job.y.stride + column;
    for (int r = 0; r < kMatrixRows; r++) prefetch<kPanelColumns * 4>(y + r * job.y.stride);
    Floats sums[kMatrixRows][kPanelVectors] = {};
    sum_int8_tile(job, weights, row, prefetcher, sums);
    kFinish<kPanelVectors>[epilogue](job, sums, kMatrixRows, panel, y, job.outputs - column);
  }
}

}  // namespace
}  // namespace headrace
