// Every kernel, for the instruction set that the including file has described.
#pragma once

#include "attention.h"
#include "linear.h"
#include "rows.h"

namespace headrace {
namespace {

template <class Bfloat16Dot, class Int8Dot>
constexpr Kernels kernel_table() {
  return {
      {linear_kernels<Float32Dot>(), linear_kernels<Bfloat16Dot>(), linear_kernels<Int8Dot>()},
      {attention_kernels<Float32Dot>(), attention_kernels<Bfloat16Dot>()},
      {largest, weigh, gather},
      norm,
  };
}

}  // namespace
}  // namespace headrace
