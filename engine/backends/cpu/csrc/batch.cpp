#include "batch.h"

#include <algorithm>
#include <numeric>

#include "check.h"

namespace headrace {

constexpr int kMostPosition = INT32_MAX - 4 * kKeyTile;
constexpr int kBundleRows = 48, kSharedBundleRows = 128;
constexpr int kMostDecodeTokens = 8;  // of one sequence in a step: its next one, and drafts

// Whether the first half of all that two sequences see is one prefix. That is worth reading once.
static bool share_half(const Token& a, const Token& b, int block_size) {
  if (a.blocks == b.blocks || a.dropped || b.dropped) return false;
  const int middle = std::max(a.position, b.position) / 2, block = middle / block_size;
  return middle <= std::min(a.position, b.position) && a.blocks[block] == b.blocks[block];
}

Batch::Batch(const BatchArrays& in)
    : tables_(in.block_tables.begin(), in.block_tables.end()),
      starts_(in.starts.begin(), in.starts.end()),
      table_width_(in.table_width) {
  const size_t sequences = in.sinks.size();
  require(in.slots.size() == in.positions.size() && in.rotary.size() == in.positions.size(),
          "each token needs a position and a slot");
  require(starts_.size() == sequences + 1 && in.windows.size() == sequences &&
              in.dropped.size() == sequences && tables_.size() == sequences * table_width_,
          "the batch's arrays disagree on the number of sequences");
  require(starts_.front() == 0 && std::ranges::is_sorted(starts_) &&
              size_t(starts_.back()) == in.positions.size(),
          "starts must rise from 0 to the number of tokens");
  tokens.reserve(in.positions.size());
  for (size_t s = 0; s < sequences; s++) {
    const int window = in.windows[s], sinks = window ? in.sinks[s] : 0, dropped = in.dropped[s];
    require(window >= 0 && sinks >= 0 && dropped >= 0,
            "sinks, windows and dropped cannot be negative");
    for (int t = starts_[s]; t < starts_[s + 1]; t++) {
      const int position = in.positions[t];
      require(position >= dropped && position <= kMostPosition, "a position is out of range");
      require(t == starts_[s] || position == in.positions[t - 1] + 1,
              "a sequence's positions must be consecutive");
      require(!dropped || position - dropped >= sinks, "a sink cannot be dropped");
      const int64_t farthest = window ? int64_t(sinks) + window - 1 : position;
      tokens.push_back({tables_.data() + s * table_width_, position, in.slots[t],
                        std::min(sinks, kMostPosition + 1), dropped, window,
                        int(std::min<int64_t>(position, farthest)), in.rotary[t], 0});
      held_positions += headrace::held_positions(tokens.back());
    }
  }
}

void Batch::check_fits(const Cache& cache) const {
  const std::array sizes{cache.blocks, cache.block_size};
  if (fitted_ == sizes) return;
  for (const Token& token : tokens)
    require(token.slot >= 0 && token.slot / cache.block_size < cache.blocks,
            "a slot lies outside the cache");
  for (size_t s = 0; s + 1 < starts_.size(); s++) {
    if (starts_[s] == starts_[s + 1]) continue;
    const Token& last = tokens[starts_[s + 1] - 1];
    require(last.dropped % cache.block_size == 0, "only whole blocks can be dropped");
    int newest = last.position;
    for (int t = starts_[s]; t < starts_[s + 1]; t++)
      newest = std::max(newest, tokens[t].position + tokens[t].ahead);
    const size_t used = (newest - last.dropped) / cache.block_size + 1;
    require(used <= table_width_, "a block table is too short for its sequence");
    for (const int block : std::span(last.blocks, used))
      require(block >= 0 && block < cache.blocks, "a block lies outside the cache");
  }
  fitted_ = sizes;
}

void Batch::set_image_places(std::span<const int32_t> places) {
  require(places.size() == 3 * tokens.size() && offsets_.empty(), "each token needs one place");
  for (size_t t = 0; t < tokens.size(); t++) {
    const int ahead = places[3 * t + 2];
    require(ahead >= 0 && ahead <= kMostPosition - tokens[t].position,
            "a token looks too far ahead");
    tokens[t].ahead = ahead;
    held_positions += ahead;
  }
  for (size_t at = 0; at < places.size(); at += 3)
    offsets_.push_back({0, places[at], places[at + 1]});
  fitted_ = {};
}

void Batch::set_states(std::span<const int32_t> slots, std::span<const int32_t> saved) {
  require(slots.size() + 1 == starts_.size() && saved.size() == tokens.size(),
          "each sequence needs a state, and each token a save");
  saves.assign(saved.begin(), saved.end());
  recurrences.clear();
  for (size_t s = 0; s < slots.size(); s++)
    if (const int first = starts_[s]; first < starts_[s + 1])
      recurrences.push_back({first, starts_[s + 1], slots[s], tokens[first].position == 0});
}

void Batch::check_states(size_t slots) const {
  require(saves.size() == tokens.size(), "the batch has no states");
  for (const Recurrence& sequence : recurrences)
    require(size_t(sequence.slot) < slots, "there is no such state");
  for (const int slot : saves) require(slot < 0 || size_t(slot) < slots, "there is no such state");
}

const Recurrence& Batch::recurrence_of(int row) const {
  return *std::ranges::upper_bound(recurrences, row, {}, &Recurrence::end);
}

const Bundles& Batch::bundles(int group, int kv_heads, int block_size, int threads) const {
  const auto [entry, fresh] = bundles_.try_emplace({group, kv_heads, block_size, threads});
  if (fresh) entry->second = bundle(group, kv_heads, block_size, threads);
  return entry->second;
}

Bundles Batch::bundle(int group, int kv_heads, int block_size, int threads) const {
  // Sorting by table brings sequences with a common prefix together.
  std::vector<int> sequences(starts_.size() - 1);
  std::iota(sequences.begin(), sequences.end(), 0);
  const auto table = [&](int s) {
    return std::span(tables_).subspan(s * table_width_, table_width_);
  };
  std::ranges::sort(sequences, [&](int a, int b) {
    return std::ranges::lexicographical_compare(table(a), table(b));
  });

  // As large as they can be while every thread still gets a few tasks. But each bundle reads its
  // prefix anew, so sequences that share one are parted only to give all threads equally many.
  const int count = int(tokens.size()), wanted = (3 * threads + kv_heads - 1) / kv_heads;
  const auto even_size = [&](int parts, int most_rows) {
    return std::max(1, std::min(most_rows / group, (count + parts - 1) / parts));
  };
  const int usual = even_size(wanted, kBundleRows);
  const int sharing =
      even_size(std::min(wanted, threads / std::gcd(threads, kv_heads)), kSharedBundleRows);
  Bundles bundles;
  const auto last_size = [&] { return int(bundles.tokens.size()) - bundles.starts.back(); };
  const auto has_room = [&](int s, const Token& token) {
    if (bundles.tokens.empty()) return false;
    const Token& first = tokens[bundles.tokens[bundles.starts.back()]];
    const bool decodes = starts_[s + 1] - starts_[s] <= kMostDecodeTokens;
    const int most = decodes && share_half(first, token, block_size) ? sharing : usual;
    return first.blocks[0] == token.blocks[0] && last_size() < most;
  };
  for (const int s : sequences) {
    for (int t = starts_[s]; t < starts_[s + 1]; t++) {
      if (!has_room(s, tokens[t])) bundles.starts.push_back(int(bundles.tokens.size()));
      bundles.tokens.push_back(t);
      bundles.largest = std::max(bundles.largest, last_size());
    }
  }
  bundles.starts.push_back(count);
  return bundles;
}

}  // namespace headrace
