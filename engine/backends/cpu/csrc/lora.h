// LoRA adapters: y += scale * B (A x) for each row, with the A and B of that row's slot.
//
// A x is a phase before the linear. B's product joins each of the linear's own tasks, while its
// results are still in the first-level cache. Neither looks at the layout of the linear's weights.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "weights.h"

namespace headrace {

struct LowRank {
  DenseMatrix a, b;  // [rank][inputs] and [the part's outputs][rank]
  float scale;
};

// Which rows of the running step use which slot. All of a model's linears share one.
class LoraBank {
 public:
  struct Group {
    int slot;
    std::span<const int> rows;  // rising
  };

  LoraBank(const Machine&, Format, int slots);
  LoraBank(const LoraBank&) = delete;

  // Each row's slot, or -1. With no rows, no adapter is used.
  void select(std::span<const int32_t> slots);

  const LoraKernels& kernels;
  const Format format;
  std::vector<Arena> arenas;  // one for each slot, so that its pages go with its adapter
  size_t rows = 0;
  std::vector<Group> groups;  // one for each slot in use
  std::vector<Group> pieces;  // the same, cut to the size of a task

 private:
  std::vector<int> sorted_;
};

// One linear's share of the adapter in each slot.
class LoraSlots {
 public:
  LoraSlots(std::shared_ptr<LoraBank>, int inputs, std::vector<int> widths, bool gated);

  // One for each of the widths.
  void load(int slot, std::span<const std::optional<LowRank>> parts);

  bool in_use() const { return !bank->groups.empty(); }
  bool fits(int inputs, int outputs, bool gated) const;

  // Floats in a row of A x.
  int rank_width() const { return rank_width_; }

  int64_t shrink_tasks() const { return int64_t(bank->pieces.size()) * shrink_tasks_of_piece(); }
  void shrink(int64_t task, Rows x, Rows ranks) const;

  // One task of the linear, with the adapters. `gates` has room for two panels of these rows.
  void multiply(const LinearKernels&, LinearJob, int panel, int first_row, int rows, Rows ranks,
                float* gates) const;

  const std::shared_ptr<LoraBank> bank;

 private:
  // A matrix as strips. Its lanes before its first output, and after its last, hold zeros.
  struct Strips {
    size_t offset = 0, bytes_of_each = 0;
    int first_input = 0, inputs = 0;
    int first_column = 0, end_column = 0;  // the first is that of a whole vector
    int half = 0;
    float scale = 1;
  };

  struct Packed {
    Memory weights;
    Strips a;  // of all parts side by side, so that two of rank 8 share a vector of 16
    std::vector<Strips> b;
  };

  // Their share of these columns, if they have any.
  void multiply_strips(const Packed&, const Strips&, int column, int end_column, Rows x, Rows y,
                       std::span<const int> rows) const;

  int shrink_tasks_of_piece() const;

  // Adds to these rows and columns of y. A gated linear's gate is half 0, and its up is half 1.
  void expand(int half, int first_row, int rows, int column, int end_column, Rows ranks,
              Rows y) const;

  const int inputs_;
  const std::vector<int> widths_;
  const bool gated_;
  std::vector<Packed> slots_;
  int rank_width_ = 0;
};

}  // namespace headrace
