// Sparse attention: an indexer chooses groups of tokens, and each query attends to its own choice.
#include <cstring>

#include "paged.h"

namespace headrace::operations {
namespace {

int finished_groups(const Token& token, int ratio) { return (token.position + 1) / ratio; }

class Grouped : public Paged {
 public:
  Grouped(const Program& program, CacheLayer layer, int turns, int ratio)
      : Paged(program, std::move(layer), turns), ratio_(ratio) {
    require(ratio > 1 && kPage % ratio == 0, "a group must have 2, 4, 8 or 16 tokens");
  }

  void plan(Replay& replay) override {
    Paged::plan(replay);
    most_groups_ = 0;
    for (const Token& token : batch_->tokens) {
      require(!token.window && !token.dropped, "sparse attention cannot have a window");
      most_groups_ = std::max(most_groups_, finished_groups(token, ratio_));
    }
  }

 protected:
  const int ratio_;
  int most_groups_;
};

// Its operands are the heads, and their cosines and sines.
class OnIndex : public Grouped {
 public:
  OnIndex(const Program& program, CacheLayer layer, Indexer indexer, int turns)
      : Grouped(program, std::move(layer), kNoValue, indexer.ratio),
        indexer_(std::move(indexer)),
        turned_pairs_(program.width(turns) / 2) {
    const int dim = indexer_.dim;
    require(shape().latent && shape().dim * ratio_ == dim && dim <= kMostHeadDim,
            "the indexer's keys are not the cache's");
    require(indexer_.heads > 0 && indexer_.chosen > 0, "the indexer needs a head and a choice");
    for (const Norm* norm : {&indexer_.query_norm, &indexer_.key_norm})
      require(norm->weight.size() == size_t(dim), "a head's norm has the wrong size");
    require(2 * turned_pairs_ <= dim, "the rotation is wider than a head");
  }

 protected:
  IndexJob job(const Thread& thread, const Norm& norm) const {
    return {.heads = indexer_.heads,
            .dim = indexer_.dim,
            .ratio = ratio_,
            .pairs = turned_pairs_,
            .norm = norm.view(),
            .tokens = batch_->tokens.data(),
            .layer = view_,
            .x = thread.rows_of(operands[0]),
            .turns = thread.rows_of(operands[1])};
  }

  const Indexer indexer_;
  const int turned_pairs_;
};

class StoreIndex : public OnIndex {
 public:
  using OnIndex::OnIndex;

  void run(Thread& thread) override {
    const IndexJob job = this->job(thread, indexer_.key_norm);
    thread.each_row(kStoreStage, [&](int row) { kernels_.index.store(job, row); });
  }
};

class ChooseGroups : public OnIndex {
 public:
  using OnIndex::OnIndex;

  void plan(Replay& replay) override {
    OnIndex::plan(replay);
    replay.reserve_for_each_thread((query_floats() + 2 * size_t(most_groups_)) * sizeof(float));
    replay.add_work(batch_->held_positions / ratio_ * query_floats());
  }

  void run(Thread& thread) override {
    const IndexJob job = this->job(thread, indexer_.query_norm);
    const Rows y = thread.rows_of(result);
    thread.phase(kAttendStage, thread.replay.rows, [&](int row) {
      const int groups = finished_groups(job.tokens[row], ratio_);
      float* to = row_of(y, row);
      if (groups <= indexer_.chosen) {
        for (int i = 0; i < indexer_.chosen; i++) to[i] = i < groups ? i : -1;
        return;
      }
      float *queries = thread.own<float>(), *scores = queries + query_floats();
      kernels_.index.score(job, row, groups, queries, scores);
      write_best(scores, groups, scores + groups, to);
    });
  }

 private:
  size_t query_floats() const { return indexer_.heads * round_up(indexer_.dim, kPage); }

  // Of those that tie for the last places, the earliest are taken.
  void write_best(const float* scores, int groups, float* spare, float* to) const {
    float* last = spare + indexer_.chosen - 1;
    std::nth_element(spare, last, std::copy_n(scores, groups, spare), std::greater());
    ptrdiff_t ties = std::count(spare, last + 1, *last);
    for (int group = 0; group < groups; group++)
      if (scores[group] > *last || (scores[group] == *last && ties-- > 0)) *to++ = group;
  }
};

// A task is one token and one KV head. It copies its groups side by side into pages of its own, so
// that the dense kernel wastes no arithmetic on those between them.
class AttendGroups : public Grouped {
 public:
  AttendGroups(const Program& program, CacheLayer layer, int turns, Attention attention, int ratio,
               int chosen)
      : Grouped(program, std::move(layer), turns, ratio),
        attention_(std::move(attention)),
        chosen_(chosen),
        heads_(attention_.heads / shape().heads),
        own_slots_(round_up(size_t(chosen + 1) * ratio, kPage)) {
    const Attention& a = attention_;
    require(!shape().latent && a.kv_heads == shape().heads && a.head_dim == shape().dim &&
                heads_ > 0 && a.heads == heads_ * a.kv_heads,
            "the attention's heads are not the cache's");
    require(!a.window && a.learned_sinks.empty(), "sparse attention has no window and no sinks");
    require(a.query_norm.weight.empty() || a.query_norm.weight.size() == size_t(a.head_dim),
            "a head's norm has the wrong size");
    require(2 * pairs_ <= a.head_dim, "the rotation is wider than a head");
  }

