// Slabs of any coding times float32 activations. Weights are widened into the first-level cache,
// a few inputs at a time, to exactly the values that the checkpoint means.
#pragma once

#include "slabs.h"

namespace headrace {
namespace {

constexpr int kWidenedInputs = 64;

// Writes one least group, from its `first` step on, for one vector of columns. `to` is
// [input of the unit][vector].
template <Code kCode, class Codes>
ALWAYS_INLINE void widen_group(const Codes& unit, int first, const ScaleReader& scales, int v,
                               Floats (*to)[kPanelVectors]) {
  const Floats scale = scales.scale[v], zero = scales.zero[v], min = scales.min[v];
  UNROLL for (int i = 0; i < kLeastGroup[kCode] / 4; i++) {
    const int step = first + i;
    Words codes{};
    if constexpr (kCode <= kFp8) codes = unit.step(step, v);
    UNROLL for (int byte = 0; byte < 4; byte++) {
      const int k = 4 * step + byte;
      if constexpr (kCode == kPlainFloat32)
        to[k][v] = Floats(unit.word(k, v));
      else if constexpr (kCode == kPlainBfloat16)
        to[k][v] = Floats(k % 2 ? unit.word(k / 2, v) & 0xffff0000 : unit.word(k / 2, v) << 16);
      else if constexpr (kCode == kFp8)
        to[k][v] = decode_fp8(codes << (24 - 8 * byte)) * scale;
      else
        to[k][v] =
            (__builtin_convertvector(Ints(codes >> 8 * byte & 0xff), Floats) - zero) * scale - min;
    }
  }
}

class Widener {
 public:
  static constexpr int kRows = kTileRows;

  explicit Widener(const Slab& slab, int first_vector = 0, int end_vector = kPanelVectors)
      : slab_(slab), scales_(slab), first_vector_(first_vector), end_vector_(end_vector) {}

  __attribute__((noinline)) bool next() {
    first = end, end = min(end + kWidenedInputs, slab_.coding->inputs);
    with_code<kPlainFloat32>(slab_.coding->code, [&]<Code kCode>() {
      for (int k = first; k < end; k += kUnitInputs[kCode]) {
        const Unit<kCode> unit{slab_.codes + k / kUnitInputs[kCode] * kStreamStep,
                               slab_.stream_bytes};
        unit.prefetch_ahead();
        scales_.read(unit, k, [&](const auto& codes, int step) INLINE_LAMBDA {
          _Pragma("GCC unroll 1") for (int v = first_vector_; v < end_vector_; v++)
              widen_group<kCode>(codes, step, scales_, v, weights + (k - first));
        });
      }
    });
    return first < end;
  }

  // Adds to `out`.
  template <int R>
  __attribute__((noinline)) void multiply(const char* x, ptrdiff_t stride, int,
                                          Floats (*out)[kPanelVectors]) const {
    constexpr int V = kPanelVectors;
    Floats sums[R][V];
    UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] = out[i / V][i % V];
    x += first * sizeof(float);
    const auto column = [&](ptrdiff_t k, int v) INLINE_LAMBDA {
      return reinterpret_cast<const float*>(&weights[k][v]);
    };
    accumulate<Float32Dot>(sums, x, stride, end - first, column, []() INLINE_LAMBDA {});
    UNROLL for (int i = 0; i < R * V; i++) out[i / V][i % V] = sums[i / V][i % V];
  }

  Floats weights[kWidenedInputs][kPanelVectors];
  int first = 0, end = 0;  // their inputs

 private:
  const Slab& slab_;
  ScaleReader scales_;
  const int first_vector_, end_vector_;
};

void read_column(const Slab& slab, int column, float* to) {
  const int v = column / kLanes;
  for (Widener widener(slab, v, v + 1); widener.next();)
    for (int k = widener.first; k < widener.end; k++)
      to[k] = widener.weights[k - widener.first][v][column % kLanes];
}

void add_widened(const Slab& slab, const char* x, ptrdiff_t stride, int rows,
                 Floats (*out)[kPanelVectors]) {
  add_in_stages<Widener>(slab, x + slab.coding->first_input * sizeof(float), stride, rows, out);
}

void copy_blocks(const float* x, int inputs, char* operand) {
  auto* to = reinterpret_cast<float*>(operand);
  for (int k = 0; k < ceil_div(inputs, kOperandBlock) * kOperandBlock; k += kLanes)
    store(to + k, load_up_to(x + k, inputs - k));
}

constexpr LinearKernels widened_kernels() {
  return {slab_layout(kOperandBlock * sizeof(float)), copy_blocks,
          multiply<multiply_slabs<add_widened>>};
}

}  // namespace
}  // namespace headrace
