// Integer codes times activations in int8. A group is summed exactly, and then scaled in float32.
//
// A CodeDot multiplies the unsigned bytes of `codes` by four signed ones, in each lane. It `add`s
// products to a Partial, which holds kCapacity without overflow, and can `widen` that to a sum.
// One that is kSigned reads the codes as signed too. One that pairs rows is as in pairs.h.
#pragma once

#include "pairs.h"
#include "slabs.h"

namespace headrace {
namespace {

constexpr int kCodeRows = 4;  // a tile is held twice: in integers, and in floats
constexpr int kUnpackedInputs = 256;

struct OperandBlock {
  int8_t levels[kOperandBlock];
  float scale;
  float start;      // -kRounder * scale, exactly
  float totals[3];  // of the rounded activations, negated: each half's, and the whole block's
  int16_t level_totals[2];  // of each half
};

void quantize_blocks(const float* x, int inputs, char* operand) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  constexpr int kVectors = kOperandBlock / kLanes;
  auto* block = reinterpret_cast<OperandBlock*>(operand);
  for (int k = 0; k < inputs; k += kOperandBlock, block++) {
    Floats values[kVectors];
    Ints magnitudes{}, halves[2] = {};  // compared as integers, so that NaN reaches the scale
    UNROLL for (int v = 0; v < kVectors; v++) {
      values[v] = load_up_to(x + k + v * kLanes, inputs - k - v * kLanes);
      magnitudes = max(magnitudes, Ints(values[v]) & 0x7fffffff);
    }
    const float range = __builtin_bit_cast(float, max_lane(magnitudes));
    const float inverse = 127 / max(range, kSmallestRange);
    UNROLL for (int v = 0; v < kVectors; v++) {
      const Ints levels = nearest(values[v] * inverse);
      store(block->levels + v * kLanes, __builtin_convertvector(levels, Bytes));
      halves[2 * v / kVectors] += levels;
    }
    // Two bits short, so that its product with the two bits of kRounder is exact.
    const float scale = __builtin_bit_cast(float, __builtin_bit_cast(int32_t, range / 127) & ~3);
    const int32_t both = sum_lanes(halves[0] + (halves[1] << 16));
    const int first = int16_t(both), second = (both - first) >> 16;
    block->scale = scale, block->start = -kRounder * scale;
    block->totals[0] = -first * scale, block->totals[1] = -second * scale;
    block->totals[2] = -(first + second) * scale;
    block->level_totals[0] = int16_t(first), block->level_totals[1] = int16_t(second);
  }
}

using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));

// For any processor. Pairs of products are summed in 16 bits, as vpmaddubsw does.
struct PairedCodeDot {
  using Partial = Shorts;
  static constexpr int kCapacity = 32767 / 2;
  static Partial add(Partial sum, Words codes, Ints x) {
    const Shorts even = Shorts(codes & 0x00ff00ff), odd = Shorts(codes >> 8 & 0x00ff00ff);
    return sum + even * (Shorts(x) << 8 >> 8) + odd * (Shorts(x) >> 8);
  }
  static Ints widen(Partial sum) { return (Ints(sum) << 16 >> 16) + (Ints(sum) >> 16); }
};

// A narrow Partial takes whole bytes as two nibbles, in a pass for each.
template <class Dot, Code kCode>
constexpr int kPassesOf = Dot::kCapacity <= 32767 && kCodeBits[kCode] == 8 ? 2 : 1;

template <class Dot>
constexpr bool kSignedCodes = requires { Dot::kSigned; };

// Taken from codes that would not fit a signed byte, and from their zero.
template <class Dot, Code kCode>
constexpr uint32_t kShiftOf = kSignedCodes<Dot> && kCodeBits[kCode] == 8 ? 128 : 0;