  void plan(Replay& replay) override {
    Grouped::plan(replay);
    replay.reserve_for_each_thread(own_bytes() + kernels_.scratch_bytes(heads_, view_.padded_dim));
    replay.add_work(batch_->held_positions * attention_.heads * attention_.head_dim);
  }

  void run(Thread& thread) override {
    const int64_t rows = thread.replay.rows;
    thread.phase(kAttendStage, rows * attention_.kv_heads,
                 [&](int64_t i) { attend(thread, int(rows - 1 - i % rows), int(i / rows)); });
  }

 private:
  size_t own_bytes() const { return own_slots_ / kPage * view_.page_bytes; }

  // The kernel is shown a batch of this one token, in a layer of this one KV head.
  void attend(Thread& thread, int row, int kv_head) const {
    const Attention& a = attention_;
    const auto at = [&](int value, int column) {
      return Rows{row_of(thread.rows_of(value), row) + column, 0};
    };
    const int32_t zero = 0;
    Token token = batch_->tokens[row];
    LayerView layer = view_;
    layer.data += kv_head * (layer.block_size / kPage) * layer.page_bytes;
    if (const float* groups = at(operands[1], 0).data; !has_all(token, groups)) {
      const int count = gather(token, groups, layer, thread.own());
      token.blocks = &zero, token.position = token.sink_position = count - 1;
      layer.data = thread.own(), layer.block_size = int(own_slots_);
    }
    AttentionJob job{};
    job.heads = heads_, job.kv_heads = 1, job.head_dim = a.head_dim, job.scale = a.scale;
    job.query_norm = a.query_norm.view(), job.turns = {pairs_ ? at(turns_, 0) : Rows{}, pairs_};
    job.tokens = &token, job.layer = layer;
    const int first = kv_head * heads_ * a.head_dim;
    job.queries = at(operands[0], first), job.y = at(result, first);
    kernels_.attend(job, {&zero, 1, 0}, {}, thread.own() + own_bytes());
  }

  bool has_all(const Token& token, const float* groups) const {
    const int finished = finished_groups(token, ratio_);
    for (int i = 0; i < finished; i++)
      if (i == chosen_ || groups[i] != i) return false;
    return true;
  }

  // Returns how many tokens it has copied. The unfinished group comes last.
  int gather(const Token& token, const float* groups, const LayerView& layer, char* pages) const {
    const int finished = finished_groups(token, ratio_), rest = (token.position + 1) % ratio_;
    int count = 0;
    const auto take = [&](int group) {
      const int position = group * ratio_, offset = position % layer.block_size;
      const char* from = layer.data +
                         token.blocks[position / layer.block_size] * layer.block_stride +
                         offset / kPage * layer.page_bytes;
      copy_group(from, offset % kPage, pages + count / kPage * layer.page_bytes, count % kPage);
    };
    for (int i = 0; i < chosen_; i++)
      if (groups[i] >= 0 && groups[i] < finished) take(int(groups[i])), count += ratio_;
    if (rest) take(finished);
    return count + rest;
  }

  // From a place in one page to a place in another: see `LayerView`.
  void copy_group(const char* from, size_t source, char* to, size_t target) const {
    constexpr size_t kCell = sizeof(float), kRow = kPage * kCell;  // a cell is `depth` dimensions
    const size_t half = view_.page_bytes / 2, value = half / kPage;
    // What an earlier task left in the rest of a page could be a NaN, which costs a second pass.
    if (target == 0) std::memset(to + half, 0, half);
    for (int pair = 0; pair < ratio_; pair += 2)
      for (size_t row = 0; row < half; row += kRow)
        std::memcpy(to + row + (target + pair) * kCell, from + row + (source + pair) * kCell,
                    2 * kCell);
    std::memcpy(to + half + target * value, from + half + source * value, ratio_ * value);
  }

  const Attention attention_;
  const int chosen_, heads_;  // the second of each KV head
  const size_t own_slots_;
};

}  // namespace

void store_index(Program& program, int key, int turns, Indexer indexer, CacheLayer layer) {
  require(program.width(key) == indexer.dim, "the indexer's key has the wrong width");
  program.append(std::make_unique<StoreIndex>(program, std::move(layer), std::move(indexer), turns),
                 {key, turns});
}

int choose_groups(Program& program, int queries, int turns, Indexer indexer, CacheLayer layer) {
  require(program.width(queries) == int64_t(indexer.heads) * indexer.dim,
          "the indexer's queries have the wrong width");
  const int chosen = indexer.chosen;
  return program.append(
      std::make_unique<ChooseGroups>(program, std::move(layer), std::move(indexer), turns),
      {queries, turns}, chosen);
}

int attend_groups(Program& program, int queries, int groups, int ratio, int turns,
                  Attention attention, CacheLayer layer) {
  const int64_t width = int64_t(attention.heads) * attention.head_dim;
  auto attend = std::make_unique<AttendGroups>(program, std::move(layer), turns,
                                               std::move(attention), ratio, program.width(groups));
  require(program.width(queries) == width, "the queries have the wrong width");
  auto operands = attend->with_turns({queries, groups});
  return program.append(std::move(attend), std::move(operands), width);
}

}  // namespace headrace::operations
