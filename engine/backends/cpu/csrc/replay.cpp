#include "replay.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <tuple>
#include <utility>

#include "check.h"
#include "routing.h"
#include "team.h"

namespace headrace {
namespace {

constexpr size_t kRowBlockBytes = 256 << 10;  // of activations: half of a small L2 cache
constexpr int kFewestBlockTiles = 8;          // so that fetching a panel hides behind its use
constexpr size_t kExpectedBytes = 128 << 10;  // of the next weights, fetched while waiting
constexpr int kRowsPerTask = 4;               // of the light phases
constexpr size_t kParallelWork = 1 << 17;     // multiply-adds that are worth waking threads for

int ceil_div(int a, int b) { return (a + b - 1) / b; }

NormView view(const Norm& norm) { return {norm.weight.data(), norm.eps}; }
NormView view(const std::optional<Norm>& norm) { return norm ? view(*norm) : NormView{}; }

// 0 if the kernel reads float32 rows where they lie.
size_t operand_stride(const Weights& weights) {
  const PanelLayout& layout = weights.kernels.layout;
  if (layout.takes_floats && weights.inputs == weights.padded_inputs) return 0;
  return spread_stride(size_t(weights.padded_inputs) / layout.input_multiple *
                       layout.operand_bytes);
}

// The stride of a converted copy, which experts need even of float32 rows.
size_t gathered_stride(const Weights& weights) {
  const size_t converted = operand_stride(weights);
  return converted ? converted : spread_stride(weights.inputs * sizeof(float));
}

void gather(const Weights& weights, const float* x, char* operand) {
  if (operand_stride(weights)) return weights.prepare(x, operand);
  std::memcpy(operand, x, weights.inputs * sizeof(float));
}

// A block of rows stays in the L2 cache while the panels stream past it.
int tiles_in_block(const Weights& weights, size_t stride) {
  const int tile = weights.kernels.layout.tile_rows;
  return std::max<int>(kFewestBlockTiles, kRowBlockBytes / stride / tile);
}

class Replay {
 public:
  Replay(const Program& program, const std::vector<Matrix>& arrays, const Batches& batches)
      : program_(program),
        machine_(*program.machine),
        arrays_(arrays),
        batches_(batches),
        rows_(int(arrays[0].rows)) {
    for (const Op& op : program.ops) std::visit([&](const auto& o) { plan(o); }, op);
    size_t bytes = 0;
    const auto place = [&](size_t more) {
      return std::exchange(bytes, bytes + round_up(more, 4096));
    };
    const size_t values = place(program.scratch_width * rows_ * sizeof(float));
    const size_t operand = place(operand_bytes_);
    const size_t expert_results = place(expert_result_bytes_);
    const size_t mixed = place(mixed_bytes_);
    const size_t attention = place(attention_bytes_ * machine_.threads);
    const size_t turns = place(2 * program.ropes.size() * turn_floats_ * sizeof(float));
    const size_t ranks = place(rank_floats_ * rows_ * sizeof(float));
    const size_t gates = place(gate_floats_ * machine_.threads * sizeof(float));
    char* scratch = machine_.scratch.reserve(bytes);
    values_ = reinterpret_cast<float*>(scratch + values);
    operand_ = scratch + operand;
    ranks_ = {reinterpret_cast<float*>(scratch + ranks), ptrdiff_t(rank_floats_)};
    gates_ = reinterpret_cast<float*>(scratch + gates);
    expert_results_ = reinterpret_cast<float*>(scratch + expert_results);
    mixed_ = reinterpret_cast<float*>(scratch + mixed);
    attention_scratch_ = scratch + attention;
    turns_ = reinterpret_cast<float*>(scratch + turns);
  }

