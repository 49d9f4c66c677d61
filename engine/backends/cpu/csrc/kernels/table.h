// Every kernel, for the instruction set that the including file has described.
#pragma once

#include "attention.h"
#include "delta.h"
#include "codes.h"
#include "linear.h"
#include "lora.h"
#include "mxfp4.h"
#include "rows.h"
#include "widened.h"

namespace headrace {
namespace {

// The first two are for bfloat16: in the cache, and in the weights.
template <class CacheDot, class WeightDot, class Int8Dot, class CodeDot>
constexpr Kernels kernel_table() {
  return {
      {linear_kernels<Float32Dot>(), linear_kernels<WeightDot>(), linear_kernels<Int8Dot>(),
       mxfp4_kernels(), code_kernels<CodeDot>(), widened_kernels()},
      {attention_kernels<Float32Dot>(), attention_kernels<CacheDot>()},
      {largest, weigh, gather},
      lora_kernels(),
      read_column,
      norm,
      add_scaled,
      sigmoid_gate,
      {kStripColumns, convolve, recur, conclude},
  };
}

}  // namespace
}  // namespace headrace
