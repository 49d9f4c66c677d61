// Where a token's keys and values lie, which it may see, and how they are written.
#pragma once

#include "rows.h"
#include "tile.h"

namespace headrace {
namespace {

constexpr int kTilePages = kKeyTile / kPage;

// A token sees the positions [first_sink, sinks_end) and [first, end).
struct Sight {
  int first_sink, sinks_end, first, end;

  Sight(const Token& token, int layer_window, bool two_way = false)
      : first_sink(layer_window ? max(0, token.sink_position - layer_window + 1) : 0),
        sinks_end(min(token.sinks, token.position + 1)),
        first(token.sinks),
        end(token.position + 1) {
    if (token.window) first = max(first, end - token.window);
    if (layer_window) first = max(first, end - layer_window);
    if (two_way) end += token.ahead;
  }

  template <class Position>
  auto sees(Position at) const {
    return ((at >= first_sink) & (at < sinks_end)) | ((at >= first) & (at < end));
  }
};

char* page_in(const LayerView& layer, int block, int offset, int kv_head) {
  const size_t page = kv_head * (layer.block_size / kPage) + offset / kPage;
  return layer.data + block * layer.block_stride + page * layer.page_bytes;
}

// For a dropped position, which nobody sees, any page will do.
const char* page_at(const LayerView& layer, const Token& owner, int position, int kv_head) {
  const int held = position < owner.sinks ? position : max(0, position - owner.dropped);
  return page_in(layer, owner.blocks[held / layer.block_size], held % layer.block_size, kv_head);
}

// The pages that will be needed next.
struct Upcoming {
  const char* pages[kTilePages];
  int count = 0;

  // With nothing to fetch, a prefetcher marks time on this, which is at hand.
  Upcoming() { pages[0] = reinterpret_cast<const char*>(this); }

  // What `token` sees of the first tile in its window that starts at `tile` or later.
  void aim(const LayerView& layer, const Token& token, Sight seen, int tile, int tile_size,
           int kv_head) {
    const int first = max(tile, seen.first - seen.first % kPage);
    const int end = min(seen.end, first - first % tile_size + tile_size);
    for (int at = first; at < end; at += kPage) pages[count++] = page_at(layer, token, at, kv_head);
  }

  void aim(const AttentionJob& job, const Token& token, int tile, int kv_head) {
    aim(job.layer, token, Sight(token, job.window, job.two_way), tile, kKeyTile, kv_head);
  }
};

// Fetches them a line or two at a time from the inner loops, since a burst would stall the
// arithmetic, and side by side, which memory serves faster than one after another.
class PagePrefetcher {
 public:
  // Paced to finish while `pages_read` pages are being read.
  PagePrefetcher(const Upcoming& upcoming, ptrdiff_t page_bytes, int pages_read)
      : first_(upcoming.pages),
        page_(first_),
        end_(first_ + max(1, upcoming.count)),
        page_bytes_(page_bytes),
        pace_(min<int>(sizeof(Floats), ceil_div(sizeof(Floats) * upcoming.count, pages_read))) {}

  template <int kVectorsRead>
  ALWAYS_INLINE void step() {
    prefetch<kVectorsRead * sizeof(Floats)>(*page_ + offset_);
    const bool round_ends = ++page_ == end_;
    page_ = round_ends ? first_ : page_;
    offset_ += round_ends && offset_ < page_bytes_ ? kVectorsRead * pace_ : 0;
  }

 private:
  const char *const *first_, *const *page_, *const *end_;
  ptrdiff_t page_bytes_, pace_, offset_ = 0;
};

void prefetch_task(const AttentionJob& job, AttentionTask task) {
  Upcoming upcoming;
  upcoming.aim(job, job.tokens[task.tokens[0]], 0, task.kv_head);
  for (size_t at = 0; at < job.layer.page_bytes; at += kCacheLine)
    for (int p = 0; p < upcoming.count; p++) prefetch<1>(upcoming.pages[p] + at);
}

void rotate(float* x, const Turns& turns, int token, bool for_sinks) {
  rotate(x, turns.rows.data + token * turns.rows.stride + for_sinks * 2 * turns.pairs, turns.pairs);
}

// Copies one head of a query or a key, normed and rotated, and padded with zeros.
void load_head(const AttentionJob& job, const float* from, NormView head_norm, int token,
               bool for_sinks, float* to) {
  for (int d = 0; d < job.layer.padded_dim; d += kLanes)
    store(to + d, load_up_to(from + d, job.head_dim - d));
  if (head_norm.weight) norm(to, job.head_dim, head_norm, false, to);
  rotate(to, job.turns, token, for_sinks);
}

// The padding is written too: another layer may have left a NaN there.
template <class Dot>
ALWAYS_INLINE void write_key(const float* key, int padded_dim, typename Dot::Weight* page, int at) {
  typename Dot::Weight rounded[kMostHeadDim];
  for (int d = 0; d < padded_dim; d++) narrow(key[d], rounded[d]);
  for (int d = 0; d < padded_dim; d += Dot::kDepth)
    __builtin_memcpy(page + d * kPage + at * Dot::kDepth, rounded + d, Dot::kDepth * sizeof *page);
}

template <class Dot>
void store_token(const AttentionJob& job, int token) {
  using Weight = typename Dot::Weight;
  constexpr int kDepth = Dot::kDepth;
  const int slot = job.tokens[token].slot, padded = job.layer.padded_dim, at = slot % kPage;
  const int block = slot / job.layer.block_size, offset = slot % job.layer.block_size;
  for (int head = 0; head < job.kv_heads; head++) {
    const float* key = job.keys.data + token * job.keys.stride + head * job.head_dim;
    const float* value = job.values.data + token * job.values.stride + head * job.head_dim;
    auto* page = reinterpret_cast<Weight*>(page_in(job.layer, block, offset, head));
    float turned[kMostHeadDim];
    load_head(job, key, job.key_norm, token, false, turned);
    write_key<Dot>(turned, padded, page, at);

    Weight rounded[kMostHeadDim];
    for (int d = 0; d < job.head_dim; d++) narrow(value[d], rounded[d]);
    for (int d = job.head_dim; d < padded; d++) rounded[d] = Weight{};
    Weight* values = page + (kPage + at - at % kDepth) * padded + at % kDepth;
    for (int d = 0; d < padded; d++) values[d * kDepth] = rounded[d];
  }
}

}  // namespace
}  // namespace headrace
