// The inner loop for instructions that multiply two rows by two columns, as Arm's do.
//
// A Dot with `add_pairs` takes eight bytes of each of the four, and its vector of sums is
// [row][column]. A row without a partner is paired with itself, and gets the same sums.
#pragma once

#include "linear.h"

namespace headrace {
namespace {

template <class Dot>
concept PairsRows = requires { &Dot::add_pairs; };

template <PairsRows Dot, int R>
class PairTile {
  using Sum = typename Dot::Sum;
  using Halves = int64_t __attribute__((vector_size(sizeof(Ints))));
  static constexpr int kRows = ceil_div(R, 2), kColumns = 2 * kPanelVectors;  // in pairs
  static_assert(sizeof(Sum) == 16);

 public:
  ALWAYS_INLINE explicit PairTile(Sum start) {
    UNROLL for (int i = 0; i < kRows * kColumns; i++) sums_[i / kColumns][i % kColumns] = start;
  }

  // row(r) points to a row's next inputs, and columns(c) gives the weights of a pair of columns.
  template <class Row, class Columns>
  ALWAYS_INLINE void add(Row row, Columns columns) {
    Ints inputs[kRows];
    UNROLL for (int r = 0; r < R; r += 2) inputs[r / 2] =
        Ints(Halves{load<int64_t>(row(r)), load<int64_t>(row(min(r + 1, R - 1)))});
    UNROLL for (int c = 0; c < kColumns; c++) {
      const Ints weights = Ints(columns(c));
      UNROLL for (int r = 0; r < kRows; r++) sums_[r][c] =
          Dot::add_pairs(sums_[r][c], inputs[r], weights);
    }
  }

  // One row's sums for one vector of columns.
  ALWAYS_INLINE Sum sums(int r, int v) const {
    const Ints left = Ints(sums_[r / 2][2 * v]), right = Ints(sums_[r / 2][2 * v + 1]);
    return Sum(shuffle(left, right, [&](int i) INLINE_LAMBDA { return i + (i & 2) + r % 2 * 2; }));
  }

 private:
  Sum sums_[kRows][kColumns];
};

template <PairsRows Dot, int R>
ALWAYS_INLINE void multiply_tile(const LinearJob& job, const char* panel, int row,
                                 Prefetcher& prefetcher, Floats (&out)[R][kPanelVectors]) {
  constexpr int V = kPanelVectors;
  const ptrdiff_t stride = job.operand_stride, stream = job.stream_bytes, pace = prefetcher.pace;
  const char *x = job.operand + row * stride, *ahead = prefetcher.next;
  const auto multiply_rounds = [&](int inputs) INLINE_LAMBDA {
    PairTile<Dot, R> tile(typename Dot::Sum{});
    const char* next = x;
    for (int k = 0; k < inputs; k += kRound<Dot>, panel += kStepBytes<Dot>, ahead += pace) {
      ptrdiff_t at = 0;
      _Pragma("GCC unroll kUnrolledSteps") for (int i = 0; i < kStreams; i++) {
        prefetch<kStepBytes<Dot>>(ahead + at);
        tile.add([&](int r) INLINE_LAMBDA { return next + r * stride; },
                 [&](int c) INLINE_LAMBDA { return load<Ints>(panel + at + c * sizeof(Ints)); });
        at += stream, next += Dot::kDepth * sizeof(typename Dot::Input);
      }
    }
    return tile;
  };
  if constexpr (kIntegers<Dot>) {
    static_assert(Dot::kZeroPoint == 0);
    UNROLL for (int i = 0; i < R * V; i++) out[i / V][i % V] = Floats{};
    for (int left = job.inputs; left > 0; left -= Dot::kGroup, x += sizeof(Group<Dot>)) {
      const auto tile = multiply_rounds(Dot::kGroup);
      UNROLL for (int i = 0; i < R * V; i++) {
        const float scale = reinterpret_cast<const Group<Dot>*>(x + i / V * stride)->scale;
        const Floats exact = __builtin_convertvector(tile.sums(i / V, i % V), Floats);
        out[i / V][i % V] = mul_add(exact, splat(scale), out[i / V][i % V]);
      }
    }
  } else {
    const auto tile = multiply_rounds(job.inputs);
    UNROLL for (int i = 0; i < R * V; i++) out[i / V][i % V] = tile.sums(i / V, i % V);
  }
  prefetcher.next = ahead;
}

}  // namespace
}  // namespace headrace
