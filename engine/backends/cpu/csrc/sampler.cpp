// Every cut (top-k, top-p, min-p) is a floor on the logits, found without sorting them. The row
// is handled in chunks, and a chunk whose largest logit is below the floor is never read again.
#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <utility>

#include "check.h"
#include "team.h"

namespace headrace {
namespace {

constexpr int kChunk = 256;
constexpr int kBucketBits = 10;
constexpr float kNoFloor = -FLT_MAX;  // keeps all but the impossible
enum Column { kToken, kLogprob, kRank, kTop };

// Integers in the order of the floats that they stand for.
uint32_t sort_key(float x) {
  const auto bits = std::bit_cast<uint32_t>(x + 0.0f);
  return bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000);
}

float at_least(double x) {
  const float near = float(std::max<double>(x, kNoFloor));
  return near < x ? std::nextafter(near, INFINITY) : near;
}

// One thread's working memory, for a vocabulary of `size`.
struct Workspace {
  static size_t bytes(int size) {
    return round_up(4 * (3 * size_t(size) + 5 * chunks(size)), 4096);
  }
  static int chunks(int size) { return (size + kChunk - 1) / kChunk; }

  Workspace(char* memory, int size)
      : shaped(reinterpret_cast<float*>(memory)),
        weights(shaped + size),
        ids(reinterpret_cast<int*>(weights + size)),
        per_chunk(weights + 2 * size) {}

  float *shaped, *weights;
  int* ids;
  float* per_chunk;  // two arrays for each of two distributions, and one to spare
};

// softmax(logits / temperature) over the logits that reach a floor.
class Distribution {
 public:
  Distribution(const LogitKernels& kernels, const float* logits, int size, Workspace& work,
               int slot)
      : kernels_(kernels),
        logits_(logits),
        size_(size),
        chunks_(Workspace::chunks(size)),
        work_(work),
        tops_(work.per_chunk + 2 * slot * chunks_),
        sums_(tops_ + chunks_) {
    for (int c = 0; c < chunks_; c++) tops_[c] = kernels.largest(chunk(c), length(c));
    top_ = *std::max_element(tops_, tops_ + chunks_);
  }

  bool valid() const { return std::isfinite(top_); }

  void shape(const SampleRow& row) {
    temperature_ = row.temperature;
    if (row.top_k > 0 && row.top_k < size_) floor_ = kth_largest(int(row.top_k));
    if (row.top_p < 1) floor_ = nucleus_floor(row.top_p);
    if (row.min_p > 0)
      floor_ = std::max(floor_, at_least(top_ + temperature_ * std::log(std::min(row.min_p, 1.0))));
    total_ = 0;
  }

  int most_likely() const {
    const float* start = chunk(int(std::find(tops_, tops_ + chunks_, top_) - tops_));
    return int(std::find(start, logits_ + size_, top_) - logits_);
  }

  // Should rounding carry the search past the end of a chunk or the row, the last token stands.
  int draw(double uniform) {
    double left = uniform * total();
    int chosen = 0, token = 0;
    for (int c = 0; c < chunks_; c++) {
      if (sums_[c] == 0) continue;
      chosen = c;
      if ((left -= sums_[c]) < 0) break;
    }
    left += sums_[chosen];
    for (int t = chosen * kChunk; t < chosen * kChunk + length(chosen); t++) {
      if (work_.weights[t] == 0) continue;
      token = t;
      if ((left -= work_.weights[t]) < 0) break;
    }
    return token;
  }

  float logprob(int token) {
    if (logits_[token] < floor_) return -INFINITY;
    return float((double(logits_[token]) - top_) / temperature_ - std::log(total()));
  }

  int rank(int token) const {
    return 1 + int(gather(std::max(floor_, std::nextafter(logits_[token], INFINITY))).size());
  }

  // By value, then id. Good until the next gather.
  std::span<int> likeliest(int count) const {
    const auto ids = gather(std::max(floor_, bound_on_kth(count)));
    const auto best = ids.first(std::min<size_t>(count, ids.size()));
    std::ranges::partial_sort(ids, best.end(), [&](int a, int b) {
      return logits_[a] != logits_[b] ? logits_[a] > logits_[b] : a < b;
    });
    return best;
  }

