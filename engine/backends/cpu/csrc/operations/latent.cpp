// Storing latents, and attending to them.
#include "paged.h"

namespace headrace::operations {
namespace {

constexpr int kMostRows = 48;  // of a task, whose queries and sums then stay in the L2 cache

class OnLatents : public Paged {
 public:
  OnLatents(const Program& program, CacheLayer layer, int turns, LatentHeads heads)
      : Paged(program, std::move(layer), turns), heads_(heads) {
    require(heads.heads > 0 && heads.latent_dim > 0, "there must be a head and a latent");
    require(shape().latent && int64_t(heads.latent_dim) + heads.rope_dim == shape().dim,
            "the latents are not the cache's");
    require(2 * pairs_ == heads.rope_dim, "the rotation must be as wide as the key");
  }

  // Throws unless each row has so many latents and so many rotated parts.
  void check_widths(const Program& program, int latent, int rope, int64_t count) const {
    require(program.width(latent) == count * heads_.latent_dim &&
                program.width(rope) == count * heads_.rope_dim,
            "the latents or their rotated parts have the wrong width");
  }

 protected:
  LatentJob job(const Thread& thread) const {
    return {.latent_dim = heads_.latent_dim,
            .rope_dim = heads_.rope_dim,
            .scale = heads_.scale,
            .turns = turns(thread),
            .tokens = batch_->tokens.data(),
            .layer = view_,
            .latent = thread.rows_of(operands[0]),
            .rope = thread.rows_of(operands[1])};
  }

  const LatentHeads heads_;
};

class StoreLatent : public OnLatents {
 public:
  using OnLatents::OnLatents;

  void run(Thread& thread) override {
    const LatentJob job = this->job(thread);
    thread.each_row(kStoreStage, [&](int row) { kernels_.latent.store(job, row); });
  }
};

class AttendLatent : public OnLatents {
 public:
  using OnLatents::OnLatents;

  // Each part of the heads reads all of a sequence, so they are cut only as far as it takes to
  // fit a task, and to leave no thread with more than its share of the work.
  void plan(Replay& replay) override {
    Paged::plan(replay);
    const int heads = heads_.heads, threads = replay.machine.threads;
    const size_t all = batch_->held_positions;
    const int tokens = std::max(1, std::min(kMostRows / heads, replay.rows / threads));
    tasks_.clear();
    for (int first = 0, count; first < replay.rows; first += count) {
      const Token* token = &batch_->tokens[first];
      size_t positions = held_positions(*token);
      for (count = 1; count < std::min(tokens, replay.rows - first); count++) {
        if (token[count].blocks != token->blocks) break;
        positions += held_positions(token[count]);
      }
      const int for_threads = int((positions * threads + all - 1) / all);
      const int parts = std::min(heads, std::max(ceil_div(heads, kMostRows), for_threads));
      for (int part = 0, head = 0; part < parts; part++) {
        tasks_.push_back({first, count, head, (heads - head) / (parts - part)});
        head += tasks_.back().heads;
      }
    }
    replay.reserve_for_each_thread(kernels_.latent.scratch_bytes(kMostRows, view_.padded_dim));
    replay.add_work(batch_->held_positions * heads * view_.padded_dim);
  }

  // Later tokens cost more, so they go first, and short tasks are left to even out the end.
  void run(Thread& thread) override {
    LatentJob job = this->job(thread);
    job.y = thread.rows_of(result);
    thread.phase(kAttendStage, tasks_.size(),
                 [&](int64_t i) { kernels_.latent.attend(job, tasks_.rbegin()[i], thread.own()); });
  }

 private:
  std::vector<LatentTask> tasks_;
};

}  // namespace

void store_latent(Program& program, int latent, int key, int turns, LatentHeads heads,
                  CacheLayer layer) {
  auto store = std::make_unique<StoreLatent>(program, std::move(layer), turns, heads);
  store->check_widths(program, latent, key, 1);
  auto operands = store->with_turns({latent, key});
  program.append(std::move(store), std::move(operands));
}

int attend_latent(Program& program, int latent_queries, int rope_queries, int turns,
                  LatentHeads heads, CacheLayer layer) {
  auto attend = std::make_unique<AttendLatent>(program, std::move(layer), turns, heads);
  attend->check_widths(program, latent_queries, rope_queries, heads.heads);
  auto operands = attend->with_turns({latent_queries, rope_queries});
  return program.append(std::move(attend), std::move(operands), program.width(latent_queries));
}

}  // namespace headrace::operations