  void run() {
    lap_ = Clock::now();
    run_team(work_ < kParallelWork ? 1 : machine_.threads, [&](Worker& worker) {
      size_t next_linear = 0, mixture = 0;
      expect_weights(worker, next_linear);
      for (size_t rope = 0; rope < program_.ropes.size(); rope++) compute_turns(worker, rope);
      for (const Op& op : program_.ops) {
        if (const auto* norm = std::get_if<NormOp>(&op)) run(worker, *norm);
        if (const auto* linear = std::get_if<LinearOp>(&op)) run(worker, *linear, ++next_linear);
        if (const auto* attend = std::get_if<AttendOp>(&op)) run(worker, *attend);
        if (const auto* delta = std::get_if<DeltaOp>(&op)) run(worker, *delta);
        if (const auto* gate = std::get_if<GateOp>(&op)) run(worker, *gate);
        if (const auto* experts = std::get_if<ExpertsOp>(&op))
          run(worker, *experts, ++next_linear, block_counts_[mixture++]);
      }
    });
  }

 private:
  void plan(const NormOp& op) { work_ += rows_ * op.norm.weight.size(); }

  void plan(const LinearOp& op) {
    plan(*op.weights);
    if (!op.lora || !op.lora->in_use()) return;
    require(op.lora->bank->rows == size_t(rows_), "the adapters were selected for another batch");
    rank_floats_ = std::max<size_t>(rank_floats_, op.lora->rank_width());
    const size_t columns = op.weights->kernels.layout.columns;
    gate_floats_ = std::max(gate_floats_, 2 * columns * rows_);
  }

  void plan(const Weights& weights) {
    linears_.push_back(&weights);
    operand_bytes_ = std::max(operand_bytes_, operand_stride(weights) * rows_);
    work_ += size_t(rows_) * weights.inputs * weights.outputs;
  }

  void plan(const ExpertsOp& op) {
    const Experts& experts = op.experts;
    const size_t sorted = size_t(rows_) * experts.chosen;
    require(sorted <= INT32_MAX, "too many tokens for these experts");
    plan(*experts.router);
    for (const auto& weights : {experts.router, experts.gate_up[0], experts.down[0]}) {
      const size_t rows = weights == experts.router ? rows_ : sorted;
      operand_bytes_ = std::max(operand_bytes_, gathered_stride(*weights) * rows);
      expert_result_bytes_ =
          std::max(expert_result_bytes_, results_of(*weights).stride * sizeof(float) * rows);
    }
    work_ += sorted * experts.down[0]->inputs * experts.down[0]->outputs;
    routing_.reserve(rows_, experts.chosen, experts.router->outputs);
    block_counts_.push_back(0);
  }

  void plan(const AttendOp& op) {
    require(size_t(op.group) < batches_.size(), "the cache has no such layer");
    const Batch* batch = batches_[op.group];
    require(batch && batch->tokens.size() == size_t(rows_), "the batch does not match the tensor");
    const Attention& a = op.attention;
    const int group = a.heads / a.kv_heads;
    const auto [entry, fresh] = bundles_.try_emplace({op.cache.get(), op.group, a.heads});
    if (fresh) {
      batch->check_fits(*op.cache);
      entry->second = batch->bundle(group, a.kv_heads, machine_.threads);
      const size_t bytes =
          op.cache->kernels.scratch_bytes(entry->second.largest * group, op.layer.padded_dim);
      attention_bytes_ = std::max(attention_bytes_, round_up(bytes, 4096));
      for (const Token& token : batch->tokens)
        work_ += size_t(token.position - token.dropped) * a.heads * a.head_dim;
    }
    if (a.rope) turn_floats_ = std::max(turn_floats_, 2 * a.rope->frequencies.size() * rows_);
  }

  void plan(const DeltaOp& op) {
    require(!batches_.empty() && batches_[0] && batches_[0]->tokens.size() == size_t(rows_),
            "the batch does not match the tensor");
    batches_[0]->check_states(op.states.slots);
    mixed_bytes_ = std::max(mixed_bytes_, op.mixed_stride() * sizeof(float) * rows_);
    work_ += size_t(rows_) * op.delta.outputs() * op.delta.key_dim;
  }

  void plan(const GateOp& op) { work_ += size_t(rows_) * program_.width(op.y); }

  Rows rows_of(int number) const {
    const Program::Value& value = program_.values[number];
    if (value.array >= 0) return {arrays_[value.array].data, value.width};
    return {values_ + value.offset * rows_, ptrdiff_t(value.stride)};
  }