// What one pass multiplies of a step.
template <class Dot, Code kCode, class Codes>
ALWAYS_INLINE Words in_pass(const Codes& codes, int pass, int step, int v) {
  const auto shifted = [&](int step) INLINE_LAMBDA {
    return codes.step(step, v) ^ kShiftOf<Dot, kCode> * 0x01010101;
  };
  if constexpr (kPassesOf<Dot, kCode> == 2) return codes.nibbles(step, v, pass);
  if constexpr (PairsRows<Dot>)  // two steps of two columns, in place of one step of four
    return shuffle(shifted(step & ~1), shifted(step | 1),
                   [&](int i) INLINE_LAMBDA { return i % 2 * kLanes + step % 2 * 2 + i / 2; });
  return shifted(step);
}

// sums[r][v] = starts[r] + one least group of codes(pass, step, v) times levels(r). Where the Partial
// is wide, the bits of kRounder are added too, so a sum is a float already, and needs no converting.
template <class Dot, Code kCode, int R, class Codes, class Row>
ALWAYS_INLINE void sum_group(Codes codes, Row levels, const int32_t (&starts)[R],
                             Ints (&sums)[R][kPanelVectors]) {
  constexpr int V = kPanelVectors, kSteps = kLeastGroup[kCode] / 4;
  constexpr bool kWide = Dot::kCapacity > 32767;
  constexpr int kPasses = kPassesOf<Dot, kCode>, kBits = kCodeBits[kCode] / kPasses;
  constexpr int kFitting = Dot::kCapacity / (127 * ((1 << kBits) - 1));
  constexpr int kRun = kFitting < kSteps ? kFitting : kSteps;
  constexpr int32_t kBase = kWide ? __builtin_bit_cast(int32_t, kRounder) : 0;
  UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] = Ints{} + (kBase + starts[i / V]);
  UNROLL for (int run = 0; run < kPasses * kSteps; run += kRun) {
    const int shift = run / kSteps * 4;
    typename Dot::Partial partials[R][V] = {};
    if constexpr (kWide)
      UNROLL for (int i = 0; i < R * V; i++) partials[i / V][i % V] = sums[i / V][i % V];
    UNROLL for (int step = run % kSteps; step < run % kSteps + kRun; step++) {
      Words weights[V];
      UNROLL for (int v = 0; v < V; v++) weights[v] = codes(run / kSteps, step, v);
      UNROLL for (int r = 0; r < R; r++) {
        const Ints input = Ints{} + load<int32_t>(levels(r) + 4 * step);
        UNROLL for (int v = 0; v < V; v++) partials[r][v] =
            Dot::add(partials[r][v], weights[v], input);
      }
    }
    UNROLL for (int i = 0; i < R * V; i++) {
      if constexpr (kWide)
        sums[i / V][i % V] = partials[i / V][i % V];
      else
        sums[i / V][i % V] += Dot::widen(partials[i / V][i % V]) << shift;
    }
  }
}

template <PairsRows Dot, Code kCode, int R, class Codes, class Row>
ALWAYS_INLINE void sum_group(Codes codes, Row levels, const int32_t (&starts)[R],
                             Ints (&sums)[R][kPanelVectors]) {
  constexpr int V = kPanelVectors;
  PairTile<Dot, R> tile(Ints(splat(kRounder)));
  UNROLL for (int step = 0; step < kLeastGroup[kCode] / 4; step += 2)
      tile.add([&](int r) INLINE_LAMBDA { return levels(r) + 4 * step; },
               [&](int c) INLINE_LAMBDA { return codes(0, step + c % 2, c / 2); });
  UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] =
      tile.sums(i / V, i % V) + starts[i / V];
}

// Such codes have one whole number for a zero. It is taken from the sums of each row as integers,
// which spares a third of the float multiplies.
template <Code kCode>
constexpr bool kHasOneZero = !kMayHaveZeros<kCode> && !kMayHaveMins<kCode>;

