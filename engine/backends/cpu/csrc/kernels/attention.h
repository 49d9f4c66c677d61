// Paged attention for a few tokens and one KV head.
#pragma once

#include "softmax.h"

namespace headrace {
namespace {

// A row is one query head of one token: row = index in `tokens` * group + head in the group.
template <class Dot>
class Attender {
  using Weight = typename Dot::Weight;
  using Input = typename Dot::Input;
  static constexpr int kRows = kQueryRows<Dot>;

  // The pages of one tile that some token of a run may see.
  struct Pages {
    int start, count;                    // the first one's position
    const Weight* keys[kTilePages + 4];  // padded for the widest tile of registers
    const Weight* values[kTilePages];
  };

 public:
  static size_t scratch_bytes(int rows, int padded_dim) {
    const size_t per_row = sizeof(Softmax) + padded_dim * (sizeof(float) + 2 * sizeof(Input));
    return rows * per_row + kKeyTile * padded_dim * sizeof(Weight);
  }

  static void attend(const AttentionJob& job, AttentionTask task, AttentionTask next,
                     char* scratch) {
    if (Attender(job, task, scratch).run(next, false)) return;
    // Zero times a hidden NaN is NaN. Go again, token by token, with hidden values wiped.
    for (int i = 0; i < task.count; i++)
      Attender(job, {task.tokens + i, 1, task.kv_head}, scratch).run({}, true);
  }

 private:
  Attender(const AttentionJob& job, AttentionTask task, char* scratch)
      : job(job),
        tokens(task.tokens),
        count(task.count),
        kv_head(task.kv_head),
        group(job.heads / job.kv_heads),
        dim(job.layer.padded_dim),
        softmax(reinterpret_cast<Softmax*>(scratch)),
        outputs(reinterpret_cast<float*>(softmax + count * group)),
        queries(reinterpret_cast<Input*>(outputs + count * group * dim)),
        sink_queries(queries + count * group * dim),
        wiped(reinterpret_cast<Weight*>(sink_queries + count * group * dim)) {}

  const Token& token(int i) const { return job.tokens[tokens[i]]; }
  Sight sight(int i) const { return Sight(token(i), job.window, job.two_way); }
  int head(int row) const { return kv_head * group + row % group; }
  int head_offset(int row) const { return head(row) * job.head_dim; }

  // A learned sink is a score that comes before all the keys.
  Softmax first_softmax(int row) const {
    const float* sinks =
        job.relative.profiles ? row_of(job.relative.sinks, tokens[row / group]) : job.learned_sinks;
    if (!sinks) return {};
    return {Floats{1}, sinks[head(row)] * kLog2E};
  }

  // Adds the relative bias to a row's scores, as they are seen from the position `origin`.
  void add_bias(int row, int origin, int start, int columns, float* scores) const {
    const RelativeView& bias = job.relative;
    const float* mix = row_of(bias.mixes, tokens[row / group]) + head(row) * bias.count;
    const int oldest = origin - bias.extent + 1, end = min(start + columns, origin + 1);
    for (int at = max(start, oldest - oldest % kLanes); at < end; at += kLanes) {
      const float* profile = bias.profiles + kPage + (at - oldest);
      Floats sum = load(scores + (at - start));
      for (int p = 0; p < bias.count; p++, profile += bias.stride)
        sum = mul_add(splat(mix[p]), load(profile), sum);
      store(scores + (at - start), sum);
    }
  }

