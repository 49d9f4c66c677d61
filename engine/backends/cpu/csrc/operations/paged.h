// What the operations on one layer of the paged cache have in common.
#pragma once

#include "../check.h"
#include "../operations.h"
#include "../replay.h"

namespace headrace::operations {

class Paged : public Operation {
 public:
  Paged(const Program& program, CacheLayer layer, int turns)
      : layer_(std::move(layer)),
        kernels_(layer_.cache->kernels),
        view_(layer_.cache->view(layer_.index)),
        turns_(turns),
        pairs_(turns == kNoValue ? 0 : program.width(turns) / 4) {}

  void plan(Replay& replay) override {
    batch_ = &replay.batch(layer_.group);
    batch_->check_fits(*layer_.cache);
  }

  // The operands, and the turns if there are any.
  std::vector<int> with_turns(std::vector<int> others) const {
    if (pairs_) others.push_back(turns_);
    return others;
  }

 protected:
  const LayerShape& shape() const { return layer_.cache->shape(layer_.index); }
  Turns turns(const Thread& thread) const {
    return {pairs_ ? thread.rows_of(turns_) : Rows{}, pairs_};
  }

  const CacheLayer layer_;
  const AttentionKernels& kernels_;
  const LayerView view_;
  const int turns_, pairs_;
  const Batch* batch_;
};

}  // namespace headrace::operations
