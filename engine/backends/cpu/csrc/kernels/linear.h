// Rows of activations times one panel of packed weights, with the epilogue fused.
#pragma once

#include "tile.h"

namespace headrace {
namespace {

constexpr int kPanelColumns = kPanelVectors * kLanes;
constexpr int kPrefetchLead = kStreams == 1 ? 3072 : 768;  // bytes, in each stream

template <class Dot>
constexpr bool kIntegers = requires { Dot::kGroup; };

template <class Dot>
constexpr int kStepBytes = kPanelColumns * Dot::kDepth * sizeof(typename Dot::Weight);

// The inputs of one step from each stream.
template <class Dot>
constexpr int kRound = kStreams * Dot::kDepth;

// Activations that share one scale, and whose products are summed exactly.
template <class Dot>
struct Group {
  typename Dot::Input values[Dot::kGroup];
  float scale;
  int32_t offset;  // cancels the weights' zero point
};

template <class Dot>
void convert_row(const float* x, int inputs, char* operand) {
  auto* to = reinterpret_cast<typename Dot::Input*>(operand);
  for_vectors(inputs, [&](ptrdiff_t k, int left)
                          INLINE_LAMBDA { Dot::put(to + k, load_up_to(x + k, left)); });
  for (int k = ceil_div(inputs, kLanes) * kLanes; k % kRound<Dot>; k += kLanes)
    Dot::put(to + k, Floats{});
}

template <class Dot>
void quantize_row(const float* x, int inputs, char* operand) {
  constexpr int kVectors = Dot::kGroup / kLanes;
  constexpr bool kWide = sizeof(typename Dot::Weight) == 2;
  constexpr float kTopLevel = kWide ? 32000 : 127;
  auto* group = reinterpret_cast<Group<Dot>*>(operand);
  for (int k = 0; k < inputs; k += Dot::kGroup, group++) {
    Floats values[kVectors], mass{};
    Ints magnitudes{}, total{};  // compared as integers, so that NaN wins and reaches the scale
    UNROLL for (int v = 0; v < kVectors; v++) {
      values[v] = load_up_to(x + k + v * kLanes, inputs - k - v * kLanes);
      magnitudes = max(magnitudes, Ints(values[v]) & 0x7fffffff);
      mass += Floats(Ints(values[v]) & 0x7fffffff);
    }
    float range = __builtin_bit_cast(float, max_lane(magnitudes));
    // Levels that add up to less than 2 ** 16 cannot overflow a sum, whatever the weights.
    if constexpr (kWide) range = max(sum_lanes(mass) / 2, range);
    const float inverse = kTopLevel / max(range, kSmallestRange);
    UNROLL for (int v = 0; v < kVectors; v++) {
      const Ints levels = nearest(values[v] * inverse);
      Dot::put(group->values + v * kLanes, levels);
      total += levels;
    }
    group->scale = range / kTopLevel;
    group->offset = int32_t(-Dot::kZeroPoint * int64_t(sum_lanes(total)));
  }
}

// Walks through the weights ahead of their use, at an even pace however many tiles reuse them.
struct Prefetcher {
  const char* next;
  ptrdiff_t pace;
};

// The first tile reads the whole panel while the prefetcher moves a fraction as far.
template <class Dot>
ALWAYS_INLINE Prefetcher panel_prefetcher(const LinearJob& job, const char* panel, int tiles) {
  return {panel + job.panel_bytes - job.panel_bytes / tiles + kPrefetchLead,
          ceil_div(kStepBytes<Dot>, tiles)};
}

template <class Dot, int R>
ALWAYS_INLINE void multiply_tile(const LinearJob& job, const char* panel, int row,
                                 Prefetcher& prefetcher, Floats (&out)[R][kPanelVectors]) {
  using Weight = typename Dot::Weight;
  constexpr int V = kPanelVectors;
  const ptrdiff_t stride = job.operand_stride, stream = job.stream_bytes, pace = prefetcher.pace;
  const char *x = job.operand + row * stride, *ahead = prefetcher.next;
  typename Dot::Sum sums[R][V];
  const auto multiply_rounds = [&](int inputs) INLINE_LAMBDA {
    for (ptrdiff_t k = 0; k < inputs; k += kRound<Dot>, panel += kStepBytes<Dot>, ahead += pace) {
      ptrdiff_t at = -stream;
      const auto column = [&](ptrdiff_t, int v) INLINE_LAMBDA {
        return reinterpret_cast<const Weight*>(panel + at) + v * kLanes * Dot::kDepth;
      };
      accumulate<Dot>(sums, x + k * sizeof(typename Dot::Input), stride, kRound<Dot>, column,
                      [&]() INLINE_LAMBDA { prefetch<kStepBytes<Dot>>(ahead + (at += stream)); });
    }
  };
  if constexpr (kIntegers<Dot>) {
    UNROLL for (int i = 0; i < R * V; i++) out[i / V][i % V] = Floats{};
    for (int left = job.inputs; left > 0; left -= Dot::kGroup) {
      const auto group = [&](int r) INLINE_LAMBDA {
        return reinterpret_cast<const Group<Dot>*>(x + r * stride);
      };
      UNROLL for (int i = 0; i < R * V; i++) {
        sums[i / V][i % V] = typename Dot::Sum{};
        if constexpr (Dot::kZeroPoint != 0) sums[i / V][i % V] += group(i / V)->offset;
      }
      multiply_rounds(Dot::kGroup);
      UNROLL for (int i = 0; i < R * V; i++) {
        const Floats exact = __builtin_convertvector(sums[i / V][i % V], Floats);
        out[i / V][i % V] = mul_add(exact, splat(group(i / V)->scale), out[i / V][i % V]);
      }
      x += sizeof(Group<Dot>);
    }
  } else {
    UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] = Floats{};
    multiply_rounds(job.inputs);
    UNROLL for (int i = 0; i < R * V; i++) out[i / V][i % V] = sums[i / V][i % V];
  }
  prefetcher.next = ahead;
}

// `y` is the tile's corner. A gating epilogue finds the gate's own result there.
template <Epilogue kEpilogue, int V>
void finish_tile(const LinearJob& job, const Floats (*sums)[V], int rows, int panel, float* y,
                 int columns) {
  const ptrdiff_t stride = job.y.stride;
  for (int v = 0; v < V && v * kLanes < columns; v++) {
    const int packed = (panel * V + v) * kLanes, left = columns - v * kLanes;
    const Floats scale = job.scales ? load(job.scales + packed) : splat(1);
    const Floats bias = job.bias ? load(job.bias + packed) : Floats{};
    for (int r = 0; r < rows; r++) {
      float* to = y + r * stride + v * kLanes;
      Floats value = mul_add(sums[r][v], scale, bias);
      if constexpr (kEpilogue == kAdd) value += load_up_to(to, left);
      if constexpr (kEpilogue == kSiluGate) value *= silu(load_up_to(to, left));
      if constexpr (kEpilogue == kGeluGate) value *= gelu_tanh(load_up_to(to, left));
      if constexpr (kEpilogue == kClampedGate) value = clamped_swiglu(load_up_to(to, left), value);
      if constexpr (kEpilogue == kSoftcappedGate)
        value = softcapped_swiglu(load_up_to(to, left), value);
      store_up_to(to, left, value);
    }
  }
}

template <int V>
constexpr decltype(&finish_tile<kStore, V>) kFinish[] = {
    finish_tile<kStore, V>,    finish_tile<kAdd, V>,         finish_tile<kSiluGate, V>,
    finish_tile<kGeluGate, V>, finish_tile<kClampedGate, V>, finish_tile<kSoftcappedGate, V>};

template <class Dot>
void multiply_panel(const LinearJob& job, int panel, int column, Epilogue epilogue, int first_row,
                    int rows) {
  const char* weights = job.panels + panel * job.panel_bytes;
  Prefetcher prefetcher = panel_prefetcher<Dot>(job, weights, ceil_div(rows, kTileRows));
  for_row_tiles<kTileRows>(first_row, rows, [&]<int R>(int row) __attribute__((noinline)) {
    float* y = job.y.data + row * job.y.stride + column;
    UNROLL for (int r = 0; r < R; r++) prefetch<kPanelColumns * 4>(y + r * job.y.stride);
    Floats sums[R][kPanelVectors];
    multiply_tile<Dot>(job, weights, row, prefetcher, sums);
    kFinish<kPanelVectors>[epilogue](job, sums, R, panel, y, job.outputs - column);
  });
}

template <auto kMultiplyPanel, int kColumns = kPanelColumns>
void multiply(const LinearJob& job, int output_panel, int first_row, int rows) {
  const int column = output_panel * kColumns;
  const bool gated = job.epilogue >= kSiluGate;
  if (gated) kMultiplyPanel(job, 2 * output_panel, column, kStore, first_row, rows);
  const int panel = gated ? 2 * output_panel + 1 : output_panel;
  kMultiplyPanel(job, panel, column, job.epilogue, first_row, rows);
}

template <class Dot>
constexpr LinearKernels linear_kernels() {
  constexpr int kInputBytes = sizeof(typename Dot::Input);
  constexpr int kMultiple = kRound<Dot> > kLanes ? kRound<Dot> : kLanes;
  PanelLayout layout{.columns = kPanelColumns,
                     .depth = Dot::kDepth,
                     .streams = kStreams,
                     .tile_rows = kTileRows,
                     .input_multiple = kMultiple,
                     .operand_bytes = kMultiple * kInputBytes,
                     .takes_floats = kInputBytes == 4,
                     .integers = kIntegers<Dot>,
                     .zero_point = 0};
  if constexpr (kIntegers<Dot>) {
    static_assert(Dot::kGroup % kRound<Dot> == 0);
    layout.input_multiple = Dot::kGroup;
    layout.operand_bytes = sizeof(Group<Dot>);
    layout.takes_floats = false;
    layout.zero_point = Dot::kZeroPoint;
    return {layout, quantize_row<Dot>, multiply<multiply_panel<Dot>>};
  } else {
    return {layout, convert_row<Dot>, multiply<multiply_panel<Dot>>};
  }
}

}  // namespace
}  // namespace headrace