 private:
  const float* chunk(int c) const { return logits_ + c * kChunk; }
  int length(int c) const { return std::min(kChunk, size_ - c * kChunk); }

  // Leaves each token's weight in the workspace, unless its whole chunk weighs nothing.
  double total() {
    if (total_) return total_;
    const auto scale =
        float(std::clamp<double>(std::numbers::log2e / temperature_, FLT_MIN, FLT_MAX));
    for (int c = 0; c < chunks_; c++) {
      float* weights = work_.weights + c * kChunk;
      sums_[c] =
          tops_[c] < floor_ ? 0 : kernels_.weigh(chunk(c), length(c), top_, scale, floor_, weights);
      total_ += sums_[c];
    }
    return total_;
  }

  std::span<int> gather(float floor) const {
    int* end = work_.ids;
    for (int c = 0; c < chunks_; c++)
      if (tops_[c] >= floor) end = kernels_.gather(chunk(c), length(c), floor, c * kChunk, end);
    return {work_.ids, end};
  }

  // If k chunks reach a value, so do k logits.
  float bound_on_kth(int k) const {
    if (k > chunks_) return kNoFloor;
    float* tops = work_.per_chunk + 4 * chunks_;
    std::copy_n(tops_, chunks_, tops);
    std::nth_element(tops, tops + k - 1, tops + chunks_, std::greater());
    return std::max(tops[k - 1], kNoFloor);
  }

  float kth_largest(int k) const {
    return select(bound_on_kth(k), k, [](int) { return 1.0; });
  }

  float nucleus_floor(double top_p) {
    // Tokens lighter than this cannot, even all together, fill what the nucleus leaves out.
    const double negligible = (1 - top_p) * total() / size_ / 2;
    const float bound = std::clamp(float(top_ + temperature_ * std::log(negligible)), floor_, top_);
    return select(bound, top_p * total(), [&](int token) { return work_.weights[token]; });
  }

  // The largest logit such that it and those above it weigh `wanted`; failing that, the smallest
  // that reaches `bound`. Each round keeps one bucket of a histogram, so four are enough.
  template <class Weight>
  float select(float bound, double wanted, Weight weight) const {
    std::span<int> ids = gather(bound);
    for (uint32_t low = sort_key(bound), high = sort_key(top_); low < high;) {
      const int shift = std::max(0, int(std::bit_width(high - low)) - kBucketBits);
      const auto bucket_of = [&](int token) { return (high - sort_key(logits_[token])) >> shift; };
      double buckets[1 << kBucketBits] = {};
      for (const int token : ids) buckets[bucket_of(token)] += weight(token);
      uint32_t chosen = 0;
      for (uint32_t b = 0; b <= (high - low) >> shift; b++) {
        if (buckets[b] == 0) continue;
        chosen = b;
        if ((wanted -= buckets[b]) <= 0) break;
      }
      wanted += buckets[chosen];
      const auto outside = [&](int token) { return bucket_of(token) != chosen; };
      ids = ids.first(std::remove_if(ids.begin(), ids.end(), outside) - ids.begin());
      const auto [least, most] = std::ranges::minmax(ids, {}, [&](int t) { return logits_[t]; });
      low = sort_key(logits_[least]), high = sort_key(logits_[most]);
    }
    return logits_[ids[0]];
  }

