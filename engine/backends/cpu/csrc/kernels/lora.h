// An adapter's two products, each as strips that are one vector wide.
#pragma once

#include "tile.h"

namespace headrace {
namespace {

constexpr int kStripLead = 1536;  // bytes that the prefetcher runs ahead

// V strips, from `column` on. As in a linear, a lane takes its inputs one by one, rising.
template <class Dot, int R, int V>
ALWAYS_INLINE void multiply_strips(const StripJob& job, int column, const int* rows) {
  using Weight = typename Dot::Weight;
  const float* x[R];
  const Weight* weights[V];
  Floats sums[R][V];
  UNROLL for (int r = 0; r < R; r++) x[r] = job.x.data + rows[r] * job.x.stride;
  UNROLL for (int v = 0; v < V; v++)
    weights[v] = reinterpret_cast<const Weight*>(job.strips + (column / kLanes + v) * job.strip_bytes);
  UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] = Floats{};

  const auto take = [&](ptrdiff_t k, int odd) INLINE_LAMBDA {
    const ptrdiff_t at = (Dot::kDepth == 1 ? k + odd : k) * kLanes;
    Floats w[V];
    UNROLL for (int v = 0; v < V; v++) w[v] = Dot::weights(weights[v] + at, odd);
    UNROLL for (int r = 0; r < R; r++) {
      const Floats input = splat(x[r][k + odd]);
      UNROLL for (int v = 0; v < V; v++) sums[r][v] = add_product(sums[r][v], w[v], input);
    }
  };
  const ptrdiff_t inputs = job.inputs;
  for (ptrdiff_t k = 0; k + 1 < inputs; k += 2) {
    UNROLL for (int v = 0; v < V; v++)
      prefetch<2 * kLanes * sizeof(Weight)>(weights[v] + k * kLanes + kStripLead / sizeof(Weight));
    take(k, 0);
    take(k, 1);
  }
  if (inputs % 2) take(inputs - 1, 0);

  const Floats scale = splat(job.scale);
  const Rows y{job.y.data + column, job.y.stride};
  const bool adds = job.adds;
  const auto finish = [&](int columns) INLINE_LAMBDA {
    UNROLL for (int i = 0; i < R * V; i++) {
      const int r = i / V, v = i % V, left = v + 1 < V ? kLanes : columns - v * kLanes;
      float* to = y.data + rows[r] * y.stride + v * kLanes;
      store_up_to(to, left, adds ? mul_add(sums[r][v], scale, load_up_to(to, left)) : sums[r][v]);
    }
  };
  job.columns - column >= V * kLanes ? finish(V * kLanes) : finish(job.columns - column);
}

template <class Dot>
void multiply_strips(const StripJob& job, const int* rows, int count) {
  for (int column = 0; column < job.columns; column += kPanelVectors * kLanes)
    with_rows<kPanelVectors>(min(kPanelVectors, ceil_div(job.columns - column, kLanes)), [&]<int V>() {
      for_row_tiles<kTileRows>(0, count, [&]<int R>(int first) __attribute__((noinline)) {
        multiply_strips<Dot, R, V>(job, column, rows + first);
      });
    });
}

// The arithmetic of finish_tile, so that a row without an adapter keeps its bits.
void apply_gate(Epilogue epilogue, const float* gates, const float* ups, int count, float* y) {
  for_vectors(count, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    const Floats gate = load_up_to(gates + i, left), up = load_up_to(ups + i, left);
    if (epilogue == kClampedGate) return store_up_to(y + i, left, clamped_swiglu(gate, up));
    if (epilogue == kSoftcappedGate) return store_up_to(y + i, left, softcapped_swiglu(gate, up));
    store_up_to(y + i, left, up * (epilogue == kSiluGate ? silu(gate) : gelu_tanh(gate)));
  });
}

constexpr LoraKernels lora_kernels() {
  return {kLanes, {multiply_strips<Float32Dot>, multiply_strips<WideningDot>}, apply_gate};
}

}  // namespace
}  // namespace headrace
