// Latent attention: every head reads the same cached vector, as its key and as its value.
//
// The cache holds that vector once, laid out as a key. To weigh it as a value, a few columns at a
// time are transposed into a panel in the first-level cache, which all of a task's rows then use.
#pragma once

#include "softmax.h"

namespace headrace {
namespace {

// So that a tile of 576 bfloat16 values, and the next, stay in a small L2 cache.
constexpr int kLatentTile = 128;
static_assert(kKeyTile % kLatentTile == 0);

// One head's latent, and behind it its rotated part, padded with zeros.
void load_latent(const LatentJob& job, int token, int head, bool for_sinks, float* to) {
  const int width = job.latent_dim + job.rope_dim;
  __builtin_memcpy(to, row_of(job.latent, token) + head * job.latent_dim,
                   job.latent_dim * sizeof(float));
  __builtin_memcpy(to + job.latent_dim, row_of(job.rope, token) + head * job.rope_dim,
                   job.rope_dim * sizeof(float));
  __builtin_memset(to + width, 0, (job.layer.padded_dim - width) * sizeof(float));
  rotate(to + job.latent_dim, job.turns, token, for_sinks);
}

template <class Dot>
void store_latent(const LatentJob& job, int token) {
  const int slot = job.tokens[token].slot, size = job.layer.block_size;
  float key[kMostHeadDim];
  load_latent(job, token, 0, false, key);
  auto* page =
      reinterpret_cast<typename Dot::Weight*>(page_in(job.layer, slot / size, slot % size, 0));
  write_key<Dot>(key, job.layer.padded_dim, page, slot % kPage);
}

// Swaps each bit of a row's number with that bit of a lane's.
template <int kBit = 1, class Vector, int N>
ALWAYS_INLINE void transpose(Vector (&rows)[N]) {
  UNROLL for (int r = 0; r < N; r++) {
    if (r & kBit) continue;
    const Vector a = rows[r], b = rows[r | kBit];
    rows[r] = shuffle(a, b, [](int i) INLINE_LAMBDA { return i & kBit ? N + i - kBit : i; });
    rows[r | kBit] = shuffle(a, b, [](int i) INLINE_LAMBDA { return i & kBit ? N + i : i + kBit; });
  }
  if constexpr (2 * kBit < N) transpose<2 * kBit>(rows);
}

// kLanes dimensions of kLanes tokens, from the layout of keys to that of values `columns` wide.
template <class Dot>
ALWAYS_INLINE void keys_to_values(const typename Dot::Weight* keys, typename Dot::Weight* values,
                                  int columns) {
  constexpr int kDepth = Dot::kDepth, N = kLanes / kDepth;
  static_assert(kDepth <= 2 && kDepth * sizeof *keys == sizeof(float));
  using Longs = int64_t __attribute__((vector_size(sizeof(Ints))));
  using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
  const auto move = [&]<class Cells>(auto finish) INLINE_LAMBDA {
    Cells rows[N];
    UNROLL for (int r = 0; r < N; r++) rows[r] = load<Cells>(keys + r * kDepth * kPage);
    transpose(rows);
    UNROLL for (int r = 0; r < N; r++) store(values + r * kDepth * columns, finish(rows[r]));
  };
  if constexpr (kDepth == 1) {
    move.template operator()<Ints>([](Ints row) INLINE_LAMBDA { return row; });
  } else {  // a cell is two dimensions of two tokens, and is transposed in itself too
    move.template operator()<Longs>([](Longs row) INLINE_LAMBDA {
      return shuffle(Shorts(row), Shorts(row),
                     [](int i) INLINE_LAMBDA { return (i & ~3) | (i & 1) << 1 | (i & 2) >> 1; });
    });
  }
}

// A row is one head of one token: row = token in the task * its heads + head in the task.
template <class Dot>
class LatentAttender {
  using Weight = typename Dot::Weight;
  using Input = typename Dot::Input;
  static constexpr int kVectors = kRegisters >= 32 ? 4 : 2, kRows = kQueryRows<Dot>;

  // What one row keeps of the tile at hand.
  struct alignas(kCacheLine) Row {
    float scores[kLatentTile], sink_scores[kLatentTile];
    Input weights[kLatentTile];
    Softmax softmax;
    float decay;
  };

