// Linears: a phase that converts the rows, if the kernel needs that, and one that multiplies.
#include "../check.h"
#include "../operations.h"
#include "operand.h"

namespace headrace {

WeightList::WeightList(std::vector<SharedWeights> given) : each(std::move(given)) {
  require(!each.empty(), "there is no weight to pack");
  for (const SharedWeights& own : each)
    require(own && own->inputs == each[0]->inputs && own->outputs == each[0]->outputs &&
                own->padded_inputs == each[0]->padded_inputs && own->format == each[0]->format,
            "one of the weights has the wrong shape or format");
}

namespace operations {
namespace {

class Linear : public Operation {
 public:
  Linear(SharedWeights weights, Lora lora) : weights_(std::move(weights)), lora_(std::move(lora)) {}

  void plan(Replay& replay) override {
    const size_t rows = replay.rows;
    replay.will_read(*weights_);
    replay.add_work(rows * weights_->inputs * weights_->outputs);
    operand_ = replay.reserve(operand_stride(*weights_) * padded_rows(*weights_, rows));
    slices_ = slice_count(*weights_, replay.rows);
    if (slices_ > 1) {
      const size_t panels = size_t(weights_->parts) * weights_->output_panels;
      const size_t columns = panels * weights_->kernels.layout.columns;
      sums_ = replay.reserve(columns * padded_rows(*weights_, rows) * sizeof(float));
    }
    if (!adapted()) return;
    require(lora_->bank->rows == rows, "the adapters were selected for another batch");
    ranks_ = replay.reserve(lora_->rank_width() * rows * sizeof(float));
    replay.reserve_for_each_thread(2 * weights_->kernels.layout.columns * rows * sizeof(float));
  }

  void run(Thread& thread) override {
    const Weights& weights = *weights_;
    const LoraSlots* lora = adapted() ? lora_.get() : nullptr;
    const Rows x = thread.rows_of(operands[0]);
    const Rows ranks = lora ? Rows{thread.shared<float>(ranks_), lora->rank_width()} : Rows{};
    if (lora)
      thread.phase(kLinearStage, lora->shrink_tasks(),
                   [&](int64_t task) { lora->shrink(task, x, ranks); });

    LinearJob job = weights.job();
    job.y = thread.rows_of(result);
    if (adds) job.epilogue = kAdd;
    if (const size_t stride = operand_stride(weights)) {
      char* operand = thread.shared(operand_);
      thread.each_row(kConvertStage, [&](int row) {
        weights.prepare(row_of(x, row), operand + row_offset(weights, stride, row));
      });
      job.operand = operand, job.operand_stride = stride;
    } else {
      job.operand = reinterpret_cast<char*>(x.data), job.operand_stride = x.stride * sizeof(float);
    }

    thread.expect_next_weights();
    for (int slice = 0; slice < slices_; slice++) {
      if (slices_ > 1)
        job.slice = {slice_start(weights, slice, slices_), slice_start(weights, slice + 1, slices_),
                     thread.shared<float>(sums_),
                     ptrdiff_t(padded_rows(weights, thread.replay.rows))};
      multiply(thread, job, slice + 1 == slices_ ? lora : nullptr, ranks);
    }
  }

 private:
  void multiply(Thread& thread, const LinearJob& job, const LoraSlots* lora, Rows ranks) const {
    const Weights& weights = *weights_;
    const int all = thread.replay.rows, panels = weights.output_panels;
    const int height = block_height(weights, gathered_stride(weights) / slices_, all);
    thread.phase(kLinearStage, int64_t(ceil_div(all, height)) * panels, [&](int64_t task) {
      const int first = int(task / panels) * height;
      const int panel = int(task % panels), rows = std::min(height, all - first);
      if (!lora) return weights.kernels.multiply(job, panel, first, rows);
      lora->multiply(weights.kernels, job, panel, first, rows, ranks, thread.own<float>());
    });
  }

  bool adapted() const { return lora_ && lora_->in_use(); }

  const SharedWeights weights_;
  const Lora lora_;
  int slices_;
  size_t operand_, sums_, ranks_;  // in scratch
};

class GroupedLinear : public Operation {
 public:
  explicit GroupedLinear(std::shared_ptr<const WeightList> weights)
      : weights_(std::move(weights)),
        first_((*weights_)[0]),
        groups_(int(weights_->each.size())),
        stride_(gathered_stride(first_)) {}

  void plan(Replay& replay) override {
    const size_t rows = size_t(replay.rows) * groups_;
    replay.add_work(rows * first_.inputs * first_.outputs);
    operand_ = replay.reserve(stride_ * padded_rows(first_, replay.rows) * groups_);
  }

  void run(Thread& thread) override {
    const WeightList& weights = *weights_;
    const Rows x = thread.rows_of(operands[0]), y = thread.rows_of(result);
    const int all = thread.replay.rows, panels = first_.output_panels;
    const size_t group_bytes = stride_ * padded_rows(first_, all);
    const auto operand = [&](int group) { return thread.shared(operand_) + group * group_bytes; };
    thread.phase(kConvertStage, groups_, [&](int group) {
      for (int row = 0; row < all; row++)
        gather(weights[group], row_of(x, row) + group * first_.inputs,
               operand(group) + row_offset(first_, stride_, row));
    });
    const int height = block_height(first_, stride_, all), blocks = ceil_div(all, height);
    thread.phase(kLinearStage, int64_t(groups_) * blocks * panels, [&](int64_t task) {
      const int group = int(task / panels / blocks), first = int(task / panels % blocks) * height;
      LinearJob job = weights[group].job();
      job.operand = operand(group), job.operand_stride = stride_;
      job.y = {y.data + group * first_.outputs, y.stride};
      first_.kernels.multiply(job, int(task % panels), first, std::min(height, all - first));
    });
  }

 private:
  const std::shared_ptr<const WeightList> weights_;
  const Weights& first_;
  const int groups_;
  const size_t stride_;
  size_t operand_;  // in scratch: [group][row]
};

}  // namespace

int linear(Program& program, int x, SharedWeights weights, Lora lora, int onto) {
  const bool gated = weights->epilogue != kStore;
  require(program.width(x) == weights->inputs, "the linear's input has the wrong width");
  require(!lora || lora->fits(weights->inputs, weights->outputs, gated),
          "the adapters' slots do not fit the linear");
  require(onto == kNoValue || !gated, "a gated linear cannot be added to the residual");
  return program.append(std::make_unique<Linear>(weights, lora), {x}, weights->outputs, onto);
}

int grouped_linear(Program& program, int x, std::shared_ptr<const WeightList> weights) {
  const int64_t groups = weights->each.size();
  const Weights& first = (*weights)[0];
  require(program.width(x) == groups * first.inputs, "the linear's input has the wrong width");
  return program.append(std::make_unique<GroupedLinear>(weights), {x}, groups * first.outputs);
}

}  // namespace operations
}  // namespace headrace
