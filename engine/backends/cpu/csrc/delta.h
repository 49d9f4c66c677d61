// A gated delta layer and its states: see GatedDelta in engine/backends/base.py.
#pragma once

#include <vector>

#include "batch.h"

namespace headrace {

struct GatedDelta {
  int key_heads, value_heads, key_dim, value_dim;
  std::vector<float> convolution, decay_rate, step_bias, norm_weight;
  float norm_eps;

  int outputs() const { return value_heads * value_dim; }
  int channels() const { return 2 * key_heads * key_dim + outputs(); }
};

// One layer's state in each slot. Python owns the memory.
struct States {
  float* data;
  size_t slots, slot_stride, size;
};

struct DeltaOp {
  int x, y;
  GatedDelta delta;
  States states;

  // Throws unless the layer's sizes agree with each other, its input and its states.
  void check(int input_width) const;
  ptrdiff_t mixed_stride() const;
  DeltaJob job(const Batch&, Rows x, float* mixed, Rows y) const;
};

// Multiplies y by the sigmoid of x.
struct GateOp {
  int x, y;
};

}  // namespace headrace
