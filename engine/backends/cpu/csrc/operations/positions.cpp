// What depends on a token's rotary position.
#include <cmath>

#include "../check.h"
#include "../operations.h"
#include "../replay.h"

namespace headrace::operations {
namespace {

// Writes the rows of a `Turns`, which all layers that rotate alike then share.
class ComputeTurns : public Operation {
 public:
  ComputeTurns(std::vector<double> frequencies, double scale, std::vector<int> axes)
      : frequencies_(std::move(frequencies)), scale_(scale), axes_(std::move(axes)) {}

  void plan(Replay& replay) override { batch_ = &replay.batch(); }

  void run(Thread& thread) override {
    const Rows y = thread.rows_of(result);
    thread.each_row(kStoreStage, [&](int row) {
      const Token& token = batch_->tokens[row];
      const Batch::Offsets offsets = batch_->offsets_of(row);
      write(token.rotary, offsets, row_of(y, row));
      if (token.sinks)
        write(double(token.rotary) - (token.position - token.sink_position), offsets,
              row_of(y, row) + 2 * frequencies_.size());
    });
  }

 private:
  void write(double position, const Batch::Offsets& offsets, float* to) const {
    const size_t pairs = frequencies_.size();
    for (size_t i = 0; i < pairs; i++) {
      const double angle = (position + offsets[axes_[i]]) * frequencies_[i];
      to[i] = float(std::cos(angle) * scale_);
      to[pairs + i] = float(std::sin(angle) * scale_);
    }
  }

  const std::vector<double> frequencies_;
  const double scale_;
  const std::vector<int> axes_;
  const Batch* batch_;
};

class ScaleByPosition : public Operation {
 public:
  ScaleByPosition(int width, float beta, int period)
      : width_(width), beta_(beta), period_(period) {}

  void plan(Replay& replay) override {
    tokens_ = replay.batch().tokens.data();
    replay.add_work(size_t(replay.rows) * width_);
  }

  void run(Thread& thread) override {
    const Rows x = thread.rows_of(operands[0]), y = thread.rows_of(result);
    thread.each_row(kNormStage, [&](int row) {
      const float factor = 1 + beta_ * std::log1p(float(tokens_[row].rotary / period_));
      std::transform(row_of(x, row), row_of(x, row) + width_, row_of(y, row),
                     [factor](float v) { return v * factor; });
    });
  }

 private:
  const int width_;
  const float beta_;
  const int period_;
  const Token* tokens_;
};

class ClipHeads : public Operation {
 public:
  ClipHeads(int width, Clip clip) : width_(width), clip_(std::move(clip)) {}

  void plan(Replay& replay) override {
    tokens_ = replay.batch().tokens.data();
    replay.add_work(size_t(replay.rows) * width_);
  }

  void run(Thread& thread) override {
    const Rows x = thread.rows_of(operands[0]), y = thread.rows_of(result);
    const int size = width_ / clip_.heads;
    thread.each_row(kNormStage, [&](int row) {
      const float* from = row_of(x, row);
      float* to = row_of(y, row);
      if (!clip_.weight.empty()) {
        std::transform(from, from + width_, clip_.weight.data(), to, std::multiplies());
        from = to;
      }
      const float past_floor = std::max(1.0f, (tokens_[row].rotary + 1.0f) / clip_.floor);
      const float growth = 1 + clip_.alpha * std::log(past_floor);
      for (int at = 0; at < width_; at += size) {
        const float length = std::sqrt(thread.kernels.dot(from + at, from + at, size));
        const float factor = std::min(clip_.limit / (length + 1e-6f), 1.0f) * growth;
        std::transform(from + at, from + at + size, to + at, [=](float v) { return v * factor; });
      }
    });
  }

 private:
  const int width_;
  const Clip clip_;
  const Token* tokens_;
};

}  // namespace

int turns(Program& program, std::vector<double> frequencies, double scale, std::vector<int> axes) {
  require(axes.size() == frequencies.size(), "each frequency needs an axis");
  for (const int axis : axes) require(axis >= 0 && axis < 3, "there are only three axes");
  const size_t width = 4 * frequencies.size();
  auto turns = std::make_unique<ComputeTurns>(std::move(frequencies), scale, std::move(axes));
  return program.append(std::move(turns), {}, width);
}

int scale_by_position(Program& program, int x, float beta, int period) {
  require(period > 0, "the period must be positive");
  const int width = program.width(x);
  return program.append(std::make_unique<ScaleByPosition>(width, beta, period), {x}, width);
}

int clip(Program& program, int x, Clip clip) {
  const int width = program.width(x);
  require(clip.heads > 0 && width % clip.heads == 0 &&
              (clip.weight.empty() || clip.weight.size() == size_t(width)),
          "the clip does not fit its input");
  require(clip.floor > 0, "the floor must be positive");
  return program.append(std::make_unique<ClipHeads>(width, std::move(clip)), {x}, width);
}

}  // namespace headrace::operations
