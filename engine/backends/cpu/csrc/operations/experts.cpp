// A mixture of experts. The tokens' rows are sorted by expert, so that each weight is read once.
#include <cmath>

#include "../check.h"
#include "../operations.h"
#include "operand.h"

namespace headrace::operations {
namespace {

struct Choice {
  int expert;
  float weight;
  int row;  // among the sorted rows
};

// Consecutive sorted rows of one expert.
struct Block {
  int expert, first, rows;
};

size_t result_stride(const Weights& weights) {
  return spread_stride(weights.outputs * sizeof(float));
}

class MixExperts : public Operation {
 public:
  MixExperts(Experts experts, int chosen)
      : experts_(std::move(experts)),
        up_(*experts_.up),
        down_(*experts_.down),
        chosen_(chosen),
        packed_rows_(
            std::max(up_[0].kernels.layout.packed_rows, down_[0].kernels.layout.packed_rows)) {}

  void plan(Replay& replay) override {
    const size_t sorted = size_t(replay.rows) * chosen_;
    const size_t padded = sorted + std::min(sorted, up_.each.size()) * (packed_rows_ - 1);
    require(padded <= INT32_MAX, "too many tokens for these experts");
    // The two linears use these in turn: each operand and result is used up before the next.
    operand_ =
        replay.reserve(std::max(gathered_stride(up_[0]), gathered_stride(down_[0])) * padded);
    results_ = replay.reserve(std::max(result_stride(up_[0]), result_stride(down_[0])) * padded);
    choices_ = replay.reserve(sorted * sizeof(Choice));
    blocks_ = replay.reserve(sorted * sizeof(Block));
    replay.reserve_for_each_thread(up_.each.size() * sizeof(int));
    replay.add_work(sorted * down_[0].inputs * down_[0].outputs);
  }

  void run(Thread& thread) override {
    thread.phase(kConvertStage, 1, [&](int) { sort(thread); });
    gather_inputs(thread);
    multiply(thread, up_);
    gather_inner(thread);
    multiply(thread, down_);
    // In the order of the token's own choices, which no other token can change.
    const Rows outer = results_of(thread, down_), y = thread.rows_of(result);
    const int width = down_[0].outputs;
    thread.each_row(kNormStage, [&](int row) {
      if (!adds) std::fill_n(row_of(y, row), width, 0.0f);
      for (const Choice& choice : choices_of(thread, row))
        thread.kernels.add_scaled(row_of(outer, choice.row), width, choice.weight, row_of(y, row));
    });
  }

 private:
  std::span<Choice> choices_of(const Thread& thread, int row, int rows = 1) const {
    return {thread.shared<Choice>(choices_) + size_t(row) * chosen_, size_t(rows) * chosen_};
  }

  Rows results_of(const Thread& thread, const WeightList& weights) const {
    return {thread.shared<float>(results_), ptrdiff_t(result_stride(weights[0]) / sizeof(float))};
  }

  // Gives every choice its row, and cuts each expert's rows into blocks.
  void sort(const Thread& thread) {
    const std::span next_row(thread.own<int>(), up_.each.size());  // of each expert
    std::ranges::fill(next_row, 0);
    const Rows routes = thread.rows_of(operands[1]);
    for (int row = 0; row < thread.replay.rows; row++) {
      const float* route = row_of(routes, row);
      for (Choice& choice : choices_of(thread, row)) {
        const bool exists = *route >= 0 && *route < float(next_row.size());
        choice = exists ? Choice{int(*route), route[chosen_]} : Choice{0, NAN};
        next_row[choice.expert]++, route++;
      }
    }
    const int height =
        up_[0].kernels.layout.tile_rows * tiles_in_block(up_[0], gathered_stride(up_[0]));
    block_count_ = 0;
    for (int expert = 0, row = 0; expert < int(next_row.size()); expert++) {
      int left = std::exchange(next_row[expert], row);
      for (int parts = ceil_div(left, height); parts > 0; parts--) {
        const int room = int(round_up(left / parts, packed_rows_)), rows = std::min(room, left);
        thread.shared<Block>(blocks_)[block_count_++] = {expert, row, rows};
        row += room, left -= rows;
      }
    }
    for (Choice& choice : choices_of(thread, 0, thread.replay.rows))
      choice.row = next_row[choice.expert]++;
  }

  void gather_inputs(Thread& thread) const {
    const Rows x = thread.rows_of(operands[0]);
    const size_t stride = gathered_stride(up_[0]);
    thread.each_row(kConvertStage, [&](int row) {
      const char* common = nullptr;  // the row, converted with its inputs in their own order
      for (const Choice& choice : choices_of(thread, row)) {
        const Weights& own = up_[choice.expert];
        char* operand = thread.shared(operand_) + row_offset(own, stride, choice.row);
        if (common && !own.reorders() && own.kernels.layout.packed_rows == 1)
          std::memcpy(operand, common, stride);
        else
          gather(own, row_of(x, row), operand);
        if (!own.reorders()) common = operand;
      }
    });
  }

  void gather_inner(Thread& thread) const {
    const Rows inner = results_of(thread, up_);
    const size_t stride = gathered_stride(down_[0]);
    thread.phase(kConvertStage, block_count_, [&](int index) {
      const Block& block = thread.shared<Block>(blocks_)[index];
      for (int row = block.first; row < block.first + block.rows; row++) {
        float* x = row_of(inner, row);
        if (experts_.ungated) thread.kernels.activate(*experts_.ungated, x, up_[0].outputs, x);
        const Weights& own = down_[block.expert];
        gather(own, x, thread.shared(operand_) + row_offset(own, stride, row));
      }
    });
  }

  void multiply(Thread& thread, const WeightList& each) const {
    const int panels = each[0].output_panels;
    const size_t stride = gathered_stride(each[0]);
    const Rows y = results_of(thread, each);
    thread.phase(kLinearStage, int64_t(block_count_) * panels, [&](int64_t task) {
      const Block& block = thread.shared<Block>(blocks_)[task / panels];
      const Weights& weights = each[block.expert];
      LinearJob job = weights.job();
      job.operand = thread.shared(operand_), job.operand_stride = stride, job.y = y;
      weights.kernels.multiply(job, int(task % panels), block.first, block.rows);
    });
  }

  const Experts experts_;
  const WeightList &up_, &down_;
  const int chosen_;
  const int packed_rows_;  // every block starts at a multiple of this
  size_t operand_, results_, choices_, blocks_;  // in scratch
  int block_count_;  // not in scratch: a late thread counts these tasks after others have moved on
};

}  // namespace

int mix_experts(Program& program, int x, int routes, Experts experts, int onto) {
  const Weights &up = (*experts.up)[0], &down = (*experts.down)[0];
  const int chosen = program.width(routes) / 2;
  require(program.width(x) == up.inputs, "the experts' input has the wrong width");
  require(experts.up->each.size() == experts.down->each.size() && up.outputs == down.inputs,
          "an expert has the wrong shape");
  require(program.width(routes) % 2 == 0, "the routes must have a weight for each expert");
  return program.append(std::make_unique<MixExperts>(std::move(experts), chosen), {x, routes},
                        down.outputs, onto);
}

}  // namespace headrace::operations
