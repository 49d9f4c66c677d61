// Mamba-2's selective scan. A head's matrix is [strip][state_dim][columns]: see strips.h.
#pragma once

#include "strips.h"
#include "tile.h"

namespace headrace {
namespace {

constexpr int kStateLead = 1024;  // floats that a chunk's first token prefetches ahead

ALWAYS_INLINE void scan_strip(const ScanJob& job, const Recurrence& sequence, int head, int column,
                              int columns) {
  const int depth = job.state_dim, output = head * job.head_dim + column;
  const int group = head / (job.heads / job.groups);
  const size_t offset = size_t(output) * depth, bytes = sizeof(float) * depth * columns;
  float* strip = row_of(job.states.slots, sequence.slot) + offset;
  if (sequence.fresh) __builtin_memset(strip, 0, bytes);
  for (int row = sequence.first; row < sequence.end; row++) {
    const float* x = row_of(job.x, row) + output;
    const float* b = row_of(job.x, row) + job.heads * job.head_dim + group * depth;
    const float* c = b + job.groups * depth;
    const float free_step = softplus(row_of(job.steps, row)[head] + job.step_bias[head]);
    const float step = min(job.most_step, max(job.least_step, free_step));  // NaN stays
    const float decay = __builtin_expf(-job.decay_rate[head] * step);

    Floats input[kStripVectors] = {}, read[kStripVectors] = {};
    for_strip_vectors(columns, [&](int v, int at, int left)
                                   INLINE_LAMBDA { input[v] = load_up_to(x + at, left) * step; });
    float* cells = strip;
    for (int d = 0; d < depth; d++, cells += columns) {
      if (row == sequence.first) prefetch<kStripColumns * sizeof(float)>(cells + kStateLead);
      const Floats written = splat(b[d]), wanted = splat(c[d]);
      for_strip_vectors(columns, [&](int v, int at, int left) INLINE_LAMBDA {
        const Floats updated = mul_add(written, input[v], load_up_to(cells + at, left) * decay);
        store_up_to(cells + at, left, updated);
        read[v] = mul_add(updated, wanted, read[v]);
      });
    }
    for_strip_vectors(columns, [&](int v, int at, int left) INLINE_LAMBDA {
      const Floats result = mul_add(load_up_to(x + at, left), splat(job.skip[head]), read[v]);
      store_up_to(row_of(job.y, row) + output + at, left, result);
    });
    save_strip(job.states, row, offset, bytes, strip);
  }
}

void scan(const ScanJob& shared, const Recurrence& shared_sequence, int head, int strip) {
  const ScanJob job = shared;  // copies, which no store can alias
  const Recurrence sequence = shared_sequence;
  with_strip(strip, job.head_dim, [&](int column, int columns) INLINE_LAMBDA {
    scan_strip(job, sequence, head, column, columns);
  });
}

}  // namespace
}  // namespace headrace
