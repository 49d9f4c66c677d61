// Passes over one row: the norm, the rotation, and what the sampler asks of logits.
#pragma once

#include "vector.h"

namespace headrace {
namespace {

void norm(const float* x, int width, NormView norm, bool add, float* y) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats v = load_up_to(x + i, width - i);
    squares = mul_add(v, v, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / float(width) + norm.eps);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    const Floats v = load_up_to(x + i, left) * scale * load_up_to(norm.weight + i, left);
    store_up_to(y + i, left, add ? v + load_up_to(y + i, left) : v);
  }
}

// `turn` holds `pairs` cosines and then as many sines.
void rotate(float* x, const float* turn, int pairs) {
  for (int i = 0; i < pairs; i += kLanes) {
    const int left = pairs - i;
    const Floats a = load_up_to(x + i, left), b = load_up_to(x + pairs + i, left);
    const Floats cos = load_up_to(turn + i, left), sin = load_up_to(turn + pairs + i, left);
    store_up_to(x + i, left, a * cos - b * sin);
    store_up_to(x + pairs + i, left, b * cos + a * sin);
  }
}

float largest(const float* x, int count) {
  Floats top = splat(-kInfinity);
  Ints invalid{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats v = load_up_to(x + i, count - i, -kInfinity);
    top = max(top, v);
    invalid |= v != v;
  }
  return lane_bits(invalid) ? kInfinity : max_lane(top);
}

float weigh(const float* x, int count, float top, float scale, float floor, float* weights) {
  Floats total{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats v = load_up_to(x + i, count - i, -kInfinity);
    const Floats weight = v >= floor ? exp2((v - top) * scale) : Floats{};
    store_up_to(weights + i, count - i, weight);
    total += weight;
  }
  return sum_lanes(total);
}

int* gather(const float* x, int count, float floor, int first, int* ids) {
  for (int start = 0; start < count; start += 64) {
    uint64_t kept = 0;
    for (int i = start; i < min(start + 64, count); i += kLanes)
      kept |= uint64_t{lane_bits(load_up_to(x + i, count - i, -kInfinity) >= floor)} << (i - start);
    for (; kept; kept &= kept - 1) *ids++ = first + start + __builtin_ctzll(kept);
  }
  return ids;
}

}  // namespace
}  // namespace headrace
