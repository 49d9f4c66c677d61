// Weights that stay in MXFP4, and are widened in registers. Activations are float32.
//
// A panel is a run of blocks, each for kMxfp4Block inputs: [word][column] of eight 4-bit codes,
// lowest first, and then [column] of exponent bytes.
#pragma once

#include "linear.h"

namespace headrace {
namespace {

struct Mxfp4Dot : Float32Dot {
  static constexpr bool kMxfp4 = true;
};

// The value of the code in each lane's low four bits.
ALWAYS_INLINE Floats decode_fp4(Ints codes) {
  const auto compute = [](Ints code) INLINE_LAMBDA {
    // As a normal float this is right from 1 up. The two subnormal codes give 0.5 and 0.75.
    const Floats normal = Floats(((code & 7) << 22) + (126 << 23));
    return Floats(Ints(min(normal, normal + normal - 1.0f)) | ((code & 8) << 28));
  };
#ifndef __clang__
  if constexpr (kLanes == 16) return __builtin_shuffle(compute(lane_numbers()), codes);
#endif
  return compute(codes);
}

template <class Dot, int R>
  requires(Dot::kMxfp4)
ALWAYS_INLINE void multiply_tile(const LinearJob& job, const char* panel, int row, Prefetcher&,
                                 Floats (&out)[R][kPanelVectors]) {
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  constexpr int V = kPanelVectors, kBlockBytes = kMxfp4BlockBytes * kPanelColumns;
  constexpr int kWordBytes = 4 * kPanelColumns, kWords = kMxfp4Block / 8, kLead = 4096;
  const ptrdiff_t stride = job.operand_stride / sizeof(float);
  const float* x = reinterpret_cast<const float*>(job.operand) + row * stride;
  UNROLL for (int i = 0; i < R * V; i++) out[i / V][i % V] = Floats{};
  for (int left = job.inputs; left > 0; left -= kMxfp4Block, panel += kBlockBytes) {
    prefetch<kBlockBytes>(panel + kLead);
    Floats sums[R][V];
    UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] = Floats{};
    for (int word = 0; word < kWords; word++, x += 8) {
      UNROLL for (int step = 0; step < 8; step++) {
        Floats weights[V];
        UNROLL for (int v = 0; v < V; v++) weights[v] =
            decode_fp4(load<Ints>(panel + word * kWordBytes + v * sizeof(Ints)) >> 4 * step);
        UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] =
            add_product(sums[i / V][i % V], weights[i % V], splat(x[i / V * stride + step]));
      }
    }
    UNROLL for (int v = 0; v < V; v++) {
      const Bytes exponents = load<Bytes>(panel + kWords * kWordBytes + v * kLanes);
      const Floats scale = Floats(__builtin_convertvector(exponents, Ints) << 23);
      UNROLL for (int r = 0; r < R; r++) out[r][v] = mul_add(sums[r][v], scale, out[r][v]);
    }
  }
}

constexpr LinearKernels mxfp4_kernels() {
  LinearKernels kernels = linear_kernels<Float32Dot>();
  kernels.layout.streams = 1;
  kernels.layout.input_multiple = kMxfp4Block;
  kernels.layout.operand_bytes = kMxfp4Block * sizeof(float);
  kernels.multiply = multiply<multiply_panel<Mxfp4Dot>>;
  return kernels;
}

}  // namespace
}  // namespace headrace
