// Reads the scales of a slab, along with its codes. The including file has defined load_bytes and
// load_halves, which widen one int8 or float16 for each lane.
#pragma once

#include "units.h"

namespace headrace {
namespace {

constexpr int kSlabRows = 80;  // that share the work of converting a slab

class ScaleReader {
 public:
  Floats scale[kPanelVectors], zero[kPanelVectors], min[kPanelVectors];

  ALWAYS_INLINE explicit ScaleReader(const Slab& slab) : coding_(*slab.coding), at_(slab.scales) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      scale[v] = min[v] = span_scale_[v] = span_min_[v] = Floats{};
      zero[v] = splat(coding_.zero);
    }
  }

  // Moves on to the unit that starts at this input. Calls body(codes, first step) for each of its
  // least groups, with the scales at that group.
  template <Code kCode, class Body>
  ALWAYS_INLINE void read(Unit<kCode> unit, int input, Body body) {
    const auto each_group = [&](const auto& codes) INLINE_LAMBDA {
      UNROLL for (int k = 0; k < kUnitInputs[kCode]; k += kLeastGroup[kCode]) {
        if constexpr (kCode <= kFp8) reach<kCode>(input + k, k > 0);
        body(codes, k / 4);
      }
    };
    if constexpr (kHasGrid<kCode>) {
      Words high[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; v++) high[v] =
          coding_.high_indices ? Words(next_bytes()) & 0xff : Words{};
      const GridUnit<kCode> codes(unit, *coding_.codebook, high);
      each_group(Translated<GridUnit<kCode>>{codes, *coding_.codebook});
    } else if constexpr (kHasCodebook<kCode>) {
      each_group(Translated<Unit<kCode>>{unit, *coding_.codebook});
    } else {
      each_group(unit);
    }
  }

 private:
  template <Code kCode>
  ALWAYS_INLINE void reach(int input, bool second_half) {
    if (input != next_group_) return;
    next_group_ += coding_.group;
    const bool mins = kMayHaveMins<kCode> && coding_.mins;
    if (!second_half) prefetch<2 * kCacheLine>(at_ + 2 * kSlabLead);
    if (levels_of(kCode) == kNibbleLevels && second_half) {
      at_ -= kPanelColumns * (1 + mins);  // the same bytes again
    } else if (input == next_span_) {
      next_span_ += coding_.span;
      read_values(span_scale_);
      if constexpr (kHasCodebook<kCode>)
        UNROLL for (int v = 0; v < kPanelVectors; v++) span_scale_[v] *= coding_.step;
      if (mins) read_values(span_min_);
    }
    read_levels<kCode>(span_scale_, second_half, scale);
    if (mins) read_levels<kCode>(span_min_, second_half, min);
    if (kMayHaveZeros<kCode> && coding_.zeros) {
      UNROLL for (int v = 0; v < kPanelVectors; v++) zero[v] = floats(next_bytes()) + coding_.zero;
    }
  }

  static ALWAYS_INLINE Floats floats(Ints x) { return __builtin_convertvector(x, Floats); }

  ALWAYS_INLINE const char* next(int bytes) { return (at_ += bytes) - bytes; }

  ALWAYS_INLINE Ints next_bytes() { return load_bytes(next(kLanes)); }

  ALWAYS_INLINE void read_values(Floats* to) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) to[v] =
        coding_.halves ? load_halves(next(2 * kLanes)) : load(next(4 * kLanes));
  }

  template <Code kCode>
  ALWAYS_INLINE void read_levels(const Floats* values, bool second_half, Floats* to) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      if constexpr (levels_of(kCode) == kNibbleLevels)
        to[v] = values[v] * (floats(next_bytes() >> 4 * second_half & 15) + coding_.level_offset);
      else if constexpr (levels_of(kCode) == kFp8Levels)
        to[v] = values[v] * decode_fp8(Words(next_bytes()) << 24);
      else
        to[v] = coding_.levels ? values[v] * floats(next_bytes()) : values[v];
    }
  }

  const Coding coding_;
  const char* at_;
  int next_group_ = 0, next_span_ = 0;
  Floats span_scale_[kPanelVectors], span_min_[kPanelVectors];
};

constexpr PanelLayout slab_layout(int block_bytes) {
  return {.columns = kPanelColumns,
          .depth = kStreamVectors * kLanes,  // columns in a stream
          .streams = 1,
          .tile_rows = kTileRows,
          .input_multiple = kOperandBlock,
          .operand_bytes = block_bytes,
          .takes_floats = false,
          .integers = false,
          .zero_point = 0};
}

// Calls body.operator()<C>() with C equal to `code`, which is at most kLast.
template <Code kLast, class Body>
ALWAYS_INLINE void with_code(Code code, Body body) {
  if (code == kLast) return body.template operator()<kLast>();
  if constexpr (kLast > 0) with_code<Code(kLast - 1)>(code, body);
}

// Hides a pointer's origin, or the compiler works out every address near it ahead of the loop.
template <class T>
ALWAYS_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// A Stage converts the `next` few inputs of a slab, which every tile of rows then uses.
template <class Stage>
__attribute__((noinline)) void add_in_stages(const Slab& slab, const char* x, ptrdiff_t stride,
                                             int rows, Floats (*out)[kPanelVectors]) {
  const int tiles = ceil_div(rows, Stage::kRows);
  for (Stage stage(slab); stage.next();)
    for_row_tiles<Stage::kRows>(0, rows, [&]<int R>(int row) {
      stage.template multiply<R>(x + row * stride, stride, tiles, out + row);
    });
}

// kAddSlab adds the product of one slab and some rows of the operand to their sums.
template <auto kAddSlab>
void multiply_slabs(const LinearJob& job, int panel, int column, Epilogue epilogue, int first_row,
                    int rows) {
  const int height = ceil_div(rows, ceil_div(rows, kSlabRows));
  for (int top = first_row; top < first_row + rows; top += height) {
    const int count = min(height, first_row + rows - top);
    const char* x = job.operand + top * job.operand_stride;
    float* y = job.y.data + top * job.y.stride + column;
    Floats out[kSlabRows][kPanelVectors];
    for (int r = 0; r < count; r++) {
      prefetch<kPanelColumns * 4>(y + r * job.y.stride);
      UNROLL for (int v = 0; v < kPanelVectors; v++) out[r][v] = Floats{};
    }
    for (int i = job.first_slabs[panel]; i < job.first_slabs[panel + 1]; i++)
      kAddSlab(job.slabs[i], x, job.operand_stride, count, out);
    kFinish<kPanelVectors>[epilogue](job, out, count, panel, y, job.outputs - column);
  }
}

}  // namespace
}  // namespace headrace