// out[r][v] += one least group of weights times row r of the operand, from its input `k`. The codes
// are codes(pass, step, v). A weight is scale * (code - zero), or else scale * code - offset.
template <class Dot, Code kCode, int R, class Codes>
ALWAYS_INLINE void multiply_group(Codes codes, const Floats* scale, const Floats* offset, int zero,
                                  const char* x, ptrdiff_t stride, unsigned k,
                                  Floats (&out)[R][kPanelVectors]) {
  constexpr int V = kPanelVectors, kInputs = kLeastGroup[kCode];
  constexpr bool kWide = Dot::kCapacity > 32767;
  const int half = k % kOperandBlock / (kOperandBlock / 2);
  const OperandBlock* blocks[R];
  UNROLL for (int r = 0; r < R; r++) blocks[r] =
      opaque(reinterpret_cast<const OperandBlock*>(x + r * stride) + k / kOperandBlock);

  const auto levels = [&](int r) INLINE_LAMBDA {
    return blocks[r]->levels + (kInputs < kOperandBlock ? half * kInputs : 0);
  };
  int32_t starts[R] = {};
  if constexpr (kHasOneZero<kCode>) {
    UNROLL for (int r = 0; r < R; r++) {
      const int16_t* totals = blocks[r]->level_totals;
      starts[r] = (int(kShiftOf<Dot, kCode>) - zero) *
                  (kInputs < kOperandBlock ? totals[half] : totals[0] + totals[1]);
    }
  }
  Ints sums[R][V];
  sum_group<Dot, kCode>(codes, levels, starts, sums);
  UNROLL for (int r = 0; r < R; r++) {
    const Floats own_scale = splat(blocks[r]->scale), start = splat(blocks[r]->start);
    const Floats total = splat(blocks[r]->totals[kInputs < kOperandBlock ? half : 2]);
    UNROLL for (int v = 0; v < V; v++) {
      const Floats sum = kWide ? mul_add(Floats(sums[r][v]), own_scale, start)
                               : __builtin_convertvector(sums[r][v], Floats) * own_scale;
      if constexpr (!kHasOneZero<kCode>) out[r][v] = add_product(out[r][v], offset[v], total);
      out[r][v] = add_product(out[r][v], scale[v], sum);
    }
  }
}

template <class Dot, Code kCode>
ALWAYS_INLINE Floats offset_of(const ScaleReader& scales, int v) {
  return mul_add(scales.scale[v], scales.zero[v] - float(kShiftOf<Dot, kCode>), scales.min[v]);
}

// Adds to `out`, with the codes unpacked in registers.
template <class Dot, Code kCode, int R>
__attribute__((noinline)) void multiply_slab(const Slab& slab, const char* x, ptrdiff_t stride,
                                             Floats (*out)[kPanelVectors]) {
  constexpr int V = kPanelVectors;
  Floats sums[R][V], offset[V];
  UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] = out[i / V][i % V];
  Unit<kCode> unit{slab.codes, slab.stream_bytes};
  ScaleReader scales(slab);
  const int zero = int(slab.coding->zero);
  for (int k = 0, end = slab.coding->inputs; k < end; k += kUnitInputs[kCode]) {
    unit.prefetch_ahead();
    scales.read(unit, k, [&](const auto& codes, int first) INLINE_LAMBDA {
      const auto own = [&](int pass, int step, int v) INLINE_LAMBDA {
        return in_pass<Dot, kCode>(codes, pass, first + step, v);
      };
      UNROLL for (int v = 0; v < V; v++) offset[v] = offset_of<Dot, kCode>(scales, v);
      const unsigned start = unsigned(k) / kUnitInputs[kCode] * kUnitInputs[kCode] + 4 * first;
      multiply_group<Dot, kCode>(own, scales.scale, offset, zero, x, stride, start, sums);
    });
    unit.start += kStreamStep;
  }
  UNROLL for (int i = 0; i < R * V; i++) out[i / V][i % V] = sums[i / V][i % V];
}

// For more rows than a tile, the codes are unpacked into the first-level cache, a few at a time.
template <class Dot, Code kCode>
class Unpacker {
 public:
  static constexpr int kRows = kCodeRows;

  explicit Unpacker(const Slab& slab) : slab_(slab), scales_(slab) {}