  template <class Task>
  void phase(Worker& worker, Stage stage, int64_t count, Task task) {
    worker.share(count, task);
    if (machine_.profiling && worker.index == 0) {
      const auto start = std::exchange(lap_, Clock::now());
      machine_.seconds[stage] += std::chrono::duration<double>(lap_ - start).count();
    }
  }

  template <class Task>
  void each_row(Worker& worker, Stage stage, Task task) {
    phase(worker, stage, ceil_div(rows_, kRowsPerTask), [&](int i) {
      for (int row = i * kRowsPerTask; row < std::min((i + 1) * kRowsPerTask, rows_); row++)
        task(row);
    });
  }

  void run(Worker& worker, const NormOp& op) {
    const Rows x = rows_of(op.x), y = rows_of(op.y);
    each_row(worker, kNormStage, [&](int row) {
      machine_.kernels.norm(x.data + row * x.stride, int(op.norm.weight.size()), view(op.norm),
                            op.add, y.data + row * y.stride);
    });
  }

  void run(Worker& worker, const LinearOp& op, size_t next_linear) {
    const LoraSlots* lora = op.lora && op.lora->in_use() ? op.lora.get() : nullptr;
    const Rows x = rows_of(op.x);
    if (lora)
      phase(worker, kLinearStage, lora->shrink_tasks(),
            [&](int64_t task) { lora->shrink(task, x, ranks_); });
    multiply(worker, *op.weights, x, rows_of(op.y), op.add, next_linear, lora);
  }

  void multiply(Worker& worker, const Weights& weights, Rows x, Rows y, bool add,
                size_t next_linear, const LoraSlots* lora = nullptr) {
    LinearJob job = weights.job();
    job.y = y;
    if (add) job.epilogue = kAdd;
    if (const size_t stride = operand_stride(weights)) {
      each_row(worker, kConvertStage,
               [&](int row) { weights.prepare(x.data + row * x.stride, operand_ + row * stride); });
      job.operand = operand_, job.operand_stride = stride;
    } else {
      job.operand = reinterpret_cast<char*>(x.data), job.operand_stride = x.stride * sizeof(float);
    }

    const int tile = weights.kernels.layout.tile_rows, panels = weights.output_panels;
    const int tiles = ceil_div(rows_, tile);
    const int fitting = tiles_in_block(weights, job.operand_stride);
    const int height = tile * ceil_div(tiles, ceil_div(tiles, fitting));
    expect_weights(worker, next_linear);
    phase(worker, kLinearStage, int64_t(ceil_div(rows_, height)) * panels, [&](int64_t task) {
      const int first = int(task / panels) * height;
      const int panel = int(task % panels), rows = std::min(height, rows_ - first);
      if (!lora) return weights.kernels.multiply(job, panel, first, rows);
      lora->multiply(weights.kernels, job, panel, first, rows, ranks_,
                     gates_ + worker.index * gate_floats_);
    });
  }

  // The router and the two linears write here in turn: each result is used up before the next.
  Rows results_of(const Weights& weights) const {
    const size_t stride = spread_stride(weights.outputs * sizeof(float));
    return {expert_results_, ptrdiff_t(stride / sizeof(float))};
  }

