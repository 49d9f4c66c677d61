// Draws tokens and reports logprobs. SampleRow and SamplerOutput in engine/backends/sampling.py say what is meant.
#pragma once

#include <span>

#include "program.h"

namespace headrace {

struct SampleRow {
  int source, top_logprobs, target;
  int64_t top_k;
  double uniform, temperature, top_p, min_p;
  bool processed;

  std::span<const int32_t> bias_ids;
  std::span<const float> bias_values;

  std::span<const int32_t> history;  // empty: no penalties
  size_t output_start = 0;
  float presence = 0, frequency = 0, repetition = 1;

  std::optional<std::span<const uint32_t>> mask;
};

void sample(Machine&, const Matrix& logits, std::span<const SampleRow>, const Matrix& table);

}  // namespace headrace
