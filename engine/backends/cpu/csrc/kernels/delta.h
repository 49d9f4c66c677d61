// The gated delta rule. A head's matrix is [strip][key_dim][columns]: see strips.h.
#pragma once

#include "convolution.h"
#include "strips.h"

namespace headrace {
namespace {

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

void prepare_delta(const DeltaJob& job, const Recurrence& sequence, int row) {
  const ConvolutionJob& convolution = job.convolution;
  const int channels = convolution.channels, heads = job.value_heads;
  convolve_row(convolution, sequence, row, 0, channels);
  float* mixed = row_of(convolution.y, row);
  const float query_length = 1 / __builtin_sqrtf(float(job.key_dim));
  for (int head = 0; head < 2 * job.key_heads; head++)
    scale_to_length(mixed + head * job.key_dim, job.key_dim,
                    head < job.key_heads ? query_length : 1);

  const float* strengths = row_of(convolution.x, row) + channels + heads * job.value_dim;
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
  const int channels = job.convolution.channels;
  const auto each_vector = [&](auto body) INLINE_LAMBDA { for_strip_vectors(columns, body); };
  float* strip = row_of(job.states.slots, sequence.slot) + offset;
  if (sequence.fresh) __builtin_memset(strip, 0, bytes);
  for (int row = sequence.first; row < sequence.end; row++) {
    const float* mixed = row_of(job.convolution.y, row);
    const float* query = mixed + head / (job.value_heads / job.key_heads) * depth;
    const float *key = query + keys, *value = mixed + 2 * keys + output;
    const float strength = mixed[channels + head];
    const float decay = mixed[channels + job.value_heads + head];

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
    save_strip(job.states, row, offset, bytes, strip);
  }
}

void recur(const DeltaJob& shared, const Recurrence& sequence, int head, int strip) {
  const DeltaJob job = shared;  // which no store can alias
  with_strip(strip, job.value_dim, [&](int column, int columns) INLINE_LAMBDA {
    recur_strip(job, sequence, head, column, columns);
  });
}

void conclude(const DeltaJob& job, const Recurrence& sequence, int row) {
  float* y = job.y.data + row * job.y.stride;
  const float* gate = row_of(job.convolution.x, row) + job.convolution.channels;
  for (int head = 0; head < job.value_heads; head++)
    norm(y + head * job.value_dim, job.value_dim, job.norm, false, y + head * job.value_dim);
  for_vectors(job.value_heads * job.value_dim, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    const Floats z = load_up_to(gate + i, left), open = job.gate == kSilu ? silu(z) : sigmoid(z);
    store_up_to(y + i, left, load_up_to(y + i, left) * open);
  });
  if (row + 1 == sequence.end)
    write_histories(job.convolution, sequence, 0, job.convolution.channels);
}

}  // namespace
}  // namespace headrace