  // Returns whether the results are free of NaN.
  bool run(AttentionTask next, bool wipe) {
    int sinks_end = 0, first = INT32_MAX, end = 0;
    for (int i = 0; i < count; i++) {
      const Sight seen = sight(i);
      sinks_end = max(sinks_end, seen.sinks_end);
      first = min(first, seen.first);
      end = max(end, seen.end);
    }
    load_queries(false, queries);
    if (sinks_end) load_queries(true, sink_queries);
    for (int row = 0; row < count * group; row++) softmax[row] = first_softmax(row);
    __builtin_memset(outputs, 0, count * group * dim * sizeof(float));

    for (int tile = 0; tile < end; tile += kKeyTile) {
      if (tile >= sinks_end) tile = max(tile, first - first % kKeyTile);
      for (int from = 0, to; from < count; from = to) {
        for (to = from + 1; to < count && same_pages(token(from), token(to), tile);) to++;
        Pages pages;
        if (!find_pages(from, to, tile, pages)) continue;
        if (wipe) wipe_hidden_values(pages);
        Upcoming upcoming;
        if (to < count)
          upcoming.aim(job, token(to), tile, kv_head);
        else if (tile + kKeyTile < end)
          upcoming.aim(job, token(0), tile + kKeyTile, kv_head);
        else if (next.count)
          upcoming.aim(job, job.tokens[next.tokens[0]], 0, next.kv_head);
        const int rows = (to - from) * group;
        PagePrefetcher ahead(upcoming, job.layer.page_bytes, ceil_div(rows, kRows) * pages.count);
        if constexpr (kMatrices<Dot>) {
          for (int row = from * group; row < to * group; row += kRows)
            advance<kRows>(row, min(kRows, to * group - row), pages, ahead);
        } else {
          for_row_tiles<kRows>(from * group, rows,
                               [&]<int R>(int row) { advance<R>(row, R, pages, ahead); });
        }
      }
    }
    return write_results();
  }

  void load_queries(bool for_sinks, Input* to) const {
    for (int row = 0; row < count * group; row++) {
      const int t = tokens[row / group];
      float query[kMostHeadDim];
      load_head(job, job.queries.data + t * job.queries.stride + head_offset(row), job.query_norm,
                t, for_sinks, query);
      for (int d = 0; d < dim; d += kLanes)
        Dot::put(to + row * dim + d, load(query + d) * (job.scale * kLog2E));
    }
  }

  bool write_results() const {
    bool valid = true;
    for (int row = 0; row < count * group; row++) {
      float* y = job.y.data + tokens[row / group] * job.y.stride + head_offset(row);
      valid &= softmax[row].divide(outputs + row * dim, job.head_dim, y);
    }
    return valid;
  }

  // True within one sequence, and for two that share this whole tile as part of their prefix.
  bool same_pages(const Token& a, const Token& b, int tile) const {
    if (a.blocks == b.blocks) return true;
    const int last = tile + kKeyTile - 1, size = job.layer.block_size;
    if (a.window || b.window || min(a.position, b.position) < last) return false;
    for (int block = tile / size; block <= last / size; block++)
      if (a.blocks[block] != b.blocks[block]) return false;
    return true;
  }

  bool find_pages(int from, int to, int tile, Pages& pages) const {
    int first = INT32_MAX, end = 0;
    for (int i = from; i < to; i++) {
      const Sight seen = sight(i);
      first = min(first, tile < seen.sinks_end ? tile : max(tile, seen.first));
      end = max(end, seen.end);
    }
    pages.start = first - first % kPage;
    pages.count = ceil_div(min(end, tile + kKeyTile) - pages.start, kPage);
    if (pages.count <= 0) return false;
    for (int p = 0; p < pages.count; p++) {
      pages.keys[p] = reinterpret_cast<const Weight*>(
          page_at(job.layer, token(from), pages.start + p * kPage, kv_head));
      pages.values[p] = pages.keys[p] + kPage * dim;
    }
    for (int p = pages.count; p < pages.count + 4; p++) pages.keys[p] = pages.keys[0];
    return true;
  }

  void wipe_hidden_values(Pages& pages) const {
    const Sight seen = sight(0);
    for (int p = 0; p < pages.count; p++) {
      Weight* copy = wiped + p * kPage * dim;
      for (int i = 0; i < kPage * dim; i++) {
        const int offset = i / (dim * Dot::kDepth) * Dot::kDepth + i % Dot::kDepth;
        copy[i] = seen.sees(pages.start + p * kPage + offset) ? pages.values[p][i] : Weight{};
      }
      pages.values[p] = copy;
    }
  }

