// A linear's weights, packed once into the panels that its kernel streams.
#pragma once

#include <span>
#include <vector>

#include "machine.h"

namespace headrace {

// Row-major [outputs][inputs], as a checkpoint has it. A row in MXFP4 is a run of blocks, each with
// its codes and then its exponent.
struct DenseMatrix {
  const void* data;
  Format format;
  int outputs, inputs;
};

class Weights {
 public:
  // `parts` is one matrix, or gate and up. `bias` is empty, or each part's in turn.
  Weights(Machine&, Format, std::span<const DenseMatrix> parts, std::span<const float> bias,
          Epilogue);

  // Apart from the constructor, so that it can run without the GIL.
  void fill(std::span<const DenseMatrix> parts, int threads);

  void read_row(int output, float scale, float* to) const;

  // All but the operand and the result.
  LinearJob job() const;

  const LinearKernels& kernels;
  const Format format;
  const Epilogue epilogue;
  const int inputs, outputs, parts;
  const int padded_inputs, output_panels;
  const size_t panel_bytes, stream_bytes;  // a panel takes `panel_bytes` of each stream

 private:
  int packed_column(int part, int output) const;

  template <class Element>
  Element* column_start(int column) const;

  // Calls visit(input, how many elements it lies from the start of its column).
  template <class Visit>
  void for_inputs(Visit visit) const;

  template <class Source>
  void fill_column(const Source* row, int column);
  void fill_mxfp4_column(const char* row, int column);

  Memory panels_;
  std::vector<float> scales_, bias_;
};

}  // namespace headrace
