// A causal convolution of each channel by itself. A sequence's state is its latest inputs.
#pragma once

#include "rows.h"

namespace headrace {
namespace {

// The input at `row`, which may lie before the chunk. Null before the sequence.
const float* input_at(const ConvolutionJob& job, const Recurrence& sequence, int row) {
  if (row >= sequence.first) return row_of(job.x, row);
  if (sequence.fresh) return nullptr;
  const ptrdiff_t kept = row - sequence.first + job.taps - 1;
  return row_of(job.history.slots, sequence.slot) + kept * job.channels;
}

// `own_taps`, the newest first, are added to the weights of all these channels.
void convolve_row(const ConvolutionJob& shared, const Recurrence& sequence, int row, int first,
                  int channels, const float* own_taps = nullptr) {
  const ConvolutionJob job = shared;  // which no store can alias
  const float* inputs[kMostTaps];
  for (int tap = 0; tap < job.taps; tap++)
    inputs[tap] = input_at(job, sequence, row + tap + 1 - job.taps);
  for_vectors(channels, [&](ptrdiff_t i, int left) INLINE_LAMBDA {
    const ptrdiff_t at = first + i;
    Floats sum{};
    for (ptrdiff_t tap = 0; tap < job.taps; tap++) {
      const Floats x = inputs[tap] ? load_up_to(inputs[tap] + at, left) : Floats{};
      const Floats weight = load_up_to(job.weight + tap * job.channels + at, left);
      sum = mul_add(x, own_taps ? weight + own_taps[job.taps - 1 - tap] : weight, sum);
    }
    if (job.bias) sum += load_up_to(job.bias + at, left);
    store_up_to(row_of(job.y, row) + at, left, job.silu ? silu(sum) : sum);
  });
}

// The sequence's own state and its saves, once all its rows have read these channels.
void write_histories(const ConvolutionJob& job, const Recurrence& sequence, int first,
                     int channels) {
  const auto write = [&](int last_row, int slot) {
    for (int i = 0; i < job.taps - 1; i++) {  // oldest first, so that it can be shifted in place
      float* to = row_of(job.history.slots, slot) + ptrdiff_t(i) * job.channels + first;
      if (const float* from = input_at(job, sequence, last_row + i + 2 - job.taps))
        __builtin_memmove(to, from + first, channels * sizeof(float));
      else
        __builtin_memset(to, 0, channels * sizeof(float));
    }
  };
  for (int row = sequence.first; row < sequence.end; row++)
    if (job.history.saves[row] >= 0) write(row, job.history.saves[row]);
  write(sequence.end - 1, sequence.slot);
}

// With dynamic taps, the channels are those of one head.
void convolve(const ConvolutionJob& job, const Recurrence& sequence, int first, int channels) {
  const int head_taps = first / channels * job.taps;
  for (int row = sequence.first; row < sequence.end; row++)
    convolve_row(job, sequence, row, first, channels,
                 job.dynamic.data ? row_of(job.dynamic, row) + head_taps : nullptr);
  write_histories(job, sequence, first, channels);
}

}  // namespace
}  // namespace headrace
