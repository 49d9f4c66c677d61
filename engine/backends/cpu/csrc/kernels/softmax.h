// Scores of queries against pages of keys, and the running softmax over them.
//
// The softmax advances in tiles of absolute positions, and a hidden position weighs exactly zero.
// So a query's result does not depend on which others share its tile.
#pragma once

#include "pages.h"

namespace headrace {
namespace {

constexpr int kPageVectors = kPage / kLanes;

// A Dot with kMatrixRows has a unit that multiplies matrices, and its own `score` and `mix`.
template <class Dot>
constexpr bool kMatrices = requires { Dot::kMatrixRows; };

// The rows that are multiplied at once.
template <class Dot>
constexpr int kQueryRows = 6;
template <class Dot>
  requires kMatrices<Dot>
constexpr int kQueryRows<Dot> = Dot::kMatrixRows;

// R queries against V vectors of keys, from vector number `first` of these pages on.
template <class Dot, int R, int V>
ALWAYS_INLINE void score_tile(const typename Dot::Input* queries, int dim,
                              const typename Dot::Weight* const* pages, int first, float* scores,
                              ptrdiff_t stride, PagePrefetcher& ahead) {
  constexpr int kVector = kLanes * Dot::kDepth;
  const typename Dot::Weight* keys[V];
  UNROLL for (int v = 0; v < V; v++) {
    keys[v] = v % kPageVectors
                  ? keys[v - 1] + kVector
                  : pages[(first + v) / kPageVectors] + (first + v) % kPageVectors * kVector;
  }
  const auto column = [&](ptrdiff_t d, int v) INLINE_LAMBDA { return keys[v] + d * kPage; };
  Floats sums[R][V];
  UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] = Floats{};
  accumulate<Dot>(sums, queries, dim * sizeof *queries, dim, column,
                  [&]() INLINE_LAMBDA { ahead.step<V>(); });
  UNROLL for (int i = 0; i < R * V; i++)
      store(scores + i / V * stride + (first + i % V) * kLanes, sums[i / V][i % V]);
}

// One query's. Scores are exponents of two, and come in whole pages.
struct Softmax {
  Floats total{};  // lane i sums the positions that are i modulo kLanes
  float top = -__FLT_MAX__;

  // Returns the highest score so far. The first of `scores` is for the position `start`.
  float hide_and_find_top(Sight seen, int start, int count, float* scores) const {
    Floats highest = splat(top);
    for (int at = start; at < start + count; at += kPage) {
      Floats page_top = splat(-kInfinity);
      UNROLL for (int i = 0; i < kPage; i += kLanes, scores += kLanes) {
        if (at < seen.first || at + kPage > seen.end) [[unlikely]]
          store(scores, seen.sees(at + i + lane_numbers()) ? load(scores) : splat(-kInfinity));
        page_top = i ? max(page_top, load(scores)) : load(scores);
      }
      highest = max(highest, page_top);
    }
    return max_lane(highest);
  }

  // Returns the factor by which earlier tiles now count for less.
  template <class Dot>
  float exponentiate(float new_top, const float* scores, int count, typename Dot::Input* weights) {
    const Floats decay = exp2(splat(top - new_top));
    Floats sum = total * decay;
    for (int i = 0; i < count; i += kLanes) {
      const Floats weight = exp2(load(scores + i) - new_top);
      Dot::put(weights + i, weight);
      sum += weight;
    }
    total = sum, top = new_top;
    return decay[0];
  }

  // y = sums / total. Returns whether that is free of NaN.
  bool divide(const float* sums, int width, float* y) const {
    Ints invalid{};
    const float inverse = 1 / sum_lanes(total);
    for (int d = 0; d < width; d += kLanes) {
      const Floats result = load(sums + d) * inverse;
      invalid |= result != result;
      store_up_to(y + d, width - d, result);
    }
    return !lane_bits(invalid);
  }
};

}  // namespace
}  // namespace headrace
