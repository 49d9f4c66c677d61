// A linear's weights that came quantized, packed into slabs with every value kept.
#pragma once

#include "slab_part.h"
#include "weights.h"

namespace headrace {

class SlabWeights : public Weights {
 public:
  using Stack = std::vector<SlabPart>;  // rows above rows

  // `stacks` is one, or gate and up. `order` is empty, or has the input for each place in the
  // operand, with -1 for a zero.
  SlabWeights(Machine&, Format, std::span<const Stack> stacks, int inputs, std::vector<int> order,
              std::span<const float> bias, Epilogue);

  // Apart from the constructor, so that it can run without the GIL.
  void fill(std::span<const Stack> stacks, ThreadPool&);

  void prepare(const float* x, char* operand) const override;
  bool reorders() const override { return !order_.empty(); }
  void read_row(int output, float scale, float* to) const override;
  LinearJob job() const override;
  Streams streams(int first_panel, int end_panel) const override;

 private:
  // Where a slab's rows come from. `first_row` is that of its panel's first column, in the part.
  struct Source {
    int stack, part, first_row;
  };

  void (*const read_column_)(const Slab&, int column, float* to);
  const std::vector<int> order_;
  std::vector<Coding> codings_;
  std::vector<Memory> memory_;
  std::vector<Slab> slabs_;
  std::vector<Source> sources_;   // of each slab
  std::vector<int> first_slabs_;  // of each panel, and then the end
};

}  // namespace headrace
