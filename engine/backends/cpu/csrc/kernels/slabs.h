// Reads the codes and the scales of a slab. The including file has defined load_bytes and
// load_halves, which widen one int8 or float16 for each lane.
#pragma once

#include "linear.h"

namespace headrace {
namespace {

using Words = uint32_t __attribute__((vector_size(sizeof(Ints))));

constexpr int kSlabRows = 80;    // that share the work of converting a slab
constexpr int kSlabLead = 1024;  // bytes that are prefetched in each stream; 2048 is slower
constexpr int kStreamVectors = sizeof(Ints) < kCacheLine ? kPanelVectors : 1;
constexpr int kStreamStep = kStreamVectors * sizeof(Ints);  // bytes of a unit in each stream

template <Code kCode>
constexpr int kUnitStreams = kUnitWords[kCode] * kPanelVectors / kStreamVectors;

// One unit of a slab's codes, for all the columns of its panel.
template <Code kCode>
struct Unit {
  static constexpr int kSteps = kUnitInputs[kCode] / 4;

  const char* start;
  ptrdiff_t stream_bytes;

  ALWAYS_INLINE Words word(int index, int v) const {
    const int vector = index * kPanelVectors + v;
    return load<Words>(start + vector / kStreamVectors * stream_bytes +
                       vector % kStreamVectors * sizeof(Words));
  }

  ALWAYS_INLINE void prefetch_ahead() const {
    UNROLL for (int i = 0; i < kUnitStreams<kCode>; i++)
        prefetch<1>(start + i * stream_bytes + kSlabLead);
  }

  // A code in each byte.
  ALWAYS_INLINE Words step(int index, int v) const {
    if constexpr (kCodeBits[kCode] == 8) return word(index, v);
    constexpr int kHalf = kSteps / 2, kHighBits = kCodeBits[kCode] - 4;
    const Words low = word(index % kHalf, v) >> index / kHalf * 4 & 0x0f0f0f0f;
    if constexpr (kHighBits == 0) return low;
    const int at = index * kHighBits;
    const Words high = at < 4 ? word(kHalf, v) << (4 - at) : word(kHalf, v) >> (at - 4);
    return low | (high & (kHighBits == 1 ? 0x10101010 : 0x30303030));
  }
};

class ScaleReader {
 public:
  Floats scale[kPanelVectors], zero[kPanelVectors], min[kPanelVectors];

  ALWAYS_INLINE explicit ScaleReader(const Slab& slab) : coding_(*slab.coding), at_(slab.scales) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      scale[v] = min[v] = span_scale_[v] = span_min_[v] = Floats{};
      zero[v] = splat(coding_.zero);
    }
  }

  // Moves on to a unit that starts at this input.
  ALWAYS_INLINE void reach(int input) {
    if (input != next_group_) return;
    next_group_ += coding_.group;
    prefetch<2 * kCacheLine>(at_ + 2 * kSlabLead);
    if (input == next_span_) {
      next_span_ += coding_.span;
      read_values(span_scale_);
      if (coding_.mins) read_values(span_min_);
    }
    read_levels(span_scale_, scale);
    if (coding_.mins) read_levels(span_min_, min);
    if (coding_.zeros) {
      UNROLL for (int v = 0; v < kPanelVectors; v++) zero[v] = next_bytes() + coding_.zero;
    }
  }

 private:
  ALWAYS_INLINE const char* next(int bytes) { return (at_ += bytes) - bytes; }

  ALWAYS_INLINE Floats next_bytes() {
    return __builtin_convertvector(load_bytes(next(kLanes)), Floats);
  }

  ALWAYS_INLINE void read_values(Floats* to) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) to[v] =
        coding_.halves ? load_halves(next(2 * kLanes)) : load(next(4 * kLanes));
  }

  ALWAYS_INLINE void read_levels(const Floats* values, Floats* to) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) to[v] =
        coding_.levels ? values[v] * next_bytes() : values[v];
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
    kFinish[epilogue](job, out, count, panel, y, job.outputs - column);
  }
}

}  // namespace
}  // namespace headrace