  const LogitKernels& kernels_;
  const float* logits_;
  int size_, chunks_;
  Workspace& work_;
  float *tops_, *sums_;  // of each chunk
  float top_, floor_ = kNoFloor;
  double temperature_ = 1, total_ = 0;  // 0: not yet summed
};

bool adjusts(const SampleRow& row) {
  return !row.bias_ids.empty() || !row.history.empty() || row.mask;
}

void penalize(const SampleRow& row, float* logits, int* counts) {
  for (const int token : row.history) counts[token] = 0;
  for (const int token : row.history.subspan(row.output_start)) counts[token]++;
  for (const int token : row.history) {
    const int count = std::exchange(counts[token], -1);
    if (count < 0) continue;  // penalised already
    float& logit = logits[token];
    logit = logit > 0 ? logit / row.repetition : logit * row.repetition;
    if (count) logit -= row.frequency * float(count) + row.presence;
  }
}

const float* adjust(const SampleRow& row, const float* logits, int size, Workspace& work) {
  float* shaped = work.shaped;
  std::copy_n(logits, size, shaped);
  for (size_t i = 0; i < row.bias_ids.size(); i++) shaped[row.bias_ids[i]] += row.bias_values[i];
  penalize(row, shaped, work.ids);
  for (int first = 0; row.mask && first < size; first += 32) {
    const int count = std::min(32, size - first);
    uint32_t banned = ~(*row.mask)[first / 32] & (~0u >> (32 - count));
    if (banned == ~0u)
      std::fill_n(shaped + first, 32, -INFINITY);
    else
      for (; banned; banned &= banned - 1) shaped[first + std::countr_zero(banned)] = -INFINITY;
  }
  return shaped;
}

void sample_row(const LogitKernels& kernels, const SampleRow& row, const float* logits, int size,
                Workspace work, std::span<float> result) {
  const size_t k = (result.size() - kTop) / 3;
  std::ranges::fill(result, 0.0f);
  std::ranges::fill(result.subspan(kTop, k), -1.0f);
  result[kToken] = -1;

  Distribution raw(kernels, logits, size, work, 0);
  // A copy shares the raw one's sums, but each needs them only between its own total and draw.
  Distribution shaped =
      adjusts(row) ? Distribution(kernels, adjust(row, logits, size, work), size, work, 1) : raw;
  if (!raw.valid() || !shaped.valid()) return;
  if (row.temperature > 0) shaped.shape(row);
  const int token = row.target >= 0       ? row.target
                    : row.temperature > 0 ? shaped.draw(row.uniform)
                                          : shaped.most_likely();
  result[kToken] = float(token);
  if (row.top_logprobs < 0) return;

  Distribution& reported = row.processed ? shaped : raw;
  result[kLogprob] = reported.logprob(token);
  result[kRank] = float(reported.rank(token));
  if (row.top_logprobs == 0) return;
  float* to = result.data() + kTop;
  for (const int id : reported.likeliest(row.top_logprobs)) {
    to[0] = float(id), to[k] = reported.logprob(id), to[2 * k] = raw.logprob(id);
    to++;
  }
}

void check(const SampleRow& row, const Matrix& logits, const Matrix& table) {
  const auto known = [&](int token) { return token >= 0 && size_t(token) < logits.width; };
  require(row.source >= 0 && size_t(row.source) < logits.rows,
          "a row's source is not among the logits");
  require(row.target < 0 || known(row.target), "the token to score is not in the vocabulary");
  require(table.width >= kTop + 3 * size_t(std::max(0, row.top_logprobs)),
          "the table is too narrow");
  require(row.temperature >= 0 && row.temperature < INFINITY && row.top_p >= 0 && row.min_p >= 0,
          "temperature, top_p and min_p must be numbers, and not negative");
  require(row.bias_ids.size() == row.bias_values.size(), "each biased token needs one value");
  require(std::ranges::all_of(row.bias_ids, known), "a biased token is not in the vocabulary");
  require(std::ranges::all_of(row.history, known), "a penalised token is not in the vocabulary");
  require(row.output_start <= row.history.size(), "the output starts beyond the history");
  require(!row.mask || 32 * row.mask->size() >= logits.width,
          "the mask is shorter than the vocabulary");
}

}  // namespace

void sample(Machine& machine, const Matrix& logits, std::span<const SampleRow> rows,
            const Matrix& table) {
  require(logits.width > 0 && logits.width <= 1 << 24,
          "the vocabulary must hold 1 to 2**24 tokens");
  require(table.rows == rows.size(), "the table needs one row for each draw");
  for (const SampleRow& row : rows) check(row, logits, table);
  const int size = int(logits.width);
  const std::lock_guard lock(machine.running);
  char* scratch = machine.scratch.reserve(Workspace::bytes(size) * machine.threads);
  run_team(machine.pool, rows.size() > 1 && rows.size() * size > 1 << 16, [&](Worker& worker) {
    const Workspace work(scratch + worker.index * Workspace::bytes(size), size);
    worker.share(rows.size(), [&](int64_t i) {
      sample_row(machine.kernels.logits, rows[i], logits.data + rows[i].source * logits.width, size,
                 work, {table.data + i * table.width, table.width});
    });
  });
}

}  // namespace headrace