 public:
  static size_t scratch_bytes(int rows, int padded_dim) {
    return rows * (sizeof(Row) + padded_dim * (sizeof(float) + 2 * sizeof(Input)));
  }

  static void attend(const LatentJob& job, LatentTask task, char* scratch) {
    if (LatentAttender(job, task, scratch).run(false)) return;
    // Zero times a hidden NaN is NaN. Go again, token by token, with hidden values wiped.
    for (int i = 0; i < task.tokens; i++)
      LatentAttender(job, {task.first_token + i, 1, task.first_head, task.heads}, scratch)
          .run(true);
  }

 private:
  LatentAttender(const LatentJob& job, LatentTask task, char* scratch)
      : job(job),
        task(task),
        count(task.tokens * task.heads),
        dim(job.layer.padded_dim),
        rows(reinterpret_cast<Row*>(scratch)),
        outputs(reinterpret_cast<float*>(rows + count)),
        queries(reinterpret_cast<Input*>(outputs + count * dim)),
        sink_queries(queries + count * dim) {}

  int token_of(int row) const { return task.first_token + row / task.heads; }
  int head_of(int row) const { return task.first_head + row % task.heads; }
  Sight sight(int row) const { return Sight(job.tokens[token_of(row)], 0); }

  // Returns whether the results are free of NaN.
  bool run(bool wipe) {
    const Token& owner = job.tokens[task.first_token];
    Sight seen = sight(count - 1);  // by any of the tokens
    seen.first = sight(0).first;
    load_queries(false, queries);
    if (seen.sinks_end) load_queries(true, sink_queries);
    for (int row = 0; row < count; row++) rows[row].softmax = {};
    __builtin_memset(outputs, 0, count * dim * sizeof(float));

    for (int tile = 0; tile < seen.end; tile += kLatentTile) {
      start = tile < seen.sinks_end ? tile : max(tile, seen.first - seen.first % kPage);
      tile = start - start % kLatentTile;
      pages = ceil_div(min(seen.end, tile + kLatentTile) - start, kPage);
      for (int p = 0; p < kLatentTile / kPage; p++)  // padded for the widest tile of registers
        keys[p] = reinterpret_cast<const Weight*>(
            page_at(job.layer, owner, start + min(p, pages - 1) * kPage, 0));
      Upcoming upcoming;
      upcoming.aim(job.layer, owner, seen, tile + kLatentTile, kLatentTile, 0);
      // Each tile of rows reads all of a page for its scores, and most of it again.
      PagePrefetcher ahead(upcoming, job.layer.page_bytes,
                           ceil_div(count, kRows) * pages * (dim + job.latent_dim) / dim);
      weigh(min(seen.sinks_end - start, pages * kPage), ahead);
      int d = 0;
      for (; d + kVectors * kLanes <= job.latent_dim; d += kVectors * kLanes)
        mix<kVectors>(d, wipe, ahead);
      for (; d < job.latent_dim; d += kLanes) mix<1>(d, wipe, ahead);
    }

    bool valid = true;
    for (int row = 0; row < count; row++) {
      float* y = row_of(job.y, token_of(row)) + head_of(row) * job.latent_dim;
      valid &= rows[row].softmax.divide(outputs + row * dim, job.latent_dim, y);
    }
    return valid;
  }

  void load_queries(bool for_sinks, Input* to) const {
    for (int row = 0; row < count; row++) {
      float query[kMostHeadDim];
      load_latent(job, token_of(row), head_of(row), for_sinks, query);
      for (int d = 0; d < dim; d += kLanes)
        Dot::put(to + row * dim + d, load(query + d) * (job.scale * kLog2E));
    }
  }

  // Gives every row its weights for the tile, whose first so many positions are sinks.
  void weigh(int sinks, PagePrefetcher& ahead) {
    const int columns = pages * kPage;
    score(queries, columns, rows->scores, ahead);
    if (sinks > 0) score(sink_queries, sinks, rows->sink_scores, ahead);
    for (int r = 0; r < count; r++) {
      Row& row = rows[r];
      if (sinks > 0) __builtin_memcpy(row.scores, row.sink_scores, sinks * sizeof(float));
      const float top = row.softmax.hide_and_find_top(sight(r), start, columns, row.scores);
      row.decay = row.softmax.template exponentiate<Dot>(top, row.scores, columns, row.weights);
    }
  }

