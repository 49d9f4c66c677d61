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

// `count` runs of memory that are read side by side, `stride` apart.
struct Streams {
  const char* start;
  size_t bytes;  // of each
  int count;
  size_t stride;
};

class Weights {
 public:
  virtual ~Weights() = default;

  // Converts a row of activations to the kernel's operand.
  virtual void prepare(const float* x, char* operand) const { kernels.prepare(x, inputs, operand); }

  // Whether `prepare` puts the inputs in an order that other weights may not share.
  virtual bool reorders() const { return false; }

  virtual void read_row(int output, float scale, float* to) const = 0;

  // All but the operand and the result.
  virtual LinearJob job() const;

  // Where these output panels lie.
  virtual Streams streams(int first_panel, int end_panel) const = 0;

  const LinearKernels& kernels;
  const Format format;
  const Epilogue epilogue;
  const int inputs, outputs, parts;  // one part, or gate and up
  const int padded_inputs, output_panels;

 protected:
  struct Shape {
    int inputs, outputs, parts;
  };

  // `bias` is empty, or each part's in turn.
  Weights(Machine&, Format, Shape, int operand_inputs, std::span<const float> bias, Epilogue);

  int packed_column(int part, int output) const;

  // Whether packing it is worth waking threads for.
  bool is_large() const { return size_t(inputs) * outputs >= 1 << 17; }

 private:
  std::vector<float> bias_;
};

class DenseWeights : public Weights {
 public:
  DenseWeights(Machine&, Format, std::span<const DenseMatrix> parts, std::span<const float> bias,
               Epilogue);

  // Apart from the constructor, so that it can run without the GIL.
  void fill(std::span<const DenseMatrix> parts, ThreadPool&);

  void read_row(int output, float scale, float* to) const override;
  LinearJob job() const override;
  Streams streams(int first_panel, int end_panel) const override;

 private:
  template <class Element>
  Element* column_start(int column) const;

  // Calls visit(input, how many elements it lies from the start of its column).
  template <class Visit>
  void for_inputs(Visit visit) const;

  template <class Source>
  void fill_column(const Source* row, int column);
  void fill_mxfp4_column(const char* row, int column);

  const size_t panel_bytes, stream_bytes;  // a panel takes `panel_bytes` of each stream
  Memory panels_;
  std::vector<float> scales_;
};

}  // namespace headrace
