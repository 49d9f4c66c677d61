// The gated delta rule, one token after another for prompts and decodes alike, so that chunking
// changes no bit. A head's matrix is held in strips of columns, [strip][key_dim][columns]. Strips
// never meet, and one stays in the L1 cache for a whole chunk.
#pragma once

#include "rows.h"

namespace headrace {
namespace {

constexpr int kStripVectors = 4, kStripColumns = kStripVectors * kLanes;

float* state_of(const DeltaJob& job, int slot) { return job.states + slot * job.slot_stride; }

float* history_of(const DeltaJob& job, int slot) {
  return state_of(job, slot) + ptrdiff_t(job.value_heads) * job.key_dim * job.value_dim;
}

// The convolution's input at `row`, which may lie before the chunk. Null before the sequence.
const float* input_at(const DeltaJob& job, const Recurrence& sequence, int row) {
  if (row >= sequence.first) return job.x.data + row * job.x.stride;
  if (sequence.fresh) return nullptr;
  return history_of(job, sequence.slot) + (row - sequence.first + kTaps - 1) * job.channels;
}

void scale_to_length(float* x, int width, float length) {
  Floats squares{};
  for_vectors(width, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    const Floats v = load_up_to(x + i, left);
    squares = mul_add(v, v, squares);
  });
  const float scale = length / __builtin_sqrtf(sum_lanes(squares) + 1e-6f);
  for_vectors(width, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    store_up_to(x + i, left, load_up_to(x + i, left) * scale);
  });
}

float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }

void convolve(const DeltaJob& job, const Recurrence& sequence, int row) {
  const int channels = job.channels, heads = job.value_heads;
  const float* inputs[kTaps];
  for (int tap = 0; tap < kTaps; tap++)
    inputs[tap] = input_at(job, sequence, row + tap + 1 - kTaps);
  float* mixed = job.mixed.data + row * job.mixed.stride;
  for_vectors(channels, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    Floats sum{};
    UNROLL for (int tap = 0; tap < kTaps; tap++) {
      const Floats x = inputs[tap] ? load_up_to(inputs[tap] + i, left) : Floats{};
      sum = mul_add(x, load_up_to(job.convolution + tap * channels + i, left), sum);
    }
    store_up_to(mixed + i, left, silu(sum));
  });
  const float query_length = 1 / __builtin_sqrtf(float(job.key_dim));
  for (int head = 0; head < 2 * job.key_heads; head++)
    scale_to_length(mixed + head * job.key_dim, job.key_dim,
                    head < job.key_heads ? query_length : 1);

  const float* strengths = inputs[kTaps - 1] + channels + heads * job.value_dim;
  float* decays = mixed + channels + heads;
  for (int head = 0; head < heads; head++)
    decays[head] = -job.decay_rate[head] * softplus(strengths[heads + head] + job.step_bias[head]);
  for_vectors(heads, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    store_up_to(mixed + channels + i, left, sigmoid(load_up_to(strengths + i, left)));
    store_up_to(decays + i, left, exp2(load_up_to(decays + i, left) * kLog2E));
  });
}

ALWAYS_INLINE void recur_strip(const DeltaJob& job, const Recurrence& sequence, int head,
                               int column, int columns) {
  const int depth = job.key_dim, keys = job.key_heads * depth;
  const int output = head * job.value_dim + column;
  const size_t offset = size_t(output) * depth, bytes = sizeof(float) * depth * columns;
  const auto each_vector = [&](auto body) INLINE_LAMBDA {
    UNROLL for (int v = 0; v < kStripVectors; v++)
      if (v * kLanes < columns) body(v, v * kLanes, columns - v * kLanes);
  };
  float* strip = state_of(job, sequence.slot) + offset;
  if (sequence.fresh) __builtin_memset(strip, 0, bytes);
  for (int row = sequence.first; row < sequence.end; row++) {
    const float* mixed = job.mixed.data + row * job.mixed.stride;
    const float* query = mixed + head / (job.value_heads / job.key_heads) * depth;
    const float *key = query + keys, *value = mixed + 2 * keys + output;
    const float strength = mixed[job.channels + head];
    const float decay = mixed[job.channels + job.value_heads + head];

    Floats recalled[kStripVectors] = {}, change[kStripVectors] = {}, read[kStripVectors] = {};
    for (int d = 0; d < depth; d++)
      each_vector([&](int v, int at, int left) INLINE_LAMBDA {
        recalled[v] =
            mul_add(load_up_to(strip + d * columns + at, left), splat(key[d]), recalled[v]);
      });
    each_vector([&](int v, int at, int left) INLINE_LAMBDA {
      change[v] = (load_up_to(value + at, left) - recalled[v] * decay) * strength;
    });
    for (int d = 0; d < depth; d++) {
      const Floats k = splat(key[d]), q = splat(query[d]);
      each_vector([&](int v, int at, int left) INLINE_LAMBDA {
        float* cell = strip + d * columns + at;
        const Floats updated = mul_add(k, change[v], load_up_to(cell, left) * decay);
        store_up_to(cell, left, updated);
        read[v] = mul_add(updated, q, read[v]);
      });
    }
    each_vector([&](int v, int at, int left) INLINE_LAMBDA {
      store_up_to(job.y.data + row * job.y.stride + output + at, left, read[v]);
    });
    if (job.saves[row] >= 0)
      __builtin_memmove(state_of(job, job.saves[row]) + offset, strip, bytes);
  }
}

void recur(const DeltaJob& shared, const Recurrence& sequence, int head, int strip) {
  const DeltaJob job = shared;  // which no store can alias
  const int column = strip * kStripColumns, left = job.value_dim - column;
  if (left >= kStripColumns) return recur_strip(job, sequence, head, column, kStripColumns);
  recur_strip(job, sequence, head, column, left);
}

// Oldest first, so that a history can be shifted in place.
void write_history(const DeltaJob& job, const Recurrence& sequence, int last_row, int slot) {
  for (int i = 0; i < kTaps - 1; i++) {
    float* to = history_of(job, slot) + i * job.channels;
    if (const float* from = input_at(job, sequence, last_row + i + 2 - kTaps))
      __builtin_memmove(to, from, job.channels * sizeof(float));
    else
      __builtin_memset(to, 0, job.channels * sizeof(float));
  }
}

void conclude(const DeltaJob& job, const Recurrence& sequence, int row) {
  float* y = job.y.data + row * job.y.stride;
  const float* gate = job.x.data + row * job.x.stride + job.channels;
  for (int head = 0; head < job.value_heads; head++)
    norm(y + head * job.value_dim, job.value_dim, job.norm, false, y + head * job.value_dim);
  for_vectors(job.value_heads * job.value_dim, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    store_up_to(y + i, left, load_up_to(y + i, left) * silu(load_up_to(gate + i, left)));
  });
  if (row + 1 < sequence.end) return;
  for (int earlier = sequence.first; earlier <= row; earlier++)
    if (job.saves[earlier] >= 0) write_history(job, sequence, earlier, job.saves[earlier]);
  write_history(job, sequence, row, sequence.slot);
}

void sigmoid_gate(const float* gates, bool one_for_all, int width, float* y) {
  for_vectors(width, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    const Floats gate = one_for_all ? splat(*gates) : load_up_to(gates + i, left);
    store_up_to(y + i, left, load_up_to(y + i, left) * sigmoid(gate));
  });
}

}  // namespace
}  // namespace headrace
