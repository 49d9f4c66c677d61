// Storing keys and values, and attending to them.
#include <numbers>

#include "paged.h"

namespace headrace::operations {
namespace {

class OnHeads : public Paged {
 public:
  OnHeads(const Program& program, CacheLayer layer, int turns, Attention attention)
      : Paged(program, std::move(layer), turns), attention_(std::move(attention)) {
    const Attention& a = attention_;
    require(!shape().latent && a.kv_heads == shape().heads && a.head_dim == shape().dim,
            "the attention's heads are not the cache's");
    require(a.heads > 0 && a.heads % a.kv_heads == 0,
            "the query heads must be a multiple of the KV heads");
    require(a.window >= 0, "a window cannot be negative");
    for (const Norm* norm : {&a.query_norm, &a.key_norm})
      require(norm->weight.empty() || norm->weight.size() == size_t(a.head_dim),
              "a head's norm has the wrong size");
    require(a.learned_sinks.empty() || a.learned_sinks.size() == size_t(a.heads),
            "there must be one learned sink for each head");
    require(2 * pairs_ <= a.head_dim, "the rotation is wider than a head");
  }

 protected:
  AttentionJob job(const Thread& thread) const {
    const Attention& a = attention_;
    return {.heads = a.heads,
            .kv_heads = a.kv_heads,
            .head_dim = a.head_dim,
            .scale = a.scale,
            .window = a.window,
            .two_way = a.two_way,
            .query_norm = a.query_norm.view(),
            .key_norm = a.key_norm.view(),
            .learned_sinks = a.learned_sinks.empty() ? nullptr : a.learned_sinks.data(),
            .turns = turns(thread),
            .tokens = batch_->tokens.data(),
            .layer = view_};
  }

  const Attention attention_;
};

class Store : public OnHeads {
 public:
  using OnHeads::OnHeads;

  void run(Thread& thread) override {
    AttentionJob job = this->job(thread);
    job.keys = thread.rows_of(operands[0]), job.values = thread.rows_of(operands[1]);
    thread.prefetch_next_operation();
    thread.each_row(kStoreStage, [&](int row) { kernels_.store(job, row); });
  }
};

class Attend : public OnHeads {
 public:
  using OnHeads::OnHeads;

  void plan(Replay& replay) override {
    Paged::plan(replay);
    const Attention& a = attention_;
    const int group = a.heads / a.kv_heads;
    bundles_ = &batch_->bundles(group, a.kv_heads, view_.block_size, replay.machine.threads);
    replay.reserve_for_each_thread(
        kernels_.scratch_bytes(bundles_->largest * group, view_.padded_dim));
    replay.add_work(batch_->held_positions * a.heads * a.head_dim);
  }

  void prefetch(Thread& thread) override {
    const Worker& worker = thread.worker;
    const int64_t own = worker.share_start(tasks(), worker.index);
    if (own < worker.share_start(tasks(), worker.index + 1))
      kernels_.prefetch(job(thread), task(own));
  }

  void run(Thread& thread) override {
    AttentionJob job = this->job(thread);
    job.queries = thread.rows_of(operands[0]), job.y = thread.rows_of(result);
    job.relative = relative(thread);
    const int64_t own_end = thread.worker.share_start(tasks(), thread.worker.index + 1);
    thread.phase(kAttendStage, tasks(), [&](int64_t i) {
      const bool last = i + 1 == own_end || i + 1 == tasks();
      kernels_.attend(job, task(i), last ? AttentionTask{} : task(i + 1), thread.own());
    });
  }

 private:
  virtual RelativeView relative(const Thread&) const { return {}; }

  int64_t tasks() const { return (bundles_->starts.size() - 1) * attention_.kv_heads; }

  // Later tokens cost more, so they go first, and short tasks are left to even out the end.
  AttentionTask task(int64_t i) const {
    const int64_t count = bundles_->starts.size() - 1;
    const int* start = &bundles_->starts[count - 1 - i % count];
    return {&bundles_->tokens[*start], start[1] - start[0], int(i / count)};
  }

  const Bundles* bundles_;
};

class AttendRelative : public Attend {
 public:
  AttendRelative(const Program& program, CacheLayer layer, int turns, Attention attention,
                 const RelativeBias& bias)
      : Attend(program, std::move(layer), turns, std::move(attention)),
        count_(bias.count),
        extent_(int(bias.profiles.size() / bias.count)),
        stride_(extent_ + 2 * kPage),
        profiles_(size_t(count_) * stride_) {
    for (size_t p = 0; p < size_t(count_); p++)
      for (int distance = 0; distance < extent_; distance++)
        profiles_[p * stride_ + kPage + extent_ - 1 - distance] =
            bias.profiles[p * extent_ + distance] * std::numbers::log2e_v<float>;
  }

 private:
  RelativeView relative(const Thread& thread) const override {
    return {profiles_.data(), count_, extent_, stride_, thread.rows_of(operands[1]),
            thread.rows_of(operands[2])};
  }

  const int count_, extent_, stride_;
  std::vector<float> profiles_;
};

}  // namespace

void store(Program& program, int keys, int values, int turns, Attention attention,
           CacheLayer layer) {
  const int64_t width = int64_t(attention.kv_heads) * attention.head_dim;
  auto store = std::make_unique<Store>(program, std::move(layer), turns, std::move(attention));
  require(program.width(keys) == width && program.width(values) == width,
          "the keys or the values have the wrong width");
  auto operands = store->with_turns({keys, values});
  program.append(std::move(store), std::move(operands));
}

int attend(Program& program, int queries, int turns, Attention attention, CacheLayer layer) {
  const int64_t width = int64_t(attention.heads) * attention.head_dim;
  auto attend = std::make_unique<Attend>(program, std::move(layer), turns, std::move(attention));
  require(program.width(queries) == width, "the queries have the wrong width");
  auto operands = attend->with_turns({queries});
  return program.append(std::move(attend), std::move(operands), width);
}

int attend_relative(Program& program, int queries, int mixes, int sinks, int turns,
                    Attention attention, RelativeBias bias, CacheLayer layer) {
  const int64_t heads = attention.heads, width = heads * attention.head_dim;
  require(bias.count > 0 && !bias.profiles.empty() && bias.profiles.size() % bias.count == 0,
          "a relative bias needs profiles of one length");
  require(program.width(queries) == width && program.width(mixes) == heads * bias.count &&
              program.width(sinks) == heads,
          "the queries, their mixes or their sinks have the wrong width");
  auto attend =
      std::make_unique<AttendRelative>(program, std::move(layer), turns, std::move(attention), bias);
  auto operands = attend->with_turns({queries, mixes, sinks});
  return program.append(std::move(attend), std::move(operands), width);
}

}  // namespace headrace::operations
