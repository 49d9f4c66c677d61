// An adapter's two products, each as strips that are one vector wide.
#pragma once

#include "tile.h"

namespace headrace {
namespace {

constexpr int kStripLead = 2048;  // bytes that the prefetcher runs ahead

// Even and odd inputs have a sum each, so that one row alone does not wait on itself.
template <class Dot, int R>
ALWAYS_INLINE void multiply_strips(const StripJob& job, const int* rows) {
  using Weight = typename Dot::Weight;
  constexpr int kPairBytes = 2 * kLanes * sizeof(Weight);
  const float* x[R];
  UNROLL for (int r = 0; r < R; r++) x[r] = job.x.data + rows[r] * job.x.stride;
  for (const Strip* strip = job.strips; strip < job.strips + job.count; strip++) {
    const char* pair = job.weights + strip->offset;
    Floats sums[2][R];
    UNROLL for (int r = 0; r < R; r++) sums[0][r] = sums[1][r] = Floats{};
    const auto take = [&](ptrdiff_t k, int odd) INLINE_LAMBDA {
      const int skipped = Dot::kDepth == 1 ? odd * kLanes : 0;
      const Floats weights = Dot::weights(reinterpret_cast<const Weight*>(pair) + skipped, odd);
      UNROLL for (int r = 0; r < R; r++)
        sums[odd][r] = mul_add(weights, splat(x[r][k + odd]), sums[odd][r]);
    };
    ptrdiff_t k = strip->first_input;
    const ptrdiff_t end = k + strip->inputs;
    for (; k + 2 <= end; k += 2, pair += kPairBytes) {
      prefetch<kPairBytes>(pair + kStripLead);
      take(k, 0);
      take(k, 1);
    }
    if (k < end) take(k, 0);

    const Floats scale = splat(strip->scale);
    const int left = job.end_column - strip->column;
    UNROLL for (int r = 0; r < R; r++) {
      float* y = job.y.data + rows[r] * job.y.stride + strip->column;
      const Floats sum = sums[0][r] + sums[1][r];
      store_up_to(y, left, job.adds ? mul_add(sum, scale, load_up_to(y, left)) : sum);
    }
  }
}

template <class Dot>
void multiply_strips(const StripJob& job, const int* rows, int count) {
  for_row_tiles<kTileRows>(0, count, [&]<int R>(int first) __attribute__((noinline)) {
    multiply_strips<Dot, R>(job, rows + first);
  });
}

// The arithmetic of finish_tile, so that a row without an adapter keeps its bits.
void apply_gate(Epilogue epilogue, const float* gates, const float* ups, int count, float* y) {
  for_vectors(count, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    const Floats gate = load_up_to(gates + i, left), up = load_up_to(ups + i, left);
    if (epilogue == kClampedGate) return store_up_to(y + i, left, clamped_swiglu(gate, up));
    store_up_to(y + i, left, up * (epilogue == kSiluGate ? silu(gate) : gelu_tanh(gate)));
  });
}

constexpr LoraKernels lora_kernels() {
  return {kLanes, {multiply_strips<Float32Dot>, multiply_strips<WideningDot>}, apply_gate};
}

}  // namespace
}  // namespace headrace
