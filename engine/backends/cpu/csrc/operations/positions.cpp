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
  ComputeTurns(std::vector<double> frequencies, double scale)
      : frequencies_(std::move(frequencies)), scale_(scale) {}

  void plan(Replay& replay) override { tokens_ = replay.batch().tokens.data(); }

  void run(Thread& thread) override {
    const Rows y = thread.rows_of(result);
    thread.each_row(kStoreStage, [&](int row) {
      const Token& token = tokens_[row];
      write(token.rotary, row_of(y, row));
      if (token.sinks)
        write(double(token.rotary) - (token.position - token.sink_position),
              row_of(y, row) + 2 * frequencies_.size());
    });
  }

 private:
  void write(double position, float* to) const {
    const size_t pairs = frequencies_.size();
    for (size_t i = 0; i < pairs; i++) {
      const double angle = position * frequencies_[i];
      to[i] = float(std::cos(angle) * scale_);
      to[pairs + i] = float(std::sin(angle) * scale_);
    }
  }

  const std::vector<double> frequencies_;
  const double scale_;
  const Token* tokens_;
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

}  // namespace

int turns(Program& program, std::vector<double> frequencies, double scale) {
  const size_t width = 4 * frequencies.size();
  return program.append(std::make_unique<ComputeTurns>(std::move(frequencies), scale), {}, width);
}

int scale_by_position(Program& program, int x, float beta, int period) {
  require(period > 0, "the period must be positive");
  const int width = program.width(x);
  return program.append(std::make_unique<ScaleByPosition>(width, beta, period), {x}, width);
}

}  // namespace headrace::operations