  // A late thread still counts every phase's tasks, so each mixture keeps its own `blocks`.
  void run(Worker& worker, const ExpertsOp& op, size_t next_linear, int& blocks) {
    const Experts& experts = op.experts;
    const Weights &router = *experts.router, &gate_up = *experts.gate_up[0];
    const Weights& down = *experts.down[0];
    const Rows x = rows_of(op.x), y = rows_of(op.y), logits = results_of(router);
    const Rows inner = results_of(gate_up), outer = results_of(down);
    const size_t x_stride = gathered_stride(gate_up), inner_stride = gathered_stride(down);
    const int chosen = experts.chosen;

    multiply(worker, router, x, logits, false, next_linear);
    each_row(worker, kConvertStage, [&](int row) {
      const std::span own(logits.data + row * logits.stride, router.outputs);
      routing_.route(row, own, chosen, experts.renormalize);
    });
    phase(worker, kConvertStage, 1, [&](int) {
      const int tile = gate_up.kernels.layout.tile_rows;
      blocks = routing_.sort(rows_, chosen, tile * tiles_in_block(gate_up, x_stride));
    });
    each_row(worker, kConvertStage, [&](int row) {
      const auto choices = routing_.choices(row, chosen);
      const char* common = nullptr;  // the row, converted with its inputs in their own order
      for (const auto& choice : choices) {
        const Weights& own = *experts.gate_up[choice.expert];
        char* operand = operand_ + choice.row * x_stride;
        if (common && !own.reorders())
          std::memcpy(operand, common, x_stride);
        else
          gather(own, x.data + row * x.stride, operand);
        if (!own.reorders()) common = operand;
      }
    });
    multiply_blocks(worker, experts.gate_up, blocks);
    phase(worker, kConvertStage, blocks, [&](int index) {
      const Routing::Block& block = routing_.block(index);
      for (int row = block.first; row < block.first + block.rows; row++)
        gather(*experts.down[block.expert], inner.data + row * inner.stride,
               operand_ + row * inner_stride);
    });
    multiply_blocks(worker, experts.down, blocks);
    // In the order of the token's own choices, which no other token can change.
    each_row(worker, kNormStage, [&](int row) {
      for (const auto& choice : routing_.choices(row, chosen))
        machine_.kernels.add_scaled(outer.data + choice.row * outer.stride, down.outputs,
                                    choice.weight, y.data + row * y.stride);
    });
  }

  void multiply_blocks(Worker& worker, const Experts::Each& each, int blocks) {
    const int panels = each[0]->output_panels;
    const size_t stride = gathered_stride(*each[0]);
    const Rows y = results_of(*each[0]);
    phase(worker, kLinearStage, int64_t(blocks) * panels, [&](int64_t task) {
      const Routing::Block& block = routing_.block(int(task / panels));
      const Weights& weights = *each[block.expert];
      LinearJob job = weights.job();
      job.operand = operand_, job.operand_stride = stride, job.y = y;
      weights.kernels.multiply(job, int(task % panels), block.first, block.rows);
    });
  }

  void expect_weights(Worker& worker, size_t linear) const {
    if (linear == linears_.size()) return;
    const Weights& weights = *linears_[linear];
    const Streams own =
        weights.streams(worker.share_start(weights.output_panels, worker.index),
                        worker.share_start(weights.output_panels, worker.index + 1));
    if (!own.bytes) return;
    worker.expect(own.start, std::min(kExpectedBytes / own.count, own.bytes), own.count,
                  own.stride);
  }

  float* turns(int rope, bool for_sinks) const {
    return turns_ + (2 * rope + for_sinks) * turn_floats_;
  }

  void compute_turns(Worker& worker, int index) {
    const Rope& rope = program_.ropes[index];
    const size_t pairs = rope.frequencies.size();
    const auto write = [&](int position, float* to) {
      for (size_t i = 0; i < pairs; i++) {
        const double angle = position * rope.frequencies[i];
        to[i] = float(std::cos(angle) * rope.scale);
        to[pairs + i] = float(std::sin(angle) * rope.scale);
      }
    };
    each_row(worker, kStoreStage, [&](int row) {
      const Token& token = batches_[0]->tokens[row];
      write(token.position, turns(index, false) + 2 * pairs * row);
      if (token.sinks) write(token.sink_position, turns(index, true) + 2 * pairs * row);
    });
  }

