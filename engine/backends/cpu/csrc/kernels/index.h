// The indexer of sparse attention: one key for each group of tokens, and queries' scores of those.
//
// A key lies whole, in its natural order, across the slots of its group's tokens.
#pragma once

#include "pages.h"

namespace headrace {
namespace {

template <class Weight>
Weight* index_key(const LayerView& layer, int block, int offset) {
  return reinterpret_cast<Weight*>(layer.data + block * layer.block_stride) +
         offset * layer.padded_dim;
}

// Copies one head, normed and rotated, and padded with zeros to whole vectors.
void load_index_head(const IndexJob& job, int token, int head, float* to) {
  const float* from = row_of(job.x, token) + head * job.dim;
  for (int d = 0; d < job.dim; d += kLanes) store(to + d, load_up_to(from + d, job.dim - d));
  norm(to, job.dim, job.norm, false, to);
  rotate(to, row_of(job.turns, token), job.pairs);
}

template <class Weight>
void store_index(const IndexJob& job, int token) {
  if ((job.tokens[token].position + 1) % job.ratio) return;
  const int first = job.tokens[token].slot / job.ratio * job.ratio, size = job.layer.block_size;
  float key[kMostHeadDim];
  load_index_head(job, token, 0, key);
  Weight* to = index_key<Weight>(job.layer, first / size, first % size);
  for (int d = 0; d < job.ratio * job.layer.padded_dim; d++) narrow(d < job.dim ? key[d] : 0, to[d]);
}

ALWAYS_INLINE Floats load_widened(const float* from) { return load(from); }
ALWAYS_INLINE Floats load_widened(const Bfloat16* from) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  return Floats(__builtin_convertvector(load<Halves>(from), Ints) << 16);
}

template <class Weight>
void score_index(const IndexJob& shared, int token, int groups, float* queries, float* scores) {
  const IndexJob job = shared;  // which no store can alias
  const int dim = ceil_div(job.dim, kLanes) * kLanes, size = job.layer.block_size;
  for (int head = 0; head < job.heads; head++)
    load_index_head(job, token, head, queries + head * dim);
  const int32_t* blocks = job.tokens[token].blocks;
  for (int group = 0; group < groups; group++) {
    const int position = group * job.ratio;
    const Weight* key = index_key<Weight>(job.layer, blocks[position / size], position % size);
    if (const int later = position + 2 * kPage; later < groups * job.ratio) {
      const Weight* ahead = index_key<Weight>(job.layer, blocks[later / size], later % size);
      for (int d = 0; d < dim; d += kCacheLine / sizeof *key) prefetch<1>(ahead + d);
    }
    float total = 0;
    for_row_tiles<4>(0, job.heads, [&]<int R>(int head) INLINE_LAMBDA {
      Floats sums[R] = {};
      for (int d = 0; d < dim; d += kLanes) {
        const Floats k = load_widened(key + d);
        UNROLL for (int r = 0; r < R; r++) sums[r] =
            mul_add(load(queries + (head + r) * dim + d), k, sums[r]);
      }
      UNROLL for (int r = 0; r < R; r++) total += max(sum_lanes(sums[r]), 0.0f);  // 0 for a NaN
    });
    scores[group] = total;
  }
}

}  // namespace
}  // namespace headrace
