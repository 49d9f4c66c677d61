// Operations that take each sequence's state through its tokens.
#include "../check.h"
#include "../operations.h"
#include "../replay.h"

namespace headrace::operations {
namespace {

constexpr int kTaskChannels = 512;  // of a convolution

void check_sizes(std::initializer_list<int> sizes) {
  for (const int size : sizes)
    require(size > 0 && size <= 1 << 12, "a recurrent layer's sizes must be from 1 to 4096");
}

// Returns the floats of its state.
size_t check_convolution(const Convolution& convolution, size_t channels) {
  require(convolution.taps >= 2 && convolution.taps <= kMostTaps,
          "a convolution must have from 2 to 16 taps");
  require(convolution.weight.size() == convolution.taps * channels &&
              (convolution.bias.empty() || convolution.bias.size() == channels),
          "the convolution's weight does not fit its input");
  return (convolution.taps - 1) * channels;
}

ConvolutionJob convolution_job(const Convolution& convolution, StateView history, Rows x, Rows y) {
  return {.taps = convolution.taps,
          .channels = int(convolution.weight.size() / convolution.taps),
          .weight = convolution.weight.data(),
          .bias = convolution.bias.empty() ? nullptr : convolution.bias.data(),
          .silu = convolution.silu,
          .history = history,
          .x = x,
          .y = y};
}

class Recurrent : public Operation {
 public:
  Recurrent(Matrix states, size_t state_size) : states_(states), state_size_(state_size) {
    require(states.width >= state_size, "the states are too small for the layer");
  }

  void plan(Replay& replay) override {
    batch_ = &replay.batch();
    batch_->check_states(states_.rows);
    replay.add_work(replay.rows * state_size_);
  }

 protected:
  StateView states(size_t offset = 0) const {
    return {{states_.data + offset, states_.stride}, batch_->saves.data()};
  }

  // Calls task(sequence, head, strip): by head first, so that each thread's share has a part of
  // every long chunk.
  template <class Task>
  void each_strip(Thread& thread, int heads, int strips, Task task) const {
    const int64_t sequences = batch_->recurrences.size();
    thread.phase(kRecurStage, heads * sequences * strips, [&](int64_t i) {
      const int64_t matrix = i / strips;
      task(batch_->recurrences[matrix % sequences], int(matrix / sequences), int(i % strips));
    });
  }

  const Batch* batch_;

 private:
  const Matrix states_;
  const size_t state_size_;
};

class Convolve : public Recurrent {
 public:
  Convolve(Convolution convolution, Matrix states, size_t state_size, int task_channels)
      : Recurrent(states, state_size),
        convolution_(std::move(convolution)),
        task_channels_(task_channels) {}

  void run(Thread& thread) override {
    ConvolutionJob job = convolution_job(convolution_, states(), thread.rows_of(operands[0]),
                                         thread.rows_of(result));
    if (operands.size() > 1) job.dynamic = thread.rows_of(operands[1]);
    each_strip(thread, ceil_div(job.channels, task_channels_), 1,
               [&](const Recurrence& sequence, int part, int) {
                 const int first = part * task_channels_;
                 thread.kernels.recurrent.convolve(job, sequence, first,
                                                   std::min(task_channels_, job.channels - first));
               });
  }

 private:
  const Convolution convolution_;
  const int task_channels_;
};

class Scan : public Recurrent {
 public:
  Scan(SelectiveScan scan, Matrix states)
      : Recurrent(states, size_t(scan.heads) * scan.head_dim * scan.state_dim),
        scan_(std::move(scan)) {}

  void run(Thread& thread) override {
    const RecurrentKernels& kernels = thread.kernels.recurrent;
    const ScanJob job{.heads = scan_.heads,
                      .head_dim = scan_.head_dim,
                      .groups = scan_.groups,
                      .state_dim = scan_.state_dim,
                      .decay_rate = scan_.decay_rate.data(),
                      .step_bias = scan_.step_bias.data(),
                      .skip = scan_.skip.data(),
                      .least_step = scan_.least_step,
                      .most_step = scan_.most_step,
                      .states = states(),
                      .x = thread.rows_of(operands[0]),
                      .steps = thread.rows_of(operands[1]),
                      .y = thread.rows_of(result)};
    each_strip(thread, job.heads, ceil_div(job.head_dim, kernels.strip_columns),
               [&](const auto&... strip) { kernels.scan(job, strip...); });
  }

