// Arithmetic on a vector of kLanes floats. The including file has defined kLanes, Floats, Ints,
// mul_add, add_product and lane_bits. Nothing is fused unless it says so (-ffp-contract=off), so
// that every instantiation of a template rounds alike.
#pragma once

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace headrace {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.4426950408889634f;

template <class T>
ALWAYS_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
ALWAYS_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <class Vector = Floats>
ALWAYS_INLINE Vector load(const void* from) {
  Vector v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class Vector>
ALWAYS_INLINE void store(void* to, Vector v) {
  __builtin_memcpy(to, &v, sizeof v);
}

ALWAYS_INLINE Floats splat(float x) { return x - Floats{}; }

// Reads no more than `count` floats, and pads with `fill`.
ALWAYS_INLINE Floats load_up_to(const float* from, int count, float fill = 0) {
  if (count >= kLanes) [[likely]]
    return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; i++) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

ALWAYS_INLINE void store_up_to(float* to, int count, Floats v) {
  if (count >= kLanes) [[likely]]
    return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; i++) to[i] = lanes[i];
}

// Calls body(i, left) for each vector of `count` floats. `left` is a constant for all but the last,
// so the loop itself has no test for a partial vector.
template <class Body>
ALWAYS_INLINE void for_vectors(int count, Body body) {
  ptrdiff_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, int(count - i));
}

ALWAYS_INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int i = 0; i < kLanes; i++) numbers[i] = i;
  return numbers;
}

// Lane i of the result is lane index(i) of `a` and `b` side by side.
template <class Vector, class Index>
ALWAYS_INLINE Vector shuffle(Vector a, Vector b, Index index) {
  constexpr int kCount = sizeof a / sizeof a[0];
  Vector picked{};
#ifdef __clang__
  UNROLL for (int i = 0; i < kCount; i++) picked[i] =
      (index(i) < kCount ? a : b)[index(i) % kCount];
  return picked;
#else
  UNROLL for (int i = 0; i < kCount; i++) picked[i] = index(i);
  return __builtin_shuffle(a, b, picked);
#endif
}

// Combines the halves, then the halves of that, down to one lane.
template <class Vector, class Combine>
ALWAYS_INLINE auto fold(Vector v, Combine combine) {
  UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
#ifdef __clang__
    Vector partners;
    UNROLL for (int i = 0; i < kLanes; i++) partners[i] = v[i ^ distance];
#else
    const Vector partners = __builtin_shuffle(v, lane_numbers() ^ distance);
#endif
    v = combine(v, partners);
  }
  return v[0];
}

template <class Vector>
ALWAYS_INLINE auto sum_lanes(Vector v) {
  return fold(v, [](auto a, auto b) { return a + b; });
}

template <class Vector>
ALWAYS_INLINE auto max_lane(Vector v) {
  return fold(v, [](auto a, auto b) { return max(a, b); });
}

ALWAYS_INLINE Ints nearest(Floats x) { return Ints(x + kRounder) - Ints(splat(kRounder)); }

// 2 ** x for x <= 0, within 2e-7. Exactly 1 at 0, and 0 well before denormals; NaN stays NaN.
ALWAYS_INLINE Floats exp2(Floats x) {
  // ln(2) ** n / n!, from n = 6 down.
  constexpr float kSeries[] = {1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f,
                               2.4022651e-1f, 6.9314718e-1f, 1.0f};
  constexpr float kBiased = kRounder + 127;
  const Floats whole = x + kBiased, fraction = x - (whole - kBiased);
  Floats power = splat(kSeries[0]);
  UNROLL for (int i = 1; i < 7; i++) power = mul_add(power, fraction, splat(kSeries[i]));
  return x < -100.0f ? Floats{} : power * Floats(Ints(whole) << 23);
}

ALWAYS_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp2(min(x, -x) * kLog2E);
  return (x < 0.0f ? small : splat(1)) / (1.0f + small);
}

inline float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }

ALWAYS_INLINE Floats silu(Floats x) { return x * sigmoid(x); }

ALWAYS_INLINE Floats clamped_swiglu(Floats gate, Floats up) {
  const Floats limit = splat(7), capped = min(limit, gate);
  return capped * sigmoid(1.702f * capped) * (max(-limit, min(limit, up)) + 1.0f);
}

ALWAYS_INLINE Floats tanh(Floats x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }

ALWAYS_INLINE Floats softcapped_swiglu(Floats gate, Floats up) {
  return 4.0f * tanh(gate * 0.25f) * sigmoid(gate) * 25.0f * tanh(up * 0.04f);
}

ALWAYS_INLINE Floats gelu_tanh(Floats x) {
  return x * sigmoid(1.5957691216f * x * mul_add(0.044715f * x, x, splat(1)));
}

}  // namespace
}  // namespace headrace
