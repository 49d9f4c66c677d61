// Four lanes, as any 64-bit processor has them: NEON on Arm, SSE2 on x86.
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "../kernels.h"

namespace headrace {
namespace {

constexpr int kLanes = 4, kTileRows = 6, kStreams = 8, kUnrolledSteps = 1;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

#ifdef __aarch64__
constexpr int kRegisters = 32, kPanelVectors = 4;
Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
constexpr int kRegisters = 16, kPanelVectors = 2;
Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

Floats add_product(Floats sum, Floats a, Floats b) { return mul_add(a, b, sum); }

Ints load_bytes(const void* from) {
  const auto* bytes = static_cast<const int8_t*>(from);
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}

// For finite values. A subnormal one counts in steps of 2 ** -24.
Floats load_halves(const void* from) {
  const auto* halves = static_cast<const int16_t*>(from);
  const Ints bits{halves[0], halves[1], halves[2], halves[3]}, magnitude = bits & 0x7fff;
  const Floats normal = Floats((magnitude << 13) + (112 << 23));
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24f;
  return Floats(Ints(magnitude < 0x400 ? subnormal : normal) | (bits & INT32_MIN));
}

#ifdef __aarch64__
Ints translate(Ints table, Ints codes) {
  return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
}
#else
// SSE2 cannot shuffle bytes, and this loop is too long to repeat at every step.
__attribute__((noinline)) Ints translate(Ints table, Ints codes) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes values{};
  for (int i = 0; i < 16; i++) values[i] = Bytes(table)[Bytes(codes)[i] & 15];
  return Ints(values);
}
#endif

Ints look_up(const Codebook& book, Ints pairs) {
  const uint32_t* table = book.grid + kGridMargin;
  const auto four = [&](Ints at) {
    return Ints{int(table[at[0]]), int(table[at[1]]), int(table[at[2]]), int(table[at[3]])};
  };
  return four(pairs & 0xffff) | four(pairs >> 16) << 4;
}

unsigned lane_bits(Ints mask) {
  const Ints bits = mask & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

}  // namespace
}  // namespace headrace

#include "../kernels/table.h"

namespace headrace {
namespace {

// In floats, which hold a group's sum exactly: 32 * 127 * 127 is below 2 ** 24.
struct Int8Dot : Float32Dot {
  using Weight = int8_t;
  static constexpr int kDepth = 4, kSteps = 4, kGroup = kInt8Group, kZeroPoint = 0;
  static Floats weights(const Weight* w, int step) {
    return __builtin_convertvector(load<Ints>(w) << (24 - 8 * step) >> 24, Floats);
  }
  static Floats input(const Input* x, int step) { return splat(x[step]); }
  static void put(Input* to, Ints levels) { store(to, __builtin_convertvector(levels, Floats)); }
};

}  // namespace

constinit const Kernels kPortableKernels =
    kernel_table<WideningDot, WideningDot, Int8Dot, PairedCodeDot>();

}  // namespace headrace