  // A page stays in the first-level cache while all the rows pass it.
  void score(const Input* from, int columns, float* to, PagePrefetcher& prefetcher) const {
    constexpr ptrdiff_t kStride = sizeof(Row) / sizeof(float);
    if constexpr (kMatrices<Dot>) {
      Dot::score(from, count, dim, keys, ceil_div(columns, kPage), {to, kStride}, prefetcher);
    } else {
      for (int first = 0; first * kLanes < columns; first += kVectors)
        for_row_tiles<kRows>(0, count, [&]<int R>(int row) __attribute__((noinline)) {
          PagePrefetcher ahead = prefetcher;  // a copy can stay in registers
          score_tile<Dot, R, kVectors>(from + row * dim, dim, keys, first, to + row * kStride,
                                       kStride, ahead);
          prefetcher = ahead;
        });
    }
  }

  // Adds weighted values to V vectors of each output, from the dimension `first` on.
  template <int V>
  void mix(int first, bool wipe, PagePrefetcher& prefetcher) const {
    constexpr int kColumns = V * kLanes, kDepth = Dot::kDepth;
    const int positions = pages * kPage;
    alignas(kCacheLine) Weight panel[kLatentTile * kColumns];  // [position / depth][column][depth]
    for (int at = 0; at < positions; at += kLanes) {
      const Weight* from = keys[at / kPage] + first * kPage + at % kPage * kDepth;
      UNROLL for (int d = 0; d < kColumns; d += kLanes)
          keys_to_values<Dot>(from + d * kPage, panel + at * kColumns + d * kDepth, kColumns);
    }
    if (wipe) wipe_hidden_values(panel, kColumns);
    if constexpr (kMatrices<Dot>) {
      const Weight* values[kLatentTile / kPage];
      for (int p = 0; p < pages; p++) values[p] = panel + p * kPage * kColumns;
      const auto decay = [&](int row) { return rows[row].decay; };
      Dot::mix(rows->weights, sizeof(Row) / sizeof(Input), count, decay, values, pages, kColumns,
               {outputs + first, dim}, prefetcher);
    } else {
      mix_vectors<V>(first, panel, prefetcher);
    }
  }

  template <int V>
  void mix_vectors(int first, const Weight* panel, PagePrefetcher& prefetcher) const {
    constexpr int kColumns = V * kLanes, kDepth = Dot::kDepth;
    const int positions = pages * kPage;
    for_row_tiles<kRows>(0, count, [&]<int R>(int row) __attribute__((noinline)) {
      PagePrefetcher ahead = prefetcher;
      const ptrdiff_t dim = this->dim;
      float* corner = outputs + row * dim + first;
      const auto column = [&](ptrdiff_t at, int v)
                              INLINE_LAMBDA { return panel + at * kColumns + v * kLanes * kDepth; };
      Floats sums[R][V];
      UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] =
          load(corner + i / V * dim + i % V * kLanes) * rows[row + i / V].decay;
      accumulate<Dot>(sums, rows[row].weights, sizeof(Row), positions, column,
                      [&]() INLINE_LAMBDA { ahead.step<V>(); });
      UNROLL for (int i = 0; i < R * V; i++)
          store(corner + i / V * dim + i % V * kLanes, sums[i / V][i % V]);
      prefetcher = ahead;
    });
  }

  void wipe_hidden_values(Weight* panel, int columns) const {
    const Sight seen = sight(0);
    for (int at = 0; at < pages * kPage; at++) {
      if (seen.sees(start + at)) continue;
      Weight* value = panel + (at - at % Dot::kDepth) * columns + at % Dot::kDepth;
      for (int d = 0; d < columns; d++) value[d * Dot::kDepth] = Weight{};
    }
  }

  const LatentJob& job;
  const LatentTask task;
  const int count, dim;
  Row* const rows;
  float* const outputs;       // [rows][dim], not yet divided by their totals
  Input* const queries;       // [rows][dim], scaled so that scores are powers of two
  Input* const sink_queries;  // [rows][dim]
  int start, pages;           // of the tile at hand: its first position, and how many it has
  const Weight* keys[kLatentTile / kPage];
};

}  // namespace
}  // namespace headrace