  __attribute__((noinline)) bool next() {
    first_ = end_, end_ = min(end_ + kUnpackedInputs, slab_.coding->inputs);
    Unit<kCode> unit{slab_.codes + first_ / kUnit * kStreamStep, slab_.stream_bytes};
    Unpacked* to = groups_;
    for (int k = first_, end = end_; k < end; k += kUnit, unit.start += kStreamStep) {
      scales_.read(unit, k, [&](const auto& codes, int first) INLINE_LAMBDA {
        UNROLL for (int v = 0; v < V; v++) {
          to->scale[v] = scales_.scale[v];
          if constexpr (!kHasOneZero<kCode>) to->offset[v] = offset_of<Dot, kCode>(scales_, v);
          UNROLL for (int i = 0; i < kPasses * kSteps; i++) to->codes[i % kPasses][i / kPasses][v] =
              in_pass<Dot, kCode>(codes, i % kPasses, first + i / kPasses, v);
        }
        to++;
      });
    }
    ahead_ = unit.start, unfetched_ = kUnitStreams<kCode>;
    return first_ < end_;
  }

  // Adds to `out`, and meanwhile fetches a share of the next codes, and the next tile's rows.
  template <int R>
  __attribute__((noinline)) void multiply(const char* x, ptrdiff_t stride, int tiles,
                                          Floats (*out)[kPanelVectors]) {
    Floats sums[R][V];
    UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] = out[i / V][i % V];
    const int streams = min(unfetched_, ceil_div(kUnitStreams<kCode>, tiles));
    const ptrdiff_t stream_bytes = slab_.stream_bytes;
    const char* ahead = ahead_ + (unfetched_ -= streams) * stream_bytes;
    const char* below = x + R * stride + first_ / kOperandBlock * sizeof(OperandBlock);
    const Unpacked* group = groups_;
    const int zero = int(slab_.coding->zero);
    for (int k = first_, end = end_; k < end; k += kInputs, group++) {
      for (int i = 0; i < streams; i++) prefetch<1>(ahead + i * stream_bytes);
      UNROLL for (int r = 0; r < R; r++) __builtin_prefetch(below + r * stride);
      ahead += kStreamStep * kInputs / kUnit, below += kCacheLine * kInputs / kOperandBlock;
      const auto codes = [&](int pass, int step, int v)
                             INLINE_LAMBDA { return group->codes[pass][step][v]; };
      multiply_group<Dot, kCode>(codes, group->scale, group->offset, zero, x, stride, k, sums);
    }
    UNROLL for (int i = 0; i < R * V; i++) out[i / V][i % V] = sums[i / V][i % V];
  }

 private:
  static constexpr int V = kPanelVectors, kUnit = kUnitInputs[kCode], kInputs = kLeastGroup[kCode];
  static constexpr int kSteps = kInputs / 4, kPasses = kPassesOf<Dot, kCode>;

  struct Unpacked {
    Words codes[kPasses][kSteps][V];
    Floats scale[V], offset[V];
  };

  Unpacked groups_[kUnpackedInputs / kInputs];
  const Slab& slab_;
  ScaleReader scales_;
  int first_ = 0, end_ = 0;  // the inputs that are unpacked
  const char* ahead_;
  int unfetched_;  // streams
};

// The two sum exactly, so a row gets the same bits from either.
template <class Dot, class ManyRowsDot>
void add_codes(const Slab& slab, const char* x, ptrdiff_t stride, int rows,
               Floats (*out)[kPanelVectors]) {
  x += slab.coding->first_input / kOperandBlock * sizeof(OperandBlock);
  with_code<kLastInteger>(slab.coding->code, [&]<Code kCode>() {
    // A grid's entries leave no registers for the sums of several rows.
    constexpr int kMost = kHasGrid<kCode> ? 1 : kCodeRows;
    if (rows > kMost)
      return add_in_stages<Unpacker<ManyRowsDot, kCode>>(slab, x, stride, rows, out);
    with_rows<kMost>(rows, [&]<int R>() { multiply_slab<Dot, kCode, R>(slab, x, stride, out); });
  });
}

template <class Dot, class ManyRowsDot = Dot>
constexpr LinearKernels code_kernels() {
  return {slab_layout(sizeof(OperandBlock)), quantize_blocks,
          multiply<multiply_slabs<add_codes<Dot, ManyRowsDot>>>};
}

}  // namespace
}  // namespace headrace