  void run(Worker& worker, const AttendOp& op) {
    const Attention& a = op.attention;
    const AttentionKernels& kernels = op.cache->kernels;
    const std::vector<float>& sinks = a.learned_sinks;
    const AttentionJob job{.heads = a.heads,
                           .kv_heads = a.kv_heads,
                           .head_dim = a.head_dim,
                           .scale = a.scale,
                           .window = a.window,
                           .query_norm = view(a.query_norm),
                           .key_norm = view(a.key_norm),
                           .learned_sinks = sinks.empty() ? nullptr : sinks.data(),
                           .rotary = a.rope ? int(a.rope->frequencies.size()) : 0,
                           .turns = a.rope ? turns(op.rope, false) : nullptr,
                           .sink_turns = a.rope ? turns(op.rope, true) : nullptr,
                           .tokens = batches_[op.group]->tokens.data(),
                           .layer = op.layer,
                           .qkv = rows_of(op.x),
                           .y = rows_of(op.y)};
    // Later tokens cost more, so they go first, and short tasks are left to even out the end.
    const Bundles& bundles = bundles_.find({op.cache.get(), op.group, a.heads})->second;
    const int64_t count = bundles.starts.size() - 1, tasks = count * a.kv_heads;
    const auto task = [&](int64_t i) {
      const int* start = &bundles.starts[count - 1 - i % count];
      return AttentionTask{&bundles.tokens[*start], start[1] - start[0], int(i / count)};
    };
    const int64_t own = worker.share_start(tasks, worker.index);
    const int64_t own_end = worker.share_start(tasks, worker.index + 1);
    if (own < own_end) kernels.prefetch(job, task(own));
    each_row(worker, kStoreStage, [&](int row) { kernels.store(job, row); });
    phase(worker, kAttendStage, tasks, [&](int64_t i) {
      const bool last = i + 1 == own_end || i + 1 == tasks;
      kernels.attend(job, task(i), last ? AttentionTask{} : task(i + 1),
                     attention_scratch_ + worker.index * attention_bytes_);
    });
  }

  void run(Worker& worker, const DeltaOp& op) {
    const Batch& batch = *batches_[0];
    const DeltaKernels& kernels = machine_.kernels.delta;
    const DeltaJob job = op.job(batch, rows_of(op.x), mixed_, rows_of(op.y));
    const int64_t sequences = batch.recurrences.size();
    const int strips = ceil_div(job.value_dim, kernels.strip_columns);
    each_row(worker, kRecurStage,
             [&](int row) { kernels.convolve(job, batch.recurrence_of(row), row); });
    // By head first, so that each thread's share has a part of every long chunk.
    phase(worker, kRecurStage, job.value_heads * sequences * strips, [&](int64_t task) {
      const int64_t matrix = task / strips;
      kernels.recur(job, batch.recurrences[matrix % sequences], int(matrix / sequences),
                    int(task % strips));
    });
    each_row(worker, kRecurStage,
             [&](int row) { kernels.conclude(job, batch.recurrence_of(row), row); });
  }

  void run(Worker& worker, const GateOp& op) {
    const Rows gates = rows_of(op.x), y = rows_of(op.y);
    each_row(worker, kNormStage, [&](int row) {
      machine_.kernels.sigmoid_gate(gates.data + row * gates.stride, program_.width(op.x) == 1,
                                    program_.width(op.y), y.data + row * y.stride);
    });
  }

  const Program& program_;
  Machine& machine_;
  const std::vector<Matrix>& arrays_;
  const Batches& batches_;
  const int rows_;

  std::vector<const Weights*> linears_;
  std::map<std::tuple<const Cache*, int, int>, Bundles> bundles_;  // by cache group and heads
  size_t work_ = 0, operand_bytes_ = 0, attention_bytes_ = 0, turn_floats_ = 0;
  size_t expert_result_bytes_ = 0, mixed_bytes_ = 0;
  size_t rank_floats_ = 0, gate_floats_ = 0;  // for adapters: of each row, and of each thread
  Rows ranks_;
  float* gates_;
  Routing routing_;
  std::vector<int> block_counts_;  // of each mixture of experts
  float *values_, *turns_, *mixed_, *expert_results_ = nullptr;
  char *operand_, *attention_scratch_;
  alignas(kCacheLine) Clock::time_point lap_;
};

}  // namespace

void replay(const Program& program, const std::vector<Matrix>& arrays, const Batches& batches) {
  const std::lock_guard lock(program.machine->running);
  Replay(program, arrays, batches).run();
}

}  // namespace headrace
