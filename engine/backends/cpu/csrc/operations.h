// The seam's operations: see operations.py and layers.py in engine/backends.
//
// Each checks its shapes, appends itself to a program, and returns the number of its result. With
// an `onto` other than kNoValue, the result is added to that value in place.
#pragma once

#include <optional>

#include "lora.h"
#include "program.h"

namespace headrace {

using SharedWeights = std::shared_ptr<const Weights>;
using Lora = std::shared_ptr<const LoraSlots>;  // null: the linear takes no adapters

struct Norm {
  std::vector<float> weight;  // empty: no norm
  float eps;

  NormView view() const { return {weight.empty() ? nullptr : weight.data(), eps}; }
};

struct Clip {
  int heads;
  float limit;
  std::vector<float> weight;  // one for each column, or none
  float alpha;
  int floor;
};

struct DepthQueries {
  std::vector<float> weight;
  float eps;
};

// Weights of one shape and format, so that one kernel and one size of operand serve them all.
struct WeightList {
  explicit WeightList(std::vector<SharedWeights>);

  const Weights& operator[](size_t index) const { return *each[index]; }

  const std::vector<SharedWeights> each;
};

struct Router {
  int chosen;
  bool renormalize, sigmoid;
  float eps;
  int groups, chosen_groups;
  std::vector<float> choice_bias, scales;  // one for each expert, or none
};

struct Experts {
  std::shared_ptr<const WeightList> up, down;  // the first with their gates, if they have any
  std::optional<Activation> ungated;
};

struct Attention {
  int heads, kv_heads, head_dim;
  float scale;
  int window;
  Norm query_norm, key_norm;
  std::vector<float> learned_sinks;  // one for each head, or none
  bool two_way;
};

struct RelativeBias {
  int count;
  std::vector<float> profiles;
};

struct LatentHeads {
  int heads, latent_dim, rope_dim;
  float scale;
};

struct Indexer {
  int heads, dim, ratio, chosen;
  Norm query_norm, key_norm;
};

struct CacheLayer {
  std::shared_ptr<const Cache> cache;
  int index, group;
};

struct Convolution {
  int taps;
  std::vector<float> weight, bias;
  bool silu;
};

struct SelectiveScan {
  int heads, head_dim, groups, state_dim;
  std::vector<float> decay_rate, step_bias, skip;
  float least_step, most_step;
};

struct GatedDelta {
  int key_heads, value_heads, key_dim, value_dim;
  Convolution convolution;
  std::vector<float> decay_rate, step_bias;
  Norm norm;
  Activation gate;
};

namespace operations {

// elementwise.cpp
int concat(Program&, std::vector<int> parts);
int add(Program&, int x, int y);
int multiply(Program&, int x, int y);
int scale(Program&, int x, float factor);
int activate(Program&, int x, Activation);
int norm(Program&, int x, Norm, int groups, int onto);

// positions.cpp. The first makes the `turns` that attention takes; kNoValue there rotates nothing.
int turns(Program&, std::vector<double> frequencies, double scale, std::vector<int> axes);
int scale_by_position(Program&, int x, float beta, int period);
int clip(Program&, int x, Clip);

// linear.cpp. Packed weights carry their gate.
int linear(Program&, int x, SharedWeights, Lora, int onto);
int grouped_linear(Program&, int x, std::shared_ptr<const WeightList>);

// route.cpp and experts.cpp
int route(Program&, int logits, Router);
int mix_experts(Program&, int x, int routes, Experts, int onto);

// attention.cpp and latent.cpp
void store(Program&, int keys, int values, int turns, Attention, CacheLayer);
int attend(Program&, int queries, int turns, Attention, CacheLayer);
int attend_relative(Program&, int queries, int mixes, int sinks, int turns, Attention, RelativeBias,
                    CacheLayer);
void store_latent(Program&, int latent, int key, int turns, LatentHeads, CacheLayer);
int attend_latent(Program&, int latent_queries, int rope_queries, int turns, LatentHeads,
                  CacheLayer);

// sparse.cpp. The first two take only cosines and sines as their `turns`.
void store_index(Program&, int key, int turns, Indexer, CacheLayer);
int choose_groups(Program&, int queries, int turns, Indexer, CacheLayer);
int attend_groups(Program&, int queries, int groups, int ratio, int turns, Attention, CacheLayer);

// streams.cpp
int mix_streams(Program&, int x, int gates, int streams);
int add_to_streams(Program&, int x, int branch, int gates);
int mix_depths(Program&, int earlier, int x, DepthQueries);
int gate_by_match(Program&, int value, int keys, int queries);

// recurrent.cpp. `states` has a row for each slot, and Python owns its memory.
int convolve(Program&, int x, int taps, Convolution, Matrix states);  // `taps` may be kNoValue
int selective_scan(Program&, int x, int steps, SelectiveScan, Matrix states);
int gated_delta(Program&, int x, GatedDelta, Matrix states);

}  // namespace operations
}  // namespace headrace
