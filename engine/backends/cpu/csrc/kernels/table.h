// Every kernel, for the instruction set that the including file has described.
#pragma once

#include "attention.h"
#include "linear.h"
#include "lora.h"
#include "mxfp4.h"
#include "rows.h"

namespace headrace {
namespace {

// The first two are for bfloat16: in the cache, and in the weights.
template <class CacheDot, class WeightDot, class Int8Dot>
constexpr Kernels kernel_table() {
  return {
      {linear_kernels<Float32Dot>(), linear_kernels<WeightDot>(), linear_kernels<Int8Dot>(),
       mxfp4_kernels()},
      {attention_kernels<Float32Dot>(), attention_kernels<CacheDot>()},
      {largest, weigh, gather},
      lora_kernels(),
      norm,
      add_scaled,
  };
}

}  // namespace
}  // namespace headrace
