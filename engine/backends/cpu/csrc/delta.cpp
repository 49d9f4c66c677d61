#include "delta.h"

#include "check.h"

namespace headrace {

void DeltaOp::check(int input_width) const {
  const GatedDelta& d = delta;
  for (const int size : {d.key_heads, d.value_heads, d.key_dim, d.value_dim})
    require(size > 0 && size <= 1 << 12, "a delta layer's sizes must be from 1 to 4096");
  require(d.value_heads % d.key_heads == 0, "the value heads must be a multiple of the key heads");
  require(input_width == d.channels() + d.outputs() + 2 * d.value_heads,
          "the delta layer's input has the wrong width");
  const size_t heads = d.value_heads, channels = d.channels();
  require(d.convolution.size() == kTaps * channels && d.decay_rate.size() == heads &&
              d.step_bias.size() == heads && d.norm_weight.size() == size_t(d.value_dim),
          "a delta layer's weight has the wrong size");
  require(states.size >= size_t(d.outputs()) * d.key_dim + (kTaps - 1) * channels,
          "the states are too small for the layer");
}

ptrdiff_t DeltaOp::mixed_stride() const {
  return spread_stride((delta.channels() + 2 * delta.value_heads) * sizeof(float)) / sizeof(float);
}

DeltaJob DeltaOp::job(const Batch& batch, Rows x, float* mixed, Rows y) const {
  return {.key_heads = delta.key_heads,
          .value_heads = delta.value_heads,
          .key_dim = delta.key_dim,
          .value_dim = delta.value_dim,
          .channels = delta.channels(),
          .convolution = delta.convolution.data(),
          .decay_rate = delta.decay_rate.data(),
          .step_bias = delta.step_bias.data(),
          .norm = {delta.norm_weight.data(), delta.norm_eps},
          .states = states.data,
          .slot_stride = ptrdiff_t(states.slot_stride),
          .saves = batch.saves.data(),
          .x = x,
          .mixed = {mixed, mixed_stride()},
          .y = y};
}

}  // namespace headrace