 private:
  const SelectiveScan scan_;
};

// A state is the heads' matrices, and then the convolution's history.
class Delta : public Recurrent {
 public:
  Delta(GatedDelta delta, Matrix states, int channels, size_t matrices, size_t history)
      : Recurrent(states, matrices + history),
        delta_(std::move(delta)),
        matrices_(matrices),
        mixed_stride_(spread_stride((channels + 2 * delta_.value_heads) * sizeof(float))) {}

  void plan(Replay& replay) override {
    Recurrent::plan(replay);
    mixed_ = replay.reserve(mixed_stride_ * replay.rows);
  }

  void run(Thread& thread) override {
    const RecurrentKernels& kernels = thread.kernels.recurrent;
    const Rows mixed{thread.shared<float>(mixed_), ptrdiff_t(mixed_stride_ / sizeof(float))};
    const DeltaJob job{.key_heads = delta_.key_heads,
                       .value_heads = delta_.value_heads,
                       .key_dim = delta_.key_dim,
                       .value_dim = delta_.value_dim,
                       .convolution = convolution_job(delta_.convolution, states(matrices_),
                                                      thread.rows_of(operands[0]), mixed),
                       .decay_rate = delta_.decay_rate.data(),
                       .step_bias = delta_.step_bias.data(),
                       .norm = delta_.norm.view(),
                       .gate = delta_.gate,
                       .states = states(),
                       .y = thread.rows_of(result)};
    thread.each_row(kRecurStage,
                    [&](int row) { kernels.delta.prepare(job, batch_->recurrence_of(row), row); });
    each_strip(thread, job.value_heads, ceil_div(job.value_dim, kernels.strip_columns),
               [&](const auto&... strip) { kernels.delta.recur(job, strip...); });
    thread.each_row(kRecurStage,
                    [&](int row) { kernels.delta.conclude(job, batch_->recurrence_of(row), row); });
  }

 private:
  const GatedDelta delta_;
  const size_t matrices_, mixed_stride_;
  size_t mixed_;  // in scratch
};

}  // namespace

int convolve(Program& program, int x, int taps, Convolution convolution, Matrix states) {
  const int channels = program.width(x);
  const size_t history = check_convolution(convolution, channels);
  std::vector<int> operands{x};
  int task_channels = kTaskChannels;
  if (taps != kNoValue) {
    const int heads = program.width(taps) / convolution.taps;
    require(program.width(taps) % convolution.taps == 0 && channels % heads == 0,
            "the dynamic taps do not fit the convolution");
    operands.push_back(taps), task_channels = channels / heads;
  }
  auto convolve = std::make_unique<Convolve>(std::move(convolution), states, history, task_channels);
  return program.append(std::move(convolve), std::move(operands), channels);
}

int selective_scan(Program& program, int x, int steps, SelectiveScan scan, Matrix states) {
  check_sizes({scan.heads, scan.head_dim, scan.groups, scan.state_dim});
  const int outputs = scan.heads * scan.head_dim;
  require(scan.heads % scan.groups == 0, "the heads must be a multiple of the groups");
  require(program.width(x) == outputs + 2 * scan.groups * scan.state_dim &&
              program.width(steps) == scan.heads,
          "the scan's input has the wrong width");
  for (const auto* weight : {&scan.decay_rate, &scan.step_bias, &scan.skip})
    require(weight->size() == size_t(scan.heads), "a scan's weight has the wrong size");
  return program.append(std::make_unique<Scan>(std::move(scan), states), {x, steps}, outputs);
}

int gated_delta(Program& program, int x, GatedDelta delta, Matrix states) {
  check_sizes({delta.key_heads, delta.value_heads, delta.key_dim, delta.value_dim});
  const int heads = delta.value_heads, outputs = heads * delta.value_dim;
  const int channels = 2 * delta.key_heads * delta.key_dim + outputs;
  require(heads % delta.key_heads == 0, "the value heads must be a multiple of the key heads");
  require(program.width(x) == channels + outputs + 2 * heads,
          "the delta layer's input has the wrong width");
  require(delta.decay_rate.size() == size_t(heads) && delta.step_bias.size() == size_t(heads) &&
              delta.norm.weight.size() == size_t(delta.value_dim),
          "a delta layer's weight has the wrong size");
  const size_t matrices = size_t(outputs) * delta.key_dim;
  const size_t history = check_convolution(delta.convolution, channels);
  return program.append(
      std::make_unique<Delta>(std::move(delta), states, channels, matrices, history), {x}, outputs);
}

}  // namespace headrace::operations
