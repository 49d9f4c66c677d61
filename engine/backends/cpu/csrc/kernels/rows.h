// Passes over one row: the norm, activations, the rotation, and what the sampler asks of logits.
#pragma once

#include "vector.h"

namespace headrace {
namespace {

void norm(const float* x, int width, NormView norm, bool add, float* y) {
  Floats squares[2] = {};  // taking turns, so that neither waits for the last sum
  for_vectors(width, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    const Floats v = load_up_to(x + i, left), sum = mul_add(v, v, squares[0]);
    squares[0] = squares[1], squares[1] = sum;
  });
  const float mean = sum_lanes(squares[0] + squares[1]) / float(width);
  const float scale = 1 / __builtin_sqrtf(mean + norm.eps);
  for_vectors(width, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    const Floats v = load_up_to(x + i, left) * scale * load_up_to(norm.weight + i, left);
    store_up_to(y + i, left, add ? v + load_up_to(y + i, left) : v);
  });
}

void add_scaled(const float* x, int width, float weight, float* y) {
  for_vectors(width, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    const Floats sum = mul_add(load_up_to(x + i, left), splat(weight), load_up_to(y + i, left));
    store_up_to(y + i, left, sum);
  });
}

float dot(const float* x, const float* y, int width) {
  Floats sums[2] = {};  // taking turns, as in `norm`
  for_vectors(width, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    const Floats sum = mul_add(load_up_to(x + i, left), load_up_to(y + i, left), sums[0]);
    sums[0] = sums[1], sums[1] = sum;
  });
  return sum_lanes(sums[0] + sums[1]);
}

void activate(Activation activation, const float* x, int width, float* y) {
  const auto apply = [&](auto function) INLINE_LAMBDA {
    for_vectors(width, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
      store_up_to(y + i, left, function(load_up_to(x + i, left)));
    });
  };
  if (activation == kSilu) apply([](Floats v) { return silu(v); });
  if (activation == kGeluTanh) apply([](Floats v) { return gelu_tanh(v); });
  if (activation == kSigmoid) apply([](Floats v) { return sigmoid(v); });
  if (activation == kTanh) apply([](Floats v) { return tanh(v); });
  if (activation == kRelu2) apply([](Floats v) { return v < 0.0f ? Floats{} : v * v; });
}

// `turn` holds `pairs` cosines and then as many sines.
void rotate(float* x, const float* turn, int pairs) {
  for_vectors(pairs, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    const Floats a = load_up_to(x + i, left), b = load_up_to(x + pairs + i, left);
    const Floats cos = load_up_to(turn + i, left), sin = load_up_to(turn + pairs + i, left);
    store_up_to(x + i, left, a * cos - b * sin);
    store_up_to(x + pairs + i, left, b * cos + a * sin);
  });
}

float largest(const float* x, int count) {
  Floats top = splat(-kInfinity);
  Ints invalid{};
  for_vectors(count, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    const Floats v = load_up_to(x + i, left, -kInfinity);
    top = max(top, v);
    invalid |= v != v;
  });
  return lane_bits(invalid) ? kInfinity : max_lane(top);
}

float weigh(const float* x, int count, float top, float scale, float floor, float* weights) {
  Floats total{};
  for_vectors(count, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    const Floats v = load_up_to(x + i, left, -kInfinity);
    const Floats weight = Floats(Ints(exp2((v - top) * scale)) & (v >= floor));
    store_up_to(weights + i, left, weight);
    total += weight;
  });
  return sum_lanes(total);
}

int* gather(const float* x, int count, float floor, int first, int* ids) {
  for (int start = 0; start < count; start += 64) {
    uint64_t kept = 0;
    for_vectors(min(64, count - start), [&](ptrdiff_t i, int left) INLINE_LAMBDA {
      kept |= uint64_t{lane_bits(load_up_to(x + start + i, left, -kInfinity) >= floor)} << i;
    });
    for (; kept; kept &= kept - 1) *ids++ = first + start + __builtin_ctzll(kept);
  }
  return ids;
}

}  // namespace
}  // namespace headrace
