// Draws tokens and reports logprobs. engine/backends/sampling.py says what is meant.
#pragma once

#include <optional>
#include <span>

#include "program.h"

namespace headrace {

// One element of Python's ROW_PARAMS.
struct RowParams {
  double uniform, temperature, top_p, min_p;
  int64_t top_k;
  int32_t source, top_logprobs, target, processed;
};

struct SampleRow : RowParams {
  std::span<const int32_t> bias_ids;
  std::span<const float> bias_values;

  std::span<const int32_t> history;  // empty: no penalties
  size_t output_start = 0;
  float presence = 0, frequency = 0, repetition = 1;

  std::optional<std::span<const uint32_t>> mask;
};

void sample(Machine&, const Matrix& logits, std::span<const SampleRow>, const Matrix& table);

}  // namespace headrace
