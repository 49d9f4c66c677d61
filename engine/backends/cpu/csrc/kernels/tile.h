// The one inner loop: a tile of sums held in registers, shared by linears and attention.
//
// A Dot says how an instruction set multiplies one format. Each 32-bit lane is one output column
// and takes kDepth consecutive inputs in kSteps instructions. No sum ever crosses lanes, so an
// output is the same chain of operations whatever the shape of its tile. A Dot with a kGroup
// multiplies integers, and so many inputs share one scale.
#pragma once

#include "vector.h"

namespace headrace {
namespace {

constexpr int kInt8Group = 32, kInt16Group = 64;

struct Float32Dot {
  using Weight = float;
  using Input = float;
  using Sum = Floats;
  static constexpr int kDepth = 1, kSteps = 1;
  static Floats weights(const Weight* w, int) { return load(w); }
  static Floats input(const Input* x, int) { return splat(*x); }
  static Sum add(Sum sum, Floats w, Floats x) { return add_product(sum, w, x); }
  static void put(Input* to, Floats x) { store(to, x); }
};

// For machines with no bfloat16 arithmetic: a weight is the top half of a float32.
struct WideningDot : Float32Dot {
  using Weight = Bfloat16;
  static constexpr int kDepth = 2, kSteps = 2;
  static Floats weights(const Weight* w, int step) {
    // Volatile, so that both are read again at each step: no register is left to keep them in.
    static const volatile Ints kHighHalves = Ints{} + ~0xffff;
    const Ints pairs = *reinterpret_cast<const volatile Ints*>(w);
    return Floats(step == 0 ? pairs << 16 : pairs & kHighHalves);
  }
  static Floats input(const Input* x, int step) { return splat(x[step]); }
};

// sums[r][v] += x[r][k] * column(k, v), for k rising to `inputs`. `each()` is for prefetching.
template <class Dot, int R, int V, class Column, class Each>
ALWAYS_INLINE void accumulate(typename Dot::Sum (&sums)[R][V], const void* x, ptrdiff_t stride,
                              int inputs, Column column, Each each) {
  using Input = typename Dot::Input;
  _Pragma("GCC unroll kUnrolledSteps") for (ptrdiff_t k = 0; k < inputs; k += Dot::kDepth) {
    each();
    UNROLL for (int step = 0; step < Dot::kSteps; step++) {
      decltype(Dot::weights(nullptr, 0)) weights[V];
      UNROLL for (int v = 0; v < V; v++) weights[v] = Dot::weights(column(k, v), step);
      UNROLL for (int r = 0; r < R; r++) {
        const auto* row = reinterpret_cast<const Input*>(static_cast<const char*>(x) + r * stride);
        const auto input = Dot::input(row + k, step);
        UNROLL for (int v = 0; v < V; v++) sums[r][v] = Dot::add(sums[r][v], weights[v], input);
      }
    }
  }
}

template <int kBytes>
ALWAYS_INLINE void prefetch(const void* from) {
  UNROLL for (int at = 0; at < kBytes; at += kCacheLine)
      __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
}

// Calls body.operator()<R>() with R equal to `rows`.
template <int kMost, class Body>
ALWAYS_INLINE void with_rows(int rows, Body body) {
  if (rows == kMost) return body.template operator()<kMost>();
  if constexpr (kMost > 1) with_rows<kMost - 1>(rows, body);
}

// Cuts rows into the fewest tiles, of even heights: a short one would wait on its own sums.
template <int kMost, class Body>
ALWAYS_INLINE void for_row_tiles(int first, int rows, Body body) {
  const int tiles = ceil_div(rows, kMost), height = rows / tiles, taller = rows % tiles;
  for (int tile = 0; tile < tiles; tile++) {
    const int row = first + tile * height + min(tile, taller);
    with_rows<kMost>(height + (tile < taller), [&]<int R>() { body.template operator()<R>(row); });
  }
}

}  // namespace
}  // namespace headrace
