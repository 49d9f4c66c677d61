#include "program.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "check.h"
#include "replay.h"

namespace headrace {

int Program::width(int value) const {
  require(value >= 0 && size_t(value) < values.size(), "the program has no such value");
  return values[value].width;
}

int Program::make_value(int width) {
  require(result_ < 0, "the program is finished");
  require(width > 0, "a tensor needs at least one column");
  values.push_back({width});
  return int(values.size()) - 1;
}

int Program::input(int width) {
  const int value = make_value(width);
  values[value].array = inputs_++;
  return value;
}

int Program::norm(int x, Norm norm) {
  require(norm.weight.size() == size_t(width(x)), "the norm's weight does not fit its input");
  const int y = make_value(width(x));
  ops.push_back(NormOp{x, y, std::move(norm), false});
  return y;
}

void Program::check_operand(int x, const Weights& weights, const Lora& lora) const {
  require(width(x) == weights.inputs, "the linear's input has the wrong width");
  require(!lora || lora->fits(weights.inputs, weights.outputs, weights.epilogue != kStore),
          "the adapters' slots do not fit the linear");
}

int Program::linear(int x, std::shared_ptr<const Weights> weights, Lora lora) {
  check_operand(x, *weights, lora);
  const int y = make_value(weights->outputs);
  ops.push_back(LinearOp{x, y, std::move(weights), false, std::move(lora)});
  return y;
}

void Program::add_linear(int x, std::shared_ptr<const Weights> weights, int residual,
                         std::optional<Norm> branch, Lora lora) {
  check_operand(x, *weights, lora);
  require(result_ < 0, "the program is finished");
  require(width(residual) == weights->outputs, "the residual has the wrong width");
  require(weights->epilogue == kStore, "a gated linear cannot be added to the residual");
  require(x != residual, "a linear cannot be added to its own input");
  if (!branch) return ops.push_back(LinearOp{x, residual, std::move(weights), true, lora});
  require(branch->weight.size() == size_t(width(residual)),
          "the norm's weight does not fit its input");
  const int projected = linear(x, std::move(weights), std::move(lora));
  ops.push_back(NormOp{projected, residual, std::move(*branch), true});
}

void Program::add_experts(int x, Experts experts, int residual) {
  const size_t count = experts.router->outputs;
  check_operand(x, *experts.router);
  require(result_ < 0, "the program is finished");
  require(experts.gate_up.size() == count && experts.down.size() == count,
          "the router must have one output for each expert");
  require(experts.chosen > 0 && size_t(experts.chosen) <= count,
          "a token must choose from one to all of the experts");
  const Weights& first = *experts.gate_up[0];
  const auto fits = [&](const Experts::Each& each, size_t i, int inputs, int outputs) {
    return each[i]->inputs == inputs && each[i]->outputs == outputs &&
           each[i]->padded_inputs == each[0]->padded_inputs && each[i]->format == each[0]->format;
  };
  for (size_t i = 0; i < count; i++)
    require(fits(experts.gate_up, i, width(x), first.outputs) &&
                fits(experts.down, i, first.outputs, width(residual)),
            "an expert has the wrong shape or format");
  ops.push_back(ExpertsOp{x, residual, std::move(experts)});
}

int Program::attend(int qkv, Attention a, std::shared_ptr<const Cache> cache, int layer,
                    int group) {
  require(a.kv_heads == cache->kv_heads && a.head_dim == cache->head_dim,
          "the attention's heads are not the cache's");
  require(a.heads > 0 && a.kv_heads > 0 && a.heads % a.kv_heads == 0,
          "the query heads must be a multiple of the KV heads");
  require(width(qkv) == (int64_t(a.heads) + 2 * a.kv_heads) * a.head_dim,
          "qkv has the wrong width");
  require(a.window >= 0, "a window cannot be negative");
  for (const auto* norm : {&a.query_norm, &a.key_norm})
    require(!*norm || (*norm)->weight.size() == size_t(a.head_dim),
            "a head's norm has the wrong size");
  require(a.learned_sinks.empty() || a.learned_sinks.size() == size_t(a.heads),
          "there must be one learned sink for each head");
  int rope = -1;
  if (a.rope) {
    require(2 * a.rope->frequencies.size() <= size_t(a.head_dim),
            "the rotation is wider than a head");
    rope = int(std::ranges::find(ropes, *a.rope) - ropes.begin());
    if (size_t(rope) == ropes.size()) ropes.push_back(*a.rope);
  }
  const LayerView view = cache->layer(layer);
  const int y = make_value(a.heads * a.head_dim);
  ops.push_back(AttendOp{qkv, y, std::move(a), std::move(cache), view, group, rope});
  return y;
}

int Program::gated_delta(int x, GatedDelta delta, States states) {
  DeltaOp op{x, -1, std::move(delta), states};
  op.check(width(x));
  op.y = make_value(op.delta.outputs());
  ops.push_back(op);
  return op.y;
}

int Program::sigmoid_gate(int x, int gates) {
  require(result_ < 0, "the program is finished");
  require(x != gates && (width(gates) == width(x) || width(gates) == 1),
          "there must be one gate for each column, or one for all");
  ops.push_back(GateOp{gates, x});
  return x;
}

void Program::finish(int result) {
  require(result_ < 0 && width(result) > 0, "the program is finished");
  result_ = result;
  if (values[result].array < 0) values[result].array = inputs_;

  const auto ends = [](const Op& op) {
    return std::visit([](const auto& o) { return std::array{o.x, o.y}; }, op);
  };
  std::vector<size_t> last_use(values.size());
  for (size_t i = 0; i < ops.size(); i++)
    for (const int value : ends(ops[i])) last_use[value] = i;

  // A dead value's place goes to the next of its width, so every layer works in the same memory.
  std::map<size_t, std::vector<size_t>> vacant;
  for (size_t i = 0; i < ops.size(); i++) {
    Value& made = values[ends(ops[i])[1]];
    if (made.array < 0 && !made.stride) {
      made.stride = spread_stride(made.width * sizeof(float)) / sizeof(float);
      auto& places = vacant[made.stride];
      if (places.empty())
        places.push_back(std::exchange(scratch_width, scratch_width + made.stride));
      made.offset = places.back();
      places.pop_back();
    }
    for (const int value : ends(ops[i]))
      if (values[value].array < 0 && last_use[value] == i)
        vacant[values[value].stride].push_back(values[value].offset);
  }
}

void Program::run(const std::vector<Matrix>& arrays, const Batches& batches) const {
  require(result_ >= 0, "the program is not finished");
  require(arrays.size() == size_t(inputs_) + 1, "the program takes its inputs and then its result");
  const Matrix& result = arrays.back();
  require(result.width == size_t(width(result_)) && result.rows <= INT32_MAX,
          "the result has the wrong shape");
  for (const Value& value : values)
    require(value.array < 0 || (arrays[value.array].rows == result.rows &&
                                arrays[value.array].width == size_t(value.width)),
            "a tensor has the wrong shape");
  if (result.rows == 0) return;
  replay(*this, arrays, batches);
  if (const Matrix& held = arrays[values[result_].array]; &held != &result)
    std::memmove(result.data, held.data, result.rows * result.width * sizeof(float));
}

}  // namespace headrace
