// Every kernel, for the instruction set that the including file has described.
#pragma once

#include "attention.h"
#include "codes.h"
#include "delta.h"
#include "index.h"
#include "latent.h"
#include "linear.h"
#include "lora.h"
#include "mxfp4.h"
#include "rows.h"
#include "scan.h"
#include "widened.h"

namespace headrace {
namespace {

template <class Dot>
constexpr AttentionKernels attention_kernels() {
  return {Dot::kDepth,
          store_token<Dot>,
          Attender<Dot>::scratch_bytes,
          prefetch_task,
          Attender<Dot>::attend,
          {store_latent<Dot>, LatentAttender<Dot>::scratch_bytes, LatentAttender<Dot>::attend},
          {store_index<typename Dot::Weight>, score_index<typename Dot::Weight>}};
}

// The first two are for bfloat16: in the cache, and in the weights.
template <class CacheDot, class WeightDot, class Int8Dot, class CodeDot,
          class ManyRowsDot = CodeDot>
constexpr Kernels kernel_table() {
  return {
      {linear_kernels<Float32Dot>(), linear_kernels<WeightDot>(), linear_kernels<Int8Dot>(),
       mxfp4_kernels(), code_kernels<CodeDot, ManyRowsDot>(), widened_kernels()},
      {attention_kernels<Float32Dot>(), attention_kernels<CacheDot>()},
      {largest, weigh, gather},
      lora_kernels(),
      read_column,
      norm,
      add_scaled,
      dot,
      activate,
      {kStripColumns, convolve, scan, {prepare_delta, recur, conclude}},
  };
}

}  // namespace
}  // namespace headrace
