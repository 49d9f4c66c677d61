// A list of operations on numbered values, recorded once and run for any number of tokens.
//
// A value is float32 [T, width]. An eager operation is a program with one entry.
#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "batch.h"
#include "delta.h"
#include "lora.h"
#include "weights.h"

namespace headrace {

struct Norm {
  std::vector<float> weight;
  float eps;
};

struct Rope {
  std::vector<double> frequencies;
  double scale;

  bool operator==(const Rope&) const = default;
};

struct Attention {
  int heads, kv_heads, head_dim;
  float scale;
  int window;
  std::optional<Rope> rope;
  std::optional<Norm> query_norm, key_norm;
  std::vector<float> learned_sinks;  // one for each head, or none
};

// All of a layer's experts have one shape and format.
struct Experts {
  using Each = std::vector<std::shared_ptr<const Weights>>;

  std::shared_ptr<const Weights> router;
  Each gate_up, down;
  int chosen;
  bool renormalize;
};

using Lora = std::shared_ptr<const LoraSlots>;  // null: the linear takes no adapters

struct NormOp {
  int x, y;
  Norm norm;
  bool add;
};

struct LinearOp {
  int x, y;
  std::shared_ptr<const Weights> weights;
  bool add;
  Lora lora;
};

struct AttendOp {
  int x, y;
  Attention attention;
  std::shared_ptr<const Cache> cache;
  LayerView layer;
  int group;
  int rope;  // index into Program::ropes, or -1
};

// Adds to y.
struct ExpertsOp {
  int x, y;
  Experts experts;
};

using Op = std::variant<NormOp, LinearOp, AttendOp, DeltaOp, GateOp, ExpertsOp>;

struct Matrix {
  float* data;
  size_t rows, width;
};

// Each method that records returns the number of the value that it makes.
class Program {
 public:
  explicit Program(std::shared_ptr<Machine> machine) : machine(std::move(machine)) {}

  int input(int width);
  int norm(int x, Norm);
  int linear(int x, std::shared_ptr<const Weights>, Lora);
  void add_linear(int x, std::shared_ptr<const Weights>, int residual, std::optional<Norm> branch,
                  Lora);
  void add_experts(int x, Experts, int residual);
  int attend(int qkv, Attention, std::shared_ptr<const Cache>, int layer, int group);
  int gated_delta(int x, GatedDelta, States);
  int sigmoid_gate(int x, int gates);  // in place

  // Ends the recording, and gives each value between the inputs and `result` a place.
  void finish(int result);

  // `arrays` holds each input and then the result. `batches` may be empty if nothing attends.
  void run(const std::vector<Matrix>& arrays, const Batches& batches) const;

  int width(int value) const;

  struct Value {
    int width;
    int array = -1;     // which of the caller's arrays holds it; otherwise, in scratch:
    size_t offset = 0;  // floats for each token that lie before it
    size_t stride = 0;
  };

  const std::shared_ptr<Machine> machine;
  std::vector<Op> ops;
  std::vector<Value> values;
  std::vector<Rope> ropes;
  size_t scratch_width = 0;

 private:
  int make_value(int width);
  void check_operand(int x, const Weights&, const Lora& = {}) const;

  int inputs_ = 0, result_ = -1;
};

}  // namespace headrace