  // Vectors take exactly R rows, and matrices up to R.
  template <int R>
  __attribute__((noinline)) void advance(int row, int height, const Pages& pages,
                                         PagePrefetcher& ahead) {
    const int rows = kMatrices<Dot> ? height : R;
    constexpr int V = R * 4 + 5 <= kRegisters - 2 ? 4 : 2;
    alignas(kCacheLine) float scores[R][kKeyTile + 4 * kLanes];
    alignas(kCacheLine) Input weights[R][kKeyTile];
    score<R, V>(queries + row * dim, rows, pages, pages.count * kPage, scores, ahead);
    for (int r = 0; job.relative.profiles && r < rows; r++)
      add_bias(row + r, token((row + r) / group).position, pages.start, pages.count * kPage,
               scores[r]);
    if (const int sinks = min(token(row / group).sinks - pages.start, pages.count * kPage);
        sinks > 0) {
      alignas(kCacheLine) float sink_scores[R][kKeyTile + 4 * kLanes];
      score<R, V>(sink_queries + row * dim, rows, pages, sinks, sink_scores, ahead);
      for (int r = 0; job.relative.profiles && r < rows; r++)
        add_bias(row + r, token((row + r) / group).sink_position, pages.start, sinks,
                 sink_scores[r]);
      for (int r = 0; r < rows; r++)
        __builtin_memcpy(scores[r], sink_scores[r], sinks * sizeof(float));
    }
    float tops[R], decays[R];
    const int columns = pages.count * kPage;
    for (int r = 0; r < rows; r++)
      tops[r] = softmax[row + r].hide_and_find_top(sight((row + r) / group), pages.start, columns,
                                                   scores[r]);
    for (int r = 0; r < rows; r++)
      decays[r] =
          softmax[row + r].template exponentiate<Dot>(tops[r], scores[r], columns, weights[r]);
    if constexpr (kMatrices<Dot>) {
      const auto decay = [&](int r) { return decays[r]; };
      Dot::mix(weights[0], kKeyTile, rows, decay, pages.values, pages.count, dim,
               {outputs + row * dim, dim}, ahead);
    } else {
      int d = 0;
      for (; d + V * kLanes <= dim; d += V * kLanes)
        mix<R, V>(row, d, pages, weights, decays, ahead);
      for (; d < dim; d += kLanes) mix<R, 1>(row, d, pages, weights, decays, ahead);
    }
  }

  template <int R, int V, int kWidth>
  void score(const Input* from, int rows, const Pages& pages, int columns,
             float (&scores)[R][kWidth], PagePrefetcher& prefetcher) const {
    const int dim = this->dim;
    if constexpr (kMatrices<Dot>) {
      Dot::score(from, rows, dim, pages.keys, ceil_div(columns, kPage), {scores[0], kWidth},
                 prefetcher);
    } else {
      PagePrefetcher ahead = prefetcher;  // a copy can stay in registers
      for (int first = 0; first * kLanes < columns; first += V)
        score_tile<Dot, R, V>(from, dim, pages.keys, first, scores[0], kWidth, ahead);
      prefetcher = ahead;
    }
  }

  // Adds weighted values to V vectors of each output.
  template <int R, int V>
  void mix(int row, int first, const Pages& pages, const Input (&weights)[R][kKeyTile],
           const float* decays, PagePrefetcher& prefetcher) const {
    PagePrefetcher ahead = prefetcher;
    const ptrdiff_t dim = this->dim;
    float* corner = outputs + row * dim + first;
    Floats sums[R][V];
    UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] =
        load(corner + i / V * dim + i % V * kLanes) * decays[i / V];
    for (int p = 0; p < pages.count; p++) {
      const Weight* values = pages.values[p] + first * Dot::kDepth;
      const auto column = [&](ptrdiff_t j, int v)
                              INLINE_LAMBDA { return values + j * dim + v * kLanes * Dot::kDepth; };
      accumulate<Dot>(sums, weights[0] + p * kPage, sizeof weights[0], kPage, column,
                      [&]() INLINE_LAMBDA { ahead.step<V>(); });
    }
    UNROLL for (int i = 0; i < R * V; i++)
        store(corner + i / V * dim + i % V * kLanes, sums[i / V][i % V]);
    prefetcher = ahead;
  }

  const AttentionJob& job;
  const int* const tokens;
  const int count, kv_head, group, dim;
  Softmax* const softmax;     // [rows]
  float* const outputs;       // [rows][dim], not yet divided by their totals
  Input* const queries;       // [rows][dim], scaled so that scores are powers of two
  Input* const sink_queries;  // [rows][dim]
  Weight* const wiped;        // one tile of values
};

}  // namespace
}  // namespace headrace
